//! Every history of a handover.
//!
//! Any step may fail, any host may crash at any moment, and a message that was sent may arrive at
//! any later time or never, even if sending it seemed to fail.

use std::collections::HashSet;

use super::{Destination, Event, Outcome, Source};

const STATE: u8 = 1;
const LOADED: u8 = 2;
const COMMIT: u8 = 4;
const RUNNING: u8 = 8;
const SOURCE_ABORTS: u8 = 16;
const DESTINATION_ABORTS: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct World {
    /// `None` once the host has crashed.
    source: Option<Source>,
    destination: Option<Destination>,
    runs_at_source: bool,
    /// It stays true through a crash: the guest has then done things that the source's copy has not.
    ran_at_destination: bool,
    sent: u8,
}

impl World {
    /// The events that a step can end with, each with the messages sent by then.
    fn endings(self, sends: u8, awaits: u8, abort: u8) -> Vec<(Event, u8)> {
        let mut endings = vec![(Event::Failed, self.sent), (Event::Failed, self.sent | sends)];
        if self.sent & awaits == awaits {
            endings.push((Event::Done, self.sent | sends));
        }
        if self.sent & abort != 0 {
            endings.extend([(Event::Declined, self.sent), (Event::Declined, self.sent | sends)]);
        }
        endings
    }

    fn source_steps(self, next: fn(Source, Event) -> Source) -> Vec<Self> {
        let Some(state) = self.source else { return Vec::new() };
        let (sends, awaits) = match state {
            Source::SendState => (STATE, 0),
            Source::AwaitLoaded => (0, LOADED),
            Source::SendCommit => (COMMIT, 0),
            Source::AwaitRunning => (0, RUNNING),
            Source::End(Outcome::Stayed) => (SOURCE_ABORTS, 0),
            _ => (0, 0),
        };
        let step = |(event, sent)| {
            let runs_at_source = match state {
                Source::Pause => event != Event::Done,
                Source::Resume => true,
                _ => self.runs_at_source,
            };
            Self { source: Some(next(state, event)), runs_at_source, sent, ..self }
        };
        let crash = |sent| Self { source: None, runs_at_source: false, sent, ..self };
        let endings = self.endings(sends, awaits, DESTINATION_ABORTS).into_iter();
        endings.flat_map(|ending| [step(ending), crash(ending.1)]).collect()
    }

    fn destination_steps(self) -> Vec<Self> {
        let Some(state) = self.destination else { return Vec::new() };
        let (sends, awaits) = match state {
            Destination::AwaitState => (0, STATE),
            Destination::SendLoaded => (LOADED, 0),
            Destination::AwaitCommit => (0, COMMIT),
            Destination::SendRunning => (RUNNING, 0),
            Destination::End(Outcome::Stayed) => (DESTINATION_ABORTS, 0),
            _ => (0, 0),
        };
        let endings = self.endings(sends, awaits, SOURCE_ABORTS).into_iter();
        let steps = endings.flat_map(|(event, sent)| {
            let resumes = state == Destination::Resume && event == Event::Done;
            let ran_at_destination = self.ran_at_destination || resumes;
            [Some(state.next(event)), None].map(|destination| Self {
                destination,
                ran_at_destination,
                sent,
                ..self
            })
        });
        steps.collect()
    }

    fn outcomes(self) -> (Option<Outcome>, Option<Outcome>) {
        (
            if let Some(Source::End(outcome)) = self.source { Some(outcome) } else { None },
            if let Some(Destination::End(outcome)) = self.destination {
                Some(outcome)
            } else {
                None
            },
        )
    }

    fn runs_twice(&self) -> bool {
        self.runs_at_source && self.ran_at_destination
    }
}

fn explore(next: fn(Source, Event) -> Source) -> HashSet<World> {
    let mut pending = vec![World {
        source: Some(Source::Precopy),
        destination: Some(Destination::AwaitState),
        runs_at_source: true,
        ran_at_destination: false,
        sent: 0,
    }];
    let mut seen = HashSet::new();
    while let Some(world) = pending.pop() {
        if seen.insert(world) {
            pending.extend(world.source_steps(next));
            pending.extend(world.destination_steps());
        }
    }
    seen
}

#[test]
fn the_guest_never_runs_twice() {
    assert_eq!(explore(Source::next).into_iter().find(World::runs_twice), None);
}

#[test]
fn each_outcome_tells_the_truth() {
    for world in explore(Source::next) {
        let (source, destination) = world.outcomes();
        let holds = match source {
            Some(Outcome::Moved) => world.ran_at_destination,
            Some(Outcome::Stayed) => world.runs_at_source && !world.ran_at_destination,
            Some(Outcome::InDoubt) => !world.runs_at_source,
            None => true,
        };
        let ran = world.ran_at_destination;
        assert!(holds && destination.is_none_or(|o| ran == (o == Outcome::Moved)), "{world:?}");
    }
}

#[test]
fn the_hosts_never_contradict_each_other() {
    use Outcome::{InDoubt, Moved, Stayed};
    let ended = |world: World| Some((world.outcomes().0?, world.outcomes().1?));
    let found: HashSet<_> = explore(Source::next).into_iter().filter_map(ended).collect();
    let certain = [(Moved, Moved), (Stayed, Stayed)];
    let doubtful = [(InDoubt, Moved), (InDoubt, Stayed), (InDoubt, InDoubt), (Stayed, InDoubt)];
    assert_eq!(found, certain.into_iter().chain(doubtful).collect());
}

#[test]
fn the_simulation_catches_a_source_that_resumes_when_in_doubt() {
    let rash = |state: Source, event| match state.next(event) {
        Source::End(Outcome::InDoubt) => Source::Resume,
        next => next,
    };
    assert!(explore(rash).iter().any(World::runs_twice));
}
