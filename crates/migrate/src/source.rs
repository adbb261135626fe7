//! The host that the guest leaves.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use pageferry_verbs::chunked::{Channel, Writer};

use crate::error::{Ending, Error, Handover, Result, Stayed};
use crate::handover::{Event, Outcome, Source};
use crate::precopy::{Precopy, Round, Step};
use crate::{
    BlackoutSplit, Cancel, Deadline, DirtyPages, Message, Migration, Progress, Ram, Report,
    SourceVm,
};

/// Progress is reported after this many bytes.
const PROGRESS_STEP_BYTES: usize = 64 << 20;

impl Migration {
    /// Moves the guest of `vm` to the destination that listens at `to`.
    ///
    /// After `Ok` the guest is paused here. After an error it is as it was, and may be sent again.
    pub fn depart(
        &self,
        to: SocketAddr,
        vm: &mut dyn SourceVm,
    ) -> Result<Handover<Report>, Stayed<Report>> {
        let ram = vm.ram().map_err(|e| Stayed::new(Ram::hook_failed(e), Report::default()))?;
        self.depart_with(to, &ram, vm)
    }

    pub(crate) fn depart_with(
        &self,
        to: SocketAddr,
        ram: &Ram,
        vm: &mut dyn SourceVm,
    ) -> Ending<Report> {
        let began = Instant::now();
        let early =
            |cause| Stayed::new(cause, Report { total: began.elapsed(), ..Report::default() });
        // A guest has run in it, and may come back to it.
        ram.forget_zeroed();
        let channel = Channel::connect(&self.device, to).map_err(|error| early(error.into()))?;
        let mut channel = self.configure(channel);
        if let Some(Deadline::Cancel(time)) = self.deadline
            && let Some(deadline) = began.checked_add(time)
        {
            channel.cancel = self.cancel.or_at(deadline);
        }
        let cause = match self.greet(&mut channel, ram, vm) {
            Ok(writer) => {
                let ram = ram.through(writer.parts().to_vec());
                let dirty = DirtyPages::new(ram.layout());
                let (settings, (progress, report)) = (self, Default::default());
                return Departure { settings, ram, vm, writer, dirty, progress, report }.run(began);
            }
            Err(error) => self.blame_deadline(error),
        };
        channel.abort(&cause.to_string());
        Err(early(cause))
    }

    /// The channel takes a deadline that has passed for being cancelled.
    fn blame_deadline(&self, error: Error) -> Error {
        match (error, self.deadline) {
            (Error::Cancelled, Some(Deadline::Cancel(time))) if !self.cancel.is_cancelled() => {
                Error::Deadline(time)
            }
            (error, _) => error,
        }
    }

    fn greet<'a>(
        &self,
        channel: &'a mut Channel,
        ram: &Ram,
        vm: &mut dyn SourceVm,
    ) -> Result<Writer<'a>> {
        vm.tracker().check_tracks(ram)?;
        Message::check_len("the description", &self.description)?;
        let hello = Message::Hello { layout: ram.layout.clone(), description: &self.description };
        channel.send(&hello.to_bytes())?;
        Message::Welcome.expect_in(&channel.receive()?)?;
        Ok(Writer::new(channel, &ram.parts, self.pinning)?)
    }
}

struct Departure<'a> {
    settings: &'a Migration,
    ram: Ram,
    vm: &'a mut dyn SourceVm,
    writer: Writer<'a>,
    dirty: DirtyPages,
    progress: Progress,
    report: Report,
}

