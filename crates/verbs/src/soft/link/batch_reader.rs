//! Places the batches of one lane, beside the other lanes.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use pageferry_iwarp::Violation;
use pageferry_iwarp::lane::{MIN_BATCH_LEN, Run, TAIL};
use pageferry_iwarp::order::LaneOrder;
use pageferry_memory::Target;

use super::context::{Context, Tail, Tails};
use super::input::{Input, Next, fill};
use crate::Access;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::Slice;
use crate::soft::stages::Decoder;
use crate::soft::stream::Flow;

const RUNS_IN_SYSTEM_CALL: usize = 128;

/// A run that has been announced and checked.
struct Due {
    run: Run,
    /// It starts once all tickets below this have taken effect.
    needs: u64,
    to: Slice,
    tail: [u8; TAIL],
    arrived: usize,
}

impl Due {
    fn body(&self) -> usize {
        self.run.len - self.run.held
    }
}

#[derive(Default)]
pub(super) struct BatchReader {
    index: usize,
    order: LaneOrder,
    due: VecDeque<Due>,
    /// The runs behind those, from one that cannot be checked yet, or is refused.
    unchecked: VecDeque<Run>,
    /// Of the piece that is arriving.
    tails: Tails,
    /// Reported together, as all lanes share the sequencer.
    finished: Vec<(u64, Tails)>,
    decoder: Decoder,
    /// The length of a compressed payload that has yet to arrive whole.
    packed_len: Option<usize>,
    /// What it unpacks to. Empty if the payload is plain.
    unpacked: Vec<u8>,
    placed_bytes: usize,
}

impl BatchReader {
    pub(super) fn new(index: usize, decoder: Decoder) -> Self {
        Self { index, decoder, ..Self::default() }
    }

    pub(super) fn step(&mut self, link: &Context, input: &mut Input) -> Outcome<Flow> {
        if self.due.is_empty() && self.unchecked.is_empty() {
            match input.parse(0, |bytes| self.decoder.parse(bytes))? {
                Next::Item(item) => {
                    let Some(batch) = self.decoder.open(item, |run| disclose(link, run))? else {
                        return Ok(Flow::Again);
                    };
                    (self.packed_len, self.placed_bytes) = (batch.compressed_len, 0);
                    self.unpacked.resize(self.packed_len.map_or(0, |_| batch.payload_len()), 0);
                    link.dispatcher.expect_reply();
                    self.unchecked = batch.runs.into();
                }
                Next::Blocked => return Ok(Flow::Blocked),
                Next::End => return Ok(Flow::Done),
            }
        }
        if self.due.is_empty() && !self.check(link)? {
            return Ok(Flow::Blocked);
        }
        while let Some(first) = self.due.front_mut() {
            if !link.reach(self.index, first.needs) {
                return Ok(Flow::Blocked);
            }
            let arrived =
                if first.run.zero { Some(clear(first)?) } else { self.receive(link, input)? };
            let Some(arrived) = arrived else { return Ok(Flow::Blocked) };
            link.activity.progressed.raise();
            self.advance(link, arrived)?;
        }
        Ok(Flow::Again)
    }

    /// Makes runs due, and returns false if the first has to wait.
    fn check(&mut self, link: &Context) -> Outcome<bool> {
        while let Some(&run) = self.unchecked.front() {
            // A lane may say that it waits only when it has nothing else to do.
            let reach = |needs| match self.due.is_empty() {
                true => link.reach(self.index, needs),
                false => needs <= link.effective(),
            };
            match link.queues.resolve(run.to, run.len, Access::REMOTE_WRITE) {
                Ok(to) => {
                    if !run.zero
                        && let Ok(memory) = to.lease()
                    {
                        memory.expect_write(to.offset, to.len);
                    }
                    let by_address = self.order.admit(&run, link.effective())?;
                    let needs =
                        if link.queues.keys.has_aliases() { run.ticket } else { by_address };
                    self.due.push_back(Due { run, needs, to, tail: [0; TAIL], arrived: 0 });
                }
                // It fails the connection only when all before it has taken effect.
                Err(refusal) if reach(run.ticket) => return Err(Violation::Write(refusal).into()),
                Err(_) => break,
            }
            self.unchecked.pop_front();
        }
        Ok(!self.due.is_empty())
    }

