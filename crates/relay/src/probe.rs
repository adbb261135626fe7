//! Both ends of a probe: a connection between relays whose bytes are only counted.

use std::io;
use std::time::{Duration, Instant};

use crate::StreamError;
use crate::link::{Arrival, Link};
use crate::window::Outbound;
use crate::wire::{Notice, PIECE_LEN};

/// A relay ends a probe that takes longer.
const LONGEST: Duration = Duration::from_secs(30);
/// Left out of the rate: TCP's slow start, and what a token bucket lets pass at any speed.
const WARM_UP: Duration = Duration::from_millis(250);
const MEASURED: Duration = Duration::from_secs(1);

/// Frees all that the caller writes, until it hangs up.
pub(crate) fn answer(mut link: Link) -> Result<(), StreamError> {
    let began = Instant::now();
    let mut free_all = || {
        while let Some(left) = LONGEST.checked_sub(began.elapsed()) {
            let Arrival::Notice(Notice::Written(position)) = link.wait(left)? else {
                return Err(StreamError::Protocol("a notice out of turn"));
            };
            link.send(Notice::Freed(position))?;
        }
        Ok(())
    };
    match free_all() {
        Err(StreamError::RelayGone) => Ok(()),
        outcome => outcome,
    }
}

/// The caller's end. It sends noise, which no stage can shorten.
pub(crate) struct Probe {
    link: Link,
    outbound: Outbound,
}

impl Probe {
    pub(crate) fn new(link: Link) -> io::Result<Self> {
        let (staging, mut noise) = (link.staging(), vec![0; link.staging().len()]);
        fastrand::fill(&mut noise);
        staging.write_at(0, &noise)?;
        Ok(Self { outbound: Outbound::new(staging.len(), link.peer_ring_len()), link })
    }

    /// How long it takes until `len` bytes are known to have arrived.
    pub(crate) fn round_trip(&mut self, len: usize) -> Result<Duration, StreamError> {
        let began = Instant::now();
        while !self.write(len)? {
            self.wait()?;
        }
        while self.outbound.freed() < self.outbound.posted() {
            self.wait()?;
        }
        Ok(began.elapsed())
    }

    /// Bytes a second.
    pub(crate) fn rate(&mut self) -> Result<f64, StreamError> {
        self.flood(WARM_UP)?;
        let (began, before) = (Instant::now(), self.outbound.freed());
        self.flood(MEASURED)?;
        Ok((self.outbound.freed() - before) as f64 / began.elapsed().as_secs_f64())
    }

    /// Keeps the link full, and returns at the first `Freed` after `time`.
    fn flood(&mut self, time: Duration) -> Result<(), StreamError> {
        let began = Instant::now();
        loop {
            while self.write(PIECE_LEN)? {}
            let before = self.outbound.freed();
            self.wait()?;
            if self.outbound.freed() > before && began.elapsed() >= time {
                return Ok(());
            }
        }
    }

    /// Writes up to `len` bytes, if there is room.
    fn write(&mut self, len: usize) -> Result<bool, StreamError> {
        let Some(room) = self.outbound.room().filter(|_| self.link.may_post()) else {
            return Ok(false);
        };
        let len = len.min(room.len);
        self.link.write(room, len, self.outbound.post(len))?;
        self.outbound.announce().map_or(Ok(()), |notice| self.link.send(notice))?;
        Ok(true)
    }

    fn wait(&mut self) -> Result<(), StreamError> {
        match self.link.wait(self.link.stall_timeout())? {
            Arrival::Copied(position) => self.outbound.handle_copied(position),
            Arrival::Notice(Notice::Freed(position)) => {
                self.outbound.handle_freed(position).map_err(StreamError::Protocol)?;
            }
            Arrival::Notice(_) => return Err(StreamError::Protocol("a notice out of turn")),
        }
        Ok(())
    }
}
