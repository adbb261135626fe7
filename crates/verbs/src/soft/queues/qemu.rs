//! Answers QEMU's questions about each MiB of a guest on the spot, which saves their round trips.
//!
//! Whatever is not answered here goes to the destination, which is always right, only slower.

use pageferry_iwarp::qemu::{Answer, Blocks, HEADER_LEN, QUESTION_LEN};

use super::send_queue::{Local, Work};

use super::{Delivery, Phase, State};
use crate::soft::keys::{Slice, cut, publish};
use crate::{Completed, Operation, Request, RequestFlags, Result};

/// QEMU's longest message.
const MAX_MESSAGE: usize = 512 << 10;

impl State {
    /// Looks at the message of `len` bytes that is in the oldest receive.
    pub(super) fn overhear(&mut self, len: usize) {
        let Some(buffer) = self.receive.oldest().filter(|_| len <= MAX_MESSAGE) else { return };
        if read(buffer, HEADER_LEN.min(len)).is_some_and(|header| Blocks::follow(&header))
            && let Phase::Connected(session) = &mut self.phase
            && !session.is_by_hand()
        {
            session.qemu_blocks = read(buffer, len).and_then(|list| Blocks::parse(&list));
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
