//! Reading a stream: framing through a small buffer, and payload straight into its place.

use std::sync::Arc;

use pageferry_iwarp::{Parsed, Violation};
use pageferry_memory::{IOV_MAX, Target};

use crate::soft::fault::{Fault, Outcome};
use crate::soft::stream::Stream;

/// What [`Input::parse`] found.
pub(super) enum Next<T> {
    Item(T),
    Blocked,
    /// The stream ended between two items.
    End,
}

pub(super) struct Input {
    pub stream: Arc<Stream>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// Whether a short read shows that the socket is empty, which saves asking it again.
    trust_short_reads: bool,
    drained: bool,
    received_bytes: usize,
}

impl Input {
    pub(super) fn new(stream: Arc<Stream>) -> Self {
        let (buffer, start, end, trust_short_reads, drained, received_bytes) = Default::default();
        Self { stream, buffer, start, end, trust_short_reads, drained, received_bytes }
    }

    /// Starts a turn. After a hang-up no further event comes, so the socket is read to its end.
    pub(super) fn begin_turn(&mut self, trust_short_reads: bool) {
        (self.trust_short_reads, self.drained) = (trust_short_reads, false);
    }

    /// How much has arrived since the last call.
    pub(super) fn take_received_bytes(&mut self) -> usize {
        std::mem::take(&mut self.received_bytes)
    }

    pub(super) fn buffered(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub(super) fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// Reads until `parser` is content, and at most `ahead` bytes more.
    pub(super) fn parse<T>(
        &mut self,
        ahead: usize,
        mut parser: impl FnMut(&[u8]) -> Result<Parsed<T>, Violation>,
    ) -> Outcome<Next<T>> {
        loop {
            match parser(self.buffered())? {
                Parsed::Done(item, used) => {
                    self.consume(used);
                    return Ok(Next::Item(item));
                }
                Parsed::Need(len) => match self.read(len - self.buffered().len() + ahead)? {
                    None => return Ok(Next::Blocked),
                    Some(0) if self.buffered().is_empty() => return Ok(Next::End),
                    Some(0) => return Err(Fault::cut_short()),
                    Some(_) => {}
                },
            }
        }
    }

    /// Whether `len` bytes are buffered, after reading at most `ahead` more than that.
    pub(super) fn gather(&mut self, len: usize, ahead: usize) -> Outcome<bool> {
        while self.buffered().len() < len {
            match self.read(len - self.buffered().len() + ahead)? {
                None => return Ok(false),
                Some(0) => return Err(Fault::cut_short()),
                Some(_) => {}
            }
        }
        Ok(true)
    }

    /// Fills the start of `targets`, and returns how far. Up to `ahead` bytes that follow them
    /// are buffered in the same system call.
    pub(super) fn place<'a>(
        &'a mut self,
        mut targets: Vec<Target<'a>>,
        ahead: usize,
    ) -> Outcome<Option<usize>> {
        if !self.buffered().is_empty() {
            let placed = fill(&mut targets, self.buffered())?;
            self.consume(placed);
            return Ok(Some(placed));
        }
        targets.truncate(IOV_MAX - 1);
        let wanted: usize = targets.iter().map(Target::len).sum();
        self.make_room(ahead);
        targets.push((&mut self.buffer[..ahead]).into());
        let Some(got) = self.stream.receive(&mut targets)? else { return Ok(None) };
        if got == 0 {
            return Err(Fault::cut_short());
        }
        self.end = got.saturating_sub(wanted);
        self.received_bytes += got;
        Ok(Some(got.min(wanted)))
    }

    fn read(&mut self, len: usize) -> Outcome<Option<usize>> {
        if self.drained {
            return Ok(None);
        }
        self.make_room(len);
        let got = self.stream.receive(&mut [(&mut self.buffer[self.end..][..len]).into()])?;
        if let Some(got @ 1..) = got {
            self.end += got;
            self.received_bytes += got;
            self.drained = self.trust_short_reads && got < len;
        }
        Ok(got)
    }

    fn make_room(&mut self, len: usize) {
        if self.start == self.end || self.end + len > self.buffer.len() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end + len > self.buffer.len() {
            self.buffer.resize(self.end + len, 0);
        }
    }
}

/// Copies as much of `bytes` as fits to `targets`, and returns how much that was.
pub(super) fn fill(targets: &mut [Target<'_>], bytes: &[u8]) -> Outcome<usize> {
    let mut placed = 0;
    for target in targets {
        if placed == bytes.len() {
            break;
        }
        let len = target.len().min(bytes.len() - placed);
        target.fill_from(&bytes[placed..][..len]).map_err(Fault::memory)?;
        placed += len;
    }
    Ok(placed)
}