    /// Receives into all the runs at the front that have payload and may start.
    fn receive(&mut self, link: &Context, input: &mut Input) -> Outcome<Option<usize>> {
        let effective = link.effective();
        let startable = |due: &&mut Due| !due.run.zero && due.needs <= effective;
        let mut group = Vec::new();
        for due in self.due.iter_mut().take(RUNS_IN_SYSTEM_CALL).take_while(startable) {
            let body = due.body();
            let Due { to, tail, arrived, run, .. } = due;
            let (to, arrived) = (&*to, *arrived);
            let body_left = (to.offset + arrived.min(body), body.saturating_sub(arrived));
            group.push((to.lease()?, body_left, &mut tail[arrived.saturating_sub(body)..run.held]));
        }
        let mut targets = Vec::with_capacity(2 * group.len() + 1);
        for (memory, (offset, len), tail) in &mut group {
            targets.extend(memory.targets(*offset, *len).ok_or_else(Fault::read_only)?);
            targets.push(Target::from(&mut **tail));
        }
        if self.unpacked.is_empty() {
            return input.place(targets, MIN_BATCH_LEN);
        }
        if let Some(len) = self.packed_len {
            if !input.gather(len, MIN_BATCH_LEN)? {
                return Ok(None);
            }
            self.decoder.unpack(&input.buffered()[..len], &mut self.unpacked)?;
            input.consume(len);
            self.packed_len = None;
        }
        let placed = fill(&mut targets, &self.unpacked[self.placed_bytes..])?;
        self.placed_bytes += placed;
        Ok(Some(placed))
    }

    /// Accounts for `arrived` bytes of the runs at the front, and finishes the pieces that they end.
    fn advance(&mut self, link: &Context, mut arrived: usize) -> Outcome {
        while arrived > 0
            && let Some(due) = self.due.front_mut()
        {
            let share = arrived.min(due.run.len - due.arrived);
            (due.arrived, arrived) = (due.arrived + share, arrived - share);
            if due.arrived < due.run.len {
                break;
            }
            if due.run.held > 0 {
                let (to, follows_body) =
                    (due.to.part(due.body()..due.run.len), due.body() > 0 && !due.run.zero);
                self.tails.push(Tail { to, bytes: due.tail, follows_body });
            }
            if due.run.last {
                self.finished.push((due.run.ticket, std::mem::take(&mut self.tails)));
            }
            self.due.pop_front();
        }
        if self.finished.is_empty() { Ok(()) } else { link.finish(self.finished.drain(..)) }
    }
}

/// The target of `run`, if the peer may learn its digests. Through an alias, another lane could
/// change it after that.
fn disclose(link: &Context, run: &Run) -> Option<Slice> {
    let queues = &link.queues;
    let may_learn = queues.is_migration_target.load(SeqCst) && !queues.keys.has_aliases();
    queues.resolve(run.to, run.len, Access::REMOTE_WRITE).ok().filter(|_| may_learn)
}

/// Clears the body of a zero run, and returns the run's length.
fn clear(due: &mut Due) -> Outcome<usize> {
    let (memory, body) = (due.to.lease()?, due.body());
    memory.clear(due.to.offset, body).map_err(Fault::memory)?;
    // Storing zeros over zeros could allocate a page that nobody has touched.
    if due.run.held > 0
        && memory.is_zero(due.to.offset + body, due.run.held).map_err(Fault::memory)?
    {
        due.run.held = 0;
    }
    Ok(due.run.len)
}
