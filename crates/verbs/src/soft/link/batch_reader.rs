//! Places the batches of one lane, beside the other lanes.

use std::collections::VecDeque;
use std::sync::Arc;

use pageferry_iwarp::lane::{Batch, Run, TAIL, WINDOW_KEY};
use pageferry_iwarp::order::LaneOrder;
use pageferry_iwarp::{Refusal, Violation};
use pageferry_memory::Target;
use smallvec::SmallVec;

use super::input::{Input, Next};
use super::unpacker::Unpacker;
use super::window::Opening;
use super::{Flow, Link};
use crate::Access;
use crate::soft::fault::{Fault, Outcome};
use crate::soft::keys::{Slice, Slices};
use crate::soft::stream::Stream;

/// Runs received in one system call.
const GROUP: usize = 128;

/// The last bytes of a Write, held back until its ticket takes effect.
pub(super) struct Tail {
    to: Slice,
    bytes: [u8; TAIL],
    /// Whether the byte before it has just been stored, which shows that its page is backed.
    follows_body: bool,
}

pub(super) type Tails = SmallVec<[Tail; 1]>;

impl Tail {
    pub(super) fn store(&self) -> Outcome {
        let (memory, bytes) = (self.to.lease()?, &self.bytes[..self.to.len]);
        let stored = match self.follows_body {
            true => memory.publish_after_receive(self.to.offset, bytes),
            false => memory.publish(self.to.offset, bytes),
        };
        stored.map_err(Fault::memory)
    }
}

/// A run that has been announced and checked.
struct Due {
    run: Run,
    /// It starts once all tickets below this have taken effect.
    needs: u64,
    to: Slice,
    tail: [u8; TAIL],
    arrived: usize,
    _window: Option<Arc<Opening>>,
}

impl Due {
    fn body(&self) -> usize {
        self.run.len - self.run.held
    }
}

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
    unpacker: Unpacker,
}

impl BatchReader {
    pub(super) fn new(index: usize) -> Self {
        Self {
            index,
            order: LaneOrder::default(),
            due: VecDeque::new(),
            unchecked: VecDeque::new(),
            tails: Tails::new(),
            finished: Vec::new(),
            unpacker: Unpacker::default(),
        }
    }

    pub(super) fn step(
        &mut self,
        link: &Link,
        stream: &Stream,
        input: &mut Input,
    ) -> Outcome<Flow> {
        if self.due.is_empty() && self.unchecked.is_empty() {
            match input.parse(stream, 0, Batch::parse)? {
                Next::Item(batch) => {
                    self.unpacker.expect(&batch);
                    link.expect_reply();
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
            let arrived = if first.run.zero {
                Some(clear(first)?)
            } else {
                self.receive(link, stream, input)?
            };
            let Some(arrived) = arrived else { return Ok(Flow::Blocked) };
            link.signs.worked();
            self.advance(link, arrived)?;
        }
        Ok(Flow::Again)
    }

    /// Makes runs due, and returns false if the first has to wait.
    fn check(&mut self, link: &Link) -> Outcome<bool> {
        while let Some(&run) = self.unchecked.front() {
            // A lane may say that it waits only when it has nothing else to do.
            let reach = |needs| match self.due.is_empty() {
                true => link.reach(self.index, needs),
                false => needs <= link.effective(),
            };
            if run.to.key == WINDOW_KEY && !reach(run.after) {
                break;
            }
            match resolve(link, &run) {
                Ok((targets, window)) => self.admit(link, run, targets, window)?,
                // It fails the connection only when all before it has taken effect.
                Err(refusal) if reach(run.ticket) => return Err(Violation::Write(refusal).into()),
                Err(_) => break,
            }
            self.unchecked.pop_front();
        }
        Ok(!self.due.is_empty())
    }

    fn admit(
        &mut self,
        link: &Link,
        run: Run,
        targets: Slices,
        window: Option<Arc<Opening>>,
    ) -> Outcome {
        let by_address = self.order.admit(&run, link.effective())?;
        let needs = if link.queues.keys.has_aliases() { run.ticket } else { by_address };
        let held = if window.is_some() { 0 } else { run.held };
        let mut left = run.len;
        for to in targets {
            left -= to.len;
            let run = Run { len: to.len, held, last: run.last && left == 0, ..run };
            let _window = window.clone();
            self.due.push_back(Due { run, needs, to, tail: [0; TAIL], arrived: 0, _window });
        }
        Ok(())
    }

    /// Receives into all the runs at the front that have payload and may start.
    fn receive(
        &mut self,
        link: &Link,
        stream: &Stream,
        input: &mut Input,
    ) -> Outcome<Option<usize>> {
        let effective = link.effective();
        let startable = |due: &&mut Due| !due.run.zero && due.needs <= effective;
        let mut group = Vec::new();
        for due in self.due.iter_mut().take(GROUP).take_while(startable) {
            let body = due.body();
            let Due { to, tail, arrived, run, .. } = due;
            let (to, arrived) = (&*to, *arrived);
            let body_left = (to.offset + arrived.min(body), body.saturating_sub(arrived));
            group.push((to.lease()?, body_left, &mut tail[arrived.saturating_sub(body)..run.held]));
        }
        let mut targets = Vec::with_capacity(2 * group.len() + 1);
        for (memory, (offset, len), tail) in &mut group {
            targets.extend(memory.targets(*offset, *len).ok_or_else(super::read_only)?);
            targets.push(Target::from(&mut **tail));
        }
        self.unpacker.place(stream, input, targets)
    }

    /// Accounts for `arrived` bytes of the runs at the front, and finishes the pieces that they end.
    fn advance(&mut self, link: &Link, mut arrived: usize) -> Outcome {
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

fn resolve(link: &Link, run: &Run) -> Result<(Slices, Option<Arc<Opening>>), Refusal> {
    match run.to.key {
        WINDOW_KEY => link.window.resolve(run).map(|(targets, window)| (targets, Some(window))),
        _ => Ok(([link.queues.resolve(run.to, run.len, Access::REMOTE_WRITE)?].into(), None)),
    }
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
