//! Bytes that are ready for the socket, most of them still in the program's memory.

use std::collections::VecDeque;
use std::ops::Range;

use pageferry_memory::{IOV_MAX, Source};
use smallvec::SmallVec;

use super::core::Serial;
use super::fault::{Fault, Outcome};
use super::keys::{Lease, Slice, cut};
use super::outbox::{Payload, SHORT_JOB_BYTES};

enum Part {
    Own(Range<usize>),
    Copied(Range<usize>),
    Borrowed(Slice),
    /// All before it has been copied out of this request's source.
    Mark(Serial),
}

impl Part {
    fn len(&self) -> usize {
        match self {
            Self::Own(range) | Self::Copied(range) => range.len(),
            Self::Borrowed(slice) => slice.len,
            Self::Mark(_) => 0,
        }
    }

    fn skip(&mut self, count: usize) {
        match self {
            Self::Own(range) | Self::Copied(range) => range.start += count,
            Self::Borrowed(slice) => *slice = slice.part(count..slice.len),
            Self::Mark(_) => {}
        }
    }
}

#[derive(Default)]
pub(super) struct Output {
    /// Framing and copies. What is appended here goes out in its turn.
    pub(super) own: Vec<u8>,
    /// How much of `own` is in `parts`.
    listed: usize,
    parts: VecDeque<Part>,
}

impl Output {
    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.listed == self.own.len()
    }

    /// Whether one system call could not take much more.
    pub(super) fn is_crowded(&self) -> bool {
        self.parts.len() > IOV_MAX / 2
    }

    /// Whether it is worth lending to the socket. A lone page is cheaper to copy.
    pub(super) fn has_long_borrowed_part(&self) -> bool {
        self.parts
            .iter()
            .any(|part| matches!(part, Part::Borrowed(slice) if slice.len > SHORT_JOB_BYTES))
    }

    /// Appends `range` of a job's payload; with `copy`, to `own`.
    pub(super) fn add(
        &mut self,
        payload: &Payload,
        range: Range<usize>,
        copies: &[u8],
        copy: bool,
    ) -> Outcome {
        match payload {
            Payload::Copied(whole) => {
                let range = whole.start + range.start..whole.start + range.end;
                if copy {
                    self.own.extend_from_slice(&copies[range])
                } else {
                    self.list(Part::Copied(range))
                }
            }
            Payload::Zeros => self.own.resize(self.own.len() + range.len(), 0),
            Payload::Borrowed(slices) => {
                for slice in cut(slices, range) {
                    if copy {
                        slice.append_to(&mut self.own)?
                    } else {
                        self.list(Part::Borrowed(slice))
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn mark(&mut self, serial: Option<Serial>) {
        serial.into_iter().for_each(|serial| self.list(Part::Mark(serial)));
    }

    /// Puts what `encode` appends ahead of everything.
    pub(super) fn prepend(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        self.list_own();
        encode(&mut self.own);
        self.parts.push_front(Part::Own(self.listed..self.own.len()));
        self.listed = self.own.len();
    }

    /// Copies all that is left into `flat`, which then takes the place of `own`. The program's
    /// memory is no longer needed afterwards, so all marks go to `copied`.
    pub(super) fn flatten(
        &mut self,
        copies: &[u8],
        flat: &mut Vec<u8>,
        copied: &mut Vec<Serial>,
    ) -> Outcome {
        self.list_own();
        flat.clear();
        for part in self.parts.drain(..) {
            match part {
                Part::Own(range) => flat.extend_from_slice(&self.own[range]),
                Part::Copied(range) => flat.extend_from_slice(&copies[range]),
                Part::Borrowed(slice) => slice.append_to(flat)?,
                Part::Mark(serial) => copied.push(serial),
            }
        }
        std::mem::swap(&mut self.own, flat);
        self.listed = 0;
        Ok(())
    }

    /// Calls `send` once, and returns the bytes that it took. Marks passed go to `copied`.
    pub(super) fn send(
        &mut self,
        copies: &[u8],
        copied: &mut Vec<Serial>,
        send: impl FnOnce(&[Source<'_>]) -> Outcome<Option<usize>>,
    ) -> Outcome<Option<usize>> {
        self.list_own();
        let Some(sent) = self.send_parts(copies, send)? else { return Ok(None) };
        let mut left = sent;
        while let Some(part) = self.parts.front_mut() {
            if part.len() > left {
                part.skip(left);
                return Ok(Some(sent));
            }
            left -= part.len();
            if let Some(Part::Mark(serial)) = self.parts.pop_front() {
                copied.push(serial);
            }
        }
        self.own.clear();
        self.listed = 0;
        Ok(Some(sent))
    }

    fn send_parts(
        &self,
        copies: &[u8],
        send: impl FnOnce(&[Source<'_>]) -> Outcome<Option<usize>>,
    ) -> Outcome<Option<usize>> {
        let mut leases = SmallVec::<[Lease<'_>; 8]>::new();
        for part in &self.parts {
            if let Part::Borrowed(slice) = part {
                leases.push(slice.lease()?);
            }
        }
        let (mut sources, mut leases) = (SmallVec::<[Source<'_>; 8]>::new(), leases.iter());
        for part in &self.parts {
            match part {
                Part::Own(range) => sources.push(self.own[range.clone()].into()),
                Part::Copied(range) => sources.push(copies[range.clone()].into()),
                Part::Borrowed(slice) => {
                    let spans =
                        leases.next().and_then(|memory| memory.sources(slice.offset, slice.len));
                    sources.extend(spans.ok_or_else(|| Fault::local("a source is not readable"))?);
                }
                Part::Mark(_) => {}
            }
        }
        if sources.is_empty() { Ok(Some(0)) } else { send(&sources) }
    }

    fn list(&mut self, part: Part) {
        self.list_own();
        match (self.parts.back_mut(), part) {
            (Some(Part::Copied(last)), Part::Copied(next)) if last.end == next.start => {
                last.end = next.end
            }
            (_, part) => self.parts.push_back(part),
        }
    }

    fn list_own(&mut self) {
        if self.listed < self.own.len() {
            self.parts.push_back(Part::Own(self.listed..self.own.len()));
            self.listed = self.own.len();
        }
    }
}
