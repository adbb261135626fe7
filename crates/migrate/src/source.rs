//! The host that the guest leaves.

use std::net::SocketAddr;
use std::time::Instant;

use pageferry_verbs::chunked::{Channel, Writer};

use crate::error::{Error, Failure, Result};
use crate::handover::{Event, Outcome, Source};
use crate::precopy::{Precopy, Round, Step};
use crate::{Cancel, DirtyPages, DirtyTracker, Message, Migration, Progress, Ram, Report, Vm};

/// Progress is reported after this many bytes.
const PROGRESS_STEP_BYTES: usize = 64 << 20;

impl Migration {
    /// Moves a running guest to the destination that listens at `to`.
    ///
    /// On success the guest stays paused here and must never be resumed. After
    /// [`Failure::Stayed`] it runs, and may be sent again with the same arguments.
    pub fn send(
        &self,
        to: SocketAddr,
        ram: &Ram,
        tracker: &mut dyn DirtyTracker,
        vm: &mut dyn Vm,
    ) -> Result<Report, Failure> {
        let began = Instant::now();
        // A guest has run in it, and may come back to it.
        ram.take_zeroed();
        let channel = Channel::connect(&self.device, to);
        let mut channel = self.configure(channel.map_err(|error| Failure::Stayed(error.into()))?);
        let outcome =
            self.greet(&mut channel, ram, tracker).map_err(Failure::Stayed).and_then(|writer| {
                let ram = &ram.through(writer.parts().to_vec());
                let (dirty, progress) = (DirtyPages::new(ram.layout()), Progress::default());
                Departure { settings: self, ram, tracker, vm, writer, dirty, progress }.run(began)
            });
        if let Err(Failure::Stayed(cause)) = &outcome {
            channel.abort(&cause.to_string());
        }
        outcome
    }

    fn greet<'a>(
        &self,
        channel: &'a mut Channel,
        ram: &Ram,
        tracker: &dyn DirtyTracker,
    ) -> Result<Writer<'a>> {
        tracker.check_tracks(ram)?;
        Message::check_len("the description", &self.description)?;
        let hello = Message::Hello { layout: ram.layout.clone(), description: &self.description };
        channel.send(&hello.to_bytes())?;
        Message::Welcome.expect_in(&channel.receive()?)?;
        Ok(Writer::new(channel, &ram.parts, self.pinning)?)
    }
}

struct Departure<'a> {
    settings: &'a Migration,
    ram: &'a Ram,
    tracker: &'a mut dyn DirtyTracker,
    vm: &'a mut dyn Vm,
    writer: Writer<'a>,
    dirty: DirtyPages,
    progress: Progress,
}

