//! Encodes the first stream's jobs as iWARP frames.

use pageferry_iwarp::{Destination, MAX_PAYLOAD, Outbound, Segment};

use super::outbox::{Errand, Job, Outbox};
use super::output::Output;
use crate::Traffic;
use crate::soft::fault::Outcome;

/// Payload for one system call. Control messages wait for no more than this.
const BATCH: usize = 512 << 10;

/// Moves a batch of `backlog` to `output`.
pub(super) fn encode(
    outbound: &mut Outbound,
    backlog: &mut Outbox,
    output: &mut Output,
) -> Outcome<Traffic> {
    let mut payload = 0;
    while payload < BATCH
        && !output.is_crowded()
        && let Some(job) = backlog.jobs.front_mut()
    {
        if let (0, Some((_, ticket))) = (job.progress, job.request) {
            outbound.take_turn(&mut output.own, ticket);
        }
        let before = job.progress;
        encode_frame(outbound, job, &backlog.gathered, output)?;
        payload += job.progress - before;
        if job.progress == job.len {
            output.mark(job.reports_to());
            backlog.jobs.pop_front();
        }
    }
    Ok(Traffic { payload_bytes: payload as u64, ..Traffic::default() })
}

fn encode_frame(
    outbound: &mut Outbound,
    job: &mut Job,
    gathered: &[u8],
    output: &mut Output,
) -> Outcome {
    let offset = job.progress;
    let destination = match job.errand {
        Errand::Write(to) => Destination::Write(to.offset(offset)),
        Errand::Response(to) => Destination::Response(to.offset(offset)),
        Errand::Send { solicited, immediate } => {
            Destination::Receive { offset, solicited, immediate }
        }
        Errand::Message(message) => {
            outbound.message(&mut output.own, &message);
            return Ok(());
        }
        Errand::Stripes { .. } => unreachable!("stripes go to lanes"),
    };
    let len = MAX_PAYLOAD.min(job.len - offset);
    job.progress += len;
    let frame = outbound
        .segment(&mut output.own, Segment { destination, len, last: job.progress == job.len });
    // The source may be changing, so a CRC must cover a copy.
    output.add(&job.payload, offset..offset + len, gathered, outbound.has_crc())?;
    frame.close(&mut output.own);
    Ok(())
}