impl Departure<'_> {
    fn run(mut self, began: Instant) -> Ending<Report> {
        let (mut state, mut cause, mut was_paused) = (Source::Precopy, None, false);
        let mut step_began = began;
        let outcome = loop {
            let result = match state {
                Source::Precopy => self.precopy(began).map_err(|e| self.settings.blame_deadline(e)),
                Source::Pause => {
                    was_paused = self.vm.is_paused();
                    let paused = if was_paused { Ok(()) } else { self.vm.pause() };
                    paused.map_err(Error::hook("pause the guest"))
                }
                Source::SendState => self.send_rest(was_paused),
                Source::AwaitLoaded => self.expect(&Message::Loaded),
                Source::SendCommit => {
                    // Giving up from here on brings only doubt, so a slow `resume` gets longer.
                    let channel = self.writer.channel();
                    channel.patience = channel.patience.saturating_mul(Writer::BACKLOG);
                    channel.cancel = Cancel::default();
                    self.writer.send(&Message::Commit.to_bytes()).map_err(Error::from)
                }
                Source::AwaitRunning => self.expect(&Message::Running),
                Source::Resume if was_paused => Ok(()),
                Source::Resume => self.vm.resume().map_err(|error| Error::NotResumed {
                    before: Box::new(cause.take().unwrap_or(Error::Protocol)),
                    cause: Box::new(Error::hook("resume the guest")(error)),
                }),
                Source::End(outcome) => break outcome,
            };
            let step_ended = Instant::now();
            charge(&mut self.report.split, state, step_ended - step_began);
            (state, step_began) = (state.next(Event::of(result, &mut cause)), step_ended);
        };
        let report = Report {
            total: began.elapsed(),
            blackout: self.report.split.total(),
            rounds: self.progress.round,
            throttle_percent: self.progress.throttle_percent,
            transfer: self.writer.counters(),
            traffic: self.writer.channel().traffic(),
            ..self.report
        };
        self.clean_up(outcome, cause.as_ref());
        outcome.explain(cause, report)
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
        self.vm.tracker().stop();
    }

    fn precopy(&mut self, began: Instant) -> Result<()> {
        self.vm.tracker().start().map_err(Error::Tracker)?;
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
            let deadline = self.settings.deadline;
            self.report.forced = step != Step::SwitchOver
                && matches!(deadline, Some(Deadline::SwitchOver(time)) if began.elapsed() >= time);
            match step {
                _ if self.report.forced => break,
                Step::SwitchOver => break,
                Step::Throttle(percent) if self.vm.throttle(percent) => {
                    self.progress.throttle_percent = percent;
                }
                Step::GiveUp if deadline.is_none() => {
                    let max_downtime = self.settings.max_downtime;
                    return Err(Error::NotConverging { bytes: round.dirty_bytes, max_downtime });
                }
                Step::Send | Step::Throttle(_) | Step::GiveUp => {}
            }
        }
        self.writer.freeze()?;
        // A deadline no longer counts: giving up from here on would only waste the pause.
        self.writer.channel().cancel = self.settings.cancel.clone();
        Ok(())
    }

    /// Makes the first round of all memory but what is known to be zero. The tracker is running,
    /// so a page that is touched after this look comes in a later round.
    fn skip_untouched(&mut self) -> Result<()> {
        let (layout, dirty) = (self.ram.layout(), &mut self.dirty);
        layout.iter().for_each(|&region| dirty.mark(region));
        let known = [self.vm.tracker().take_untouched(), self.vm.unplugged()];
        let known = known.into_iter().flatten().flat_map(|range| {
            let regions = layout.iter().enumerate();
            regions.filter_map(move |(index, region)| Some((index, region.offsets_of(range)?)))
        });
        let zeros = known.chain(self.ram.untouched_runs());
        Ok(self.writer.clear(zeros.inspect(|(index, run)| dirty.remove(*index, run.clone())))?)
    }

    fn send_round(&mut self) -> Result<Round> {
        let (began, progress) = (Instant::now(), &mut self.progress);
        let listener = &self.settings.on_progress;
        let report = |progress| listener.iter().for_each(|tell| tell(progress));
        (progress.round, progress.round_is_over) = (progress.round + 1, false);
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
        let (dirty_bytes, progress) = (self.dirty.bytes(), &mut self.progress);
        let per_second = |bytes| {
            let rate = u128::from(bytes) * 1_000_000_000 / elapsed.as_nanos().max(1);
            rate.try_into().unwrap_or(u64::MAX)
        };
        progress.round_is_over = true;
        progress.bytes_per_second = per_second(sent_bytes);
        progress.dirty_bytes_per_second = per_second(dirty_bytes);
        report(*progress);
        Ok(Round { sent_bytes, elapsed, dirty_bytes })
    }

    fn collect(&mut self) -> Result<()> {
        self.vm.tracker().collect(&mut self.dirty).map_err(Error::Tracker)?;
        let what = "the memory that the guest wrote to";
        self.dirty.stray.map_or(Ok(()), |at| Err(Error::OtherMemory { what, address: at.0 }))
    }

    fn send_rest(&mut self, was_paused: bool) -> Result<()> {
        // Saving a device may write to the guest's memory, so it comes first.
        let began = Instant::now();
        let state = self.vm.save();
        self.report.split.save = began.elapsed();
        let state = state.map_err(Error::hook("save the state"))?;
        Message::check_len("the saved state", &state)?;
        self.ram.check_is_still(self.vm.ram())?;
        self.collect()?;
        self.vm.tracker().check_tracks(&self.ram)?;
        self.report.blackout_bytes = self.dirty.bytes();
        self.dirty.runs().try_for_each(|(region, run)| self.writer.write(region, run))?;
        if self.settings.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        // The answer shows where the memory's time ends and the state's begins.
        self.writer.start_sync()?;
        let state = if was_paused { Message::PausedState(&state) } else { Message::State(&state) };
        let sent = self.writer.send(&state.to_bytes()).and_then(|()| self.writer.finish_sync());
        // The guest is about to run again, and the state must not arrive with what it writes then.
        if sent.is_err() && self.writer.is_reading() {
            self.writer.channel().disconnect();
        }
        Ok(sent?)
    }

    fn expect(&mut self, message: &Message<'_>) -> Result<()> {
        message.expect_in(&self.writer.receive()?)
    }
}

/// Adds the `time` of one step of the handover to its part of the blackout.
fn charge(split: &mut BlackoutSplit, step: Source, time: Duration) {
    match step {
        Source::Precopy | Source::End(_) => {}
        Source::Pause => split.pause = time,
        Source::SendState => split.memory = time.saturating_sub(split.save),
        Source::AwaitLoaded => split.load = time,
        Source::SendCommit | Source::AwaitRunning | Source::Resume => split.resume += time,
    }
}