impl Departure<'_> {
    fn run(mut self, began: Instant) -> Result<Report, Failure> {
        let (mut state, mut cause, mut paused) = (Source::Precopy, None, began);
        let outcome = loop {
            let result = match state {
                Source::Precopy => self.precopy(),
                Source::Pause => {
                    paused = Instant::now();
                    self.vm.pause().map_err(Error::hook("pause the guest"))
                }
                Source::SendState => self.send_rest(),
                Source::AwaitLoaded => self.expect(&Message::Loaded),
                Source::SendCommit => {
                    // Giving up from here on brings only doubt, so a slow `resume` gets longer.
                    let channel = self.writer.channel();
                    channel.patience = channel.patience.saturating_mul(Writer::BACKLOG);
                    channel.cancel = Cancel::default();
                    self.writer.send(&Message::Commit.to_bytes()).map_err(Error::from)
                }
                Source::AwaitRunning => self.expect(&Message::Running),
                Source::Resume => self.vm.resume().map_err(|error| Error::NotResumed {
                    before: Box::new(cause.take().unwrap_or(Error::Protocol)),
                    cause: Box::new(Error::hook("resume the guest")(error)),
                }),
                Source::End(outcome) => break outcome,
            };
            state = state.next(Event::of(result, &mut cause));
        };
        let report = Report {
            total: began.elapsed(),
            blackout: paused.elapsed(),
            rounds: self.progress.round,
            blackout_bytes: self.dirty.bytes(),
            throttle_percent: self.progress.throttle_percent,
            transfer: self.writer.counters(),
            traffic: self.writer.channel().traffic(),
        };
        self.clean_up(outcome, cause.as_ref());
        outcome.explain(cause).map(|()| report)
    }

    /// The guest runs again by now, unless it is in doubt. The connection ends before the regions
    /// go: Writes may be in flight, and a NIC can then unpin in the background.
    fn clean_up(mut self, outcome: Outcome, cause: Option<&Error>) {
        if self.progress.throttle_percent > 0 {
            self.vm.throttle(0);
        }
        match cause.filter(|_| outcome == Outcome::Stayed) {
            Some(cause) => self.writer.channel().abort(&cause.to_string()),
            None => self.writer.channel().disconnect(),
        }
        self.tracker.stop();
    }

    fn precopy(&mut self) -> Result<()> {
        self.tracker.start().map_err(Error::Tracker)?;
        self.skip_untouched()?;
        let asked = Instant::now();
        self.writer.sync()?;
        let mut precopy = Precopy::new(self.settings.max_downtime, asked.elapsed());
        loop {
            let round = self.send_round()?;
            if self.progress.round == 1 && self.settings.device.attributes().pins() {
                self.writer.stage_writes()?;
            }
            let step = precopy.handle_round(round);
            tracing::debug!(?round, ?step, "pre-copy");
            match step {
                Step::Send => {}
                Step::Throttle(percent) => {
                    self.progress.throttle_percent = percent;
                    self.vm.throttle(percent);
                }
                Step::SwitchOver => return Ok(self.writer.freeze()?),
                Step::GiveUp => {
                    let max_downtime = self.settings.max_downtime;
                    return Err(Error::NotConverging { bytes: round.dirty_bytes, max_downtime });
                }
            }
        }
    }

    /// Makes the first round of all memory but what is known to be zero. The tracker is running,
    /// so a page that is touched after this look comes in a later round.
    fn skip_untouched(&mut self) -> Result<()> {
        let (layout, dirty) = (self.ram.layout(), &mut self.dirty);
        layout.iter().for_each(|&region| dirty.mark(region));
        let known = self.tracker.take_untouched().into_iter().flat_map(|range| {
            let regions = layout.iter().enumerate();
            regions.filter_map(move |(index, region)| Some((index, region.offsets_of(range)?)))
        });
        let zeros = known.chain(self.ram.untouched_runs());
        Ok(self.writer.clear(zeros.inspect(|(index, run)| dirty.remove(*index, run.clone())))?)
    }

    fn send_round(&mut self) -> Result<Round> {
        let (began, progress) = (Instant::now(), &mut self.progress);
        let report = |progress| self.settings.on_progress.iter().for_each(|tell| tell(progress));
        progress.round += 1;
        (progress.round_bytes, progress.sent_bytes) = (self.dirty.bytes(), 0);
        report(*progress);
        let mut unreported = 0;
        for (region, mut run) in self.dirty.runs() {
            while !run.is_empty() {
                let end = run.end.min((run.start + 1).next_multiple_of(PROGRESS_STEP_BYTES));
                self.writer.write(region, run.start..end)?;
                progress.sent_bytes += (end - run.start) as u64;
                unreported += end - std::mem::replace(&mut run.start, end);
                if unreported >= PROGRESS_STEP_BYTES || progress.sent_bytes == progress.round_bytes
                {
                    unreported = 0;
                    report(*progress);
                }
            }
        }
        self.writer.sync()?;
        let (sent_bytes, elapsed) = (progress.round_bytes, began.elapsed());
        self.dirty.clear();
        self.collect()?;
        Ok(Round { sent_bytes, elapsed, dirty_bytes: self.dirty.bytes() })
    }

    fn collect(&mut self) -> Result<()> {
        self.tracker.collect(&mut self.dirty).map_err(Error::Tracker)?;
        let what = "the memory that the guest wrote to";
        self.dirty.stray.map_or(Ok(()), |at| Err(Error::OtherMemory { what, address: at.0 }))
    }

    fn send_rest(&mut self) -> Result<()> {
        // Saving a device may write to the guest's memory, so it comes first.
        let state = self.vm.save().map_err(Error::hook("save the state"))?;
        Message::check_len("the saved state", &state)?;
        self.ram.check_is_still(self.vm.current_ram())?;
        self.tracker.check_tracks(self.ram)?;
        self.collect()?;
        self.dirty.runs().try_for_each(|(region, run)| self.writer.write(region, run))?;
        if self.settings.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        Ok(self.writer.send(&Message::State(&state).to_bytes())?)
    }

    fn expect(&mut self, message: &Message<'_>) -> Result<()> {
        message.expect_in(&self.writer.receive()?)
    }
}
