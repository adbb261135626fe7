//! Follows the dialogue of a QEMU's migration, and answers its questions about each MiB on the spot.
//!
//! Whatever is not answered here goes to the destination, which is always right, only slower.

use pageferry_iwarp::qemu::{Answer, Blocks, HEADER_LEN, QUESTION_LEN, Subject};

use super::work::{Local, Work};
use super::{Delivery, Phase, State};
use crate::soft::keys::{Slice, cut, publish};
use crate::{Completed, Error, Operation, Request, RequestFlags, Result};

/// QEMU's longest message.
const MAX_MESSAGE: usize = 512 << 10;
/// Besides those that have completed ahead of the link.
const PLACES_FOR_WRITES: u32 = 4;

impl State {
    /// Looks at the message of `len` bytes that is in the oldest receive.
    pub(super) fn overhear(&mut self, len: usize) {
        let Some(buffer) = self.receive.oldest().filter(|_| len <= MAX_MESSAGE) else { return };
        let Phase::Connected(session) = &mut self.phase else { return };
        match read(buffer, HEADER_LEN.min(len)).and_then(|header| Subject::of(&header)) {
            // A guest's own RDMA device connects by hand, and what it says is none of our business.
            _ if session.is_by_hand() => {}
            // QEMU posts this buffer again before it has read it, and on the return path its peer
            // does not wait to be asked for more. It asks once it has read all.
            Some(Subject::Stream) => self.receive.pause(),
            Some(Subject::Blocks) => {
                session.qemu_blocks = read(buffer, len).and_then(|list| Blocks::parse(&list));
            }
            None => {}
        }
    }

    /// QEMU's 512 places would hide half a gigabyte of progress, which looks like a stall on a slow
    /// link. It takes a full queue in its stride, and waits for one of its Writes.
    pub(super) fn pace(&self, work: &Work) -> Result<()> {
        let is_source =
            matches!(&self.phase, Phase::Connected(session) if session.qemu_blocks.is_some());
        let is_write = matches!(work.operation, Operation::Write { .. });
        if is_source && is_write && self.send.places_used() >= PLACES_FOR_WRITES {
            Err(Error::QueueFull)
        } else {
            Ok(())
        }
    }

    /// Returns whether `request` has been dealt with.
    pub(super) fn take_shortcut(&mut self, request: &Request<'_>, work: &Work) -> Result<bool> {
        let Some(Answer { zeros, replies }) = self.answer(work) else { return Ok(false) };
        let Phase::Connected(session) = &mut self.phase else { return Ok(false) };
        let can_clear = zeros.is_none() || session.has_lanes() && self.send.has_room_for_own();
        // The peer has no credit for these receives, so no reader can be filling them.
        if !(can_clear
            && self.receive.are_just_right_for(replies.iter().map(Vec::len))
            && work.flags.contains(RequestFlags::SIGNALLED)
            && self.send.has_room_for(work)
            && session.withdraw_receives(replies.len()))
        {
            return Ok(false);
        }
        self.send.complete_at_once(request, work)?;
        zeros.inspect(|&(to, len)| self.send.push_own(Work::zeros(to, len)));
        for reply in replies {
            let (buffer, len) = (self.receive.oldest().unwrap_or_default(), reply.len());
            if let Err(fault) = publish(cut(buffer, 0..len), &reply) {
                session.fail(fault);
                break;
            }
            let kind = Completed::Receive;
            self.receive.complete(Delivery { kind, len, immediate: None, solicited: false });
        }
        Ok(true)
    }

    fn answer(&self, work: &Work) -> Option<Answer> {
        match (&self.phase, work.operation, &work.local, work.len) {
            (
                Phase::Connected(session),
                Operation::Send { immediate: None },
                Ok(Local::Registered(question)),
                QUESTION_LEN,
            ) => session.qemu_blocks.as_ref()?.answer(&read(question, QUESTION_LEN)?),
            _ => None,
        }
    }
}

fn read(slices: &[Slice], len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    cut(slices, 0..len).try_for_each(|slice| slice.append_to(&mut bytes)).ok().map(|()| bytes)
}
