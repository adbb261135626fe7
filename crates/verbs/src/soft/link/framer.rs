//! Encodes the first stream's jobs as iWARP frames.

use pageferry_iwarp::{Destination, MAX_PAYLOAD, Outbound, Segment};

use crate::soft::core::Transfer;
use crate::soft::fault::Outcome;
use crate::soft::outbox::{Outbox, Queued};
use crate::soft::output::Output;

/// Payload for one system call. Control messages wait for no more than this.
const BATCH_BYTES: usize = 512 << 10;

/// Moves a batch of `backlog` to `output`, and returns the length of its payload.
pub(super) fn encode(
    outbound: &mut Outbound,
    backlog: &mut Outbox,
    output: &mut Output,
) -> Outcome<usize> {
    let mut payload = 0;
    while payload < BATCH_BYTES
        && !output.is_crowded()
        && let Some(queued) = backlog.jobs.front_mut()
    {
        if let (0, Some((_, ticket))) = (queued.progress, queued.job.request) {
            outbound.take_turn(&mut output.own, ticket);
        }
        let before = queued.progress;
        encode_frame(outbound, queued, &backlog.copies, output)?;
        payload += queued.progress - before;
        if queued.progress == queued.job.len {
            output.mark(queued.reports_to);
            backlog.jobs.pop_front();
        }
    }
    Ok(payload)
}

fn encode_frame(
    outbound: &mut Outbound,
    queued: &mut Queued,
    copies: &[u8],
    output: &mut Output,
) -> Outcome {
    let offset = queued.progress;
    let destination = match queued.job.transfer {
        Transfer::Write(to) => Destination::Write(to.offset(offset)),
        Transfer::Response(to) => Destination::Response(to.offset(offset)),
        Transfer::Send { solicited, immediate } => {
            Destination::Receive { offset, solicited, immediate }
        }
        Transfer::Message(message) => {
            outbound.message(&mut output.own, &message);
            return Ok(());
        }
        Transfer::Stripes { .. } => unreachable!("stripes go to lanes"),
    };
    let len = MAX_PAYLOAD.min(queued.job.len - offset);
    queued.progress += len;
    let frame = outbound.segment(
        &mut output.own,
        Segment { destination, len, last: queued.progress == queued.job.len },
    );
    // The source may be changing, so a CRC must cover a copy.
    output.add(&queued.job.payload, offset..offset + len, copies, outbound.has_crc())?;
    frame.close(&mut output.own);
    Ok(())
}
