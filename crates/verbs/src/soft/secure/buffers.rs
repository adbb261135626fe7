//! The bytes between a session and its socket.
//!
//! A connection has a buffer only while it holds bytes, and then leaves it to the next one on the
//! same thread. So an idle connection is small, and a busy one works in memory that is in the cache.

use std::cell::Cell;
use std::io;
use std::mem::take;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::thread::LocalKey;

use super::record::HEADER_LEN;

/// The most bytes read in one system call. They stay in a core's own cache until they are placed.
const READ_LEN: usize = 128 << 10;

type Spare = LocalKey<Cell<Vec<u8>>>;

thread_local! {
    static SPARE_INCOMING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static SPARE_OUTGOING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A thread that is exiting has no spare any more, but may still close a connection.
fn borrow(spare: &'static Spare) -> Vec<u8> {
    spare.try_with(Cell::take).unwrap_or_default()
}

fn give_back(spare: &'static Spare, buffer: Vec<u8>) {
    if buffer.capacity() > 0 {
        let _ = spare.try_with(|spare| spare.set(buffer));
    }
}

/// What has been read from the socket: data that is decrypted and verified, then raw records.
#[derive(Default)]
pub(super) struct Incoming {
    buffer: Vec<u8>,
    data: Range<usize>,
    raw: Range<usize>,
}

impl Incoming {
    pub(super) fn data(&self) -> &[u8] {
        &self.buffer[self.data.clone()]
    }

    pub(super) fn consume_data(&mut self, len: usize) {
        self.data.start += len;
    }

    pub(super) fn raw(&mut self) -> &mut [u8] {
        &mut self.buffer[self.raw.clone()]
    }

    pub(super) fn consume_raw(&mut self, len: usize) {
        self.raw.start += len;
    }

    /// Consumes a record that has been opened in place, and offers its data.
    pub(super) fn accept(&mut self, record_len: usize, data_len: usize) {
        let start = self.raw.start + HEADER_LEN;
        self.data = start..start + data_len;
        self.consume_raw(record_len);
    }

    /// Reads once, when all data has been consumed. Returns 0 at the end of the stream.
    pub(super) fn read(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        debug_assert!(self.data.is_empty());
        if self.buffer.is_empty() {
            self.buffer = borrow(&SPARE_INCOMING);
        }
        if self.buffer.is_empty() {
            self.buffer = vec![0; READ_LEN];
        }
        self.buffer.copy_within(self.raw.clone(), 0);
        (self.data, self.raw) = (0..0, 0..self.raw.len());
        let room = &mut self.buffer[self.raw.end..];
        let len = pageferry_memory::receive(socket, &mut [room.into()])?;
        self.raw.end += len;
        Ok(len)
    }

    /// Gives the buffer up if nothing is left in it.
    pub(super) fn release(&mut self) {
        if self.data.is_empty() && self.raw.is_empty() {
            give_back(&SPARE_INCOMING, take(self).buffer);
        }
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }
}

/// Records that the socket has not taken yet.
#[derive(Default)]
pub(super) struct Outgoing {
    buffer: Vec<u8>,
    sent: usize,
}

impl Outgoing {
    /// Has `build` append to the buffer. If it fails, none of that is sent: it may be clear text.
    pub(super) fn append<T, E>(
        &mut self,
        build: impl FnOnce(&mut Vec<u8>) -> Result<T, E>,
    ) -> Result<T, E> {
        if self.buffer.capacity() == 0 {
            self.buffer = borrow(&SPARE_OUTGOING);
        }
        // Taken out meanwhile, so that the same holds after a panic.
        let mut buffer = take(&mut self.buffer);
        let before = buffer.len();
        let built = build(&mut buffer);
        if built.is_err() {
            buffer.truncate(before);
        }
        self.buffer = buffer;
        built
    }

    /// Sends everything, or fails with `WouldBlock`.
    pub(super) fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while self.sent < self.buffer.len() {
            self.sent += pageferry_memory::send(socket, &[self.buffer[self.sent..].into()])?;
        }
        self.buffer.clear();
        give_back(&SPARE_OUTGOING, take(self).buffer);
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }
}
