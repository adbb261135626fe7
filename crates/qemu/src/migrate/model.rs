//! A model check of the handover: two commands, each with its own destination, and an operator who acts at any step.
//!
//! The commands run the real [`Evidence`] and [`decide`]. Every order of their steps, of QEMU's and of up to
//! [`DISTURBANCES`] of the operator's is tried. The first command may reach both sides through agents, and so do
//! without some looks.

use std::collections::HashSet;

use super::evidence::{Evidence, News, Status};
use super::handover::*;

const DISTURBANCES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Run {
    Running,
    Paused,
    Postmigrate,
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Next {
    SwitchEventsOn,
    Migrate,
    LookAtDestination,
    LookAtSource,
    /// The same, with no look at the destination before it.
    LookAtSourceAlone,
    Take(Step),
    SwitchEventsOff,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Command {
    next: Next,
    facts: Facts,
    evidence: Evidence,
    /// What its destination really does.
    destination: Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct World {
    run: Run,
    /// The latest migration, and the command that began it.
    migration: Option<(Status, usize)>,
    events_on: bool,
    commands: [Command; 2],
    disturbances: u8,
    /// Whether the operator last asked for a running guest.
    wants_running: bool,
    /// The operator has done what no client of QMP can guard against or notice.
    excused: bool,
}

impl World {
    fn tell(&mut self, news: News) {
        let optional = matches!(news, News::MigrationBegan | News::MigrationEnded(_) | News::Pass);
        for command in &mut self.commands {
            let listens = !matches!(command.next, Next::SwitchEventsOff | Next::Nothing);
            if listens && (self.events_on || !optional) {
                command.evidence.hear(news);
            }
        }
    }

    fn under_way(&self) -> Option<usize> {
        self.migration.filter(|&(status, _)| status == Status::UnderWay).map(|(_, owner)| owner)
    }

    fn stop(&mut self) {
        if self.run == Run::Running {
            self.run = Run::Paused;
            self.tell(News::Stopped);
        }
    }

    fn cont(&mut self) {
        if matches!(self.run, Run::Paused | Run::Postmigrate) {
            self.run = Run::Running;
            self.tell(News::Resumed);
        }
    }

    fn end_migration(&mut self, status: Status) {
        let Some(owner) = self.under_way() else { return };
        if status == Status::Completed {
            self.tell(News::Pass);
            self.stop();
            self.tell(News::Pass);
            self.run = Run::Postmigrate;
        }
        let destination = &mut self.commands[owner].destination;
        if *destination == Destination::Receiving {
            let loaded = status == Status::Completed;
            *destination = if loaded { Destination::Loaded } else { Destination::Lost };
        }
        self.migration = Some((status, owner));
        self.tell(News::MigrationEnded(status));
    }

    /// The command's next step. `slow` means that its clock proves nothing, and that its patience has run out.
    /// At a step that is no look at the source, it chooses the other of two things that may happen.
    fn advance(mut self, me: usize, slow: bool) -> Self {
        let Command { next, facts, destination, .. } = self.commands[me];
        let mut then = Next::LookAtDestination;
        match next {
            Next::SwitchEventsOn if self.under_way().is_some() => then = Next::Nothing,
            Next::SwitchEventsOn => (self.events_on, then) = (true, Next::Migrate),
            Next::Migrate
                if self.under_way().is_none() && matches!(self.run, Run::Running | Run::Paused) =>
            {
                self.migration = Some((Status::UnderWay, me));
                self.tell(News::MigrationBegan);
                self.commands[me].evidence.claim();
            }
            Next::Migrate => then = Next::SwitchEventsOff,
            Next::LookAtDestination if slow => then = Next::LookAtSourceAlone,
            Next::LookAtDestination => {
                let facts = &mut self.commands[me].facts;
                (facts.destination, facts.connected, then) =
                    (destination, true, Next::LookAtSource);
            }
            Next::LookAtSource | Next::LookAtSourceAlone => {
                then = self.look_at_source(me, slow).map_or(then, Next::Take);
            }
            Next::Take(Step::OfferResume) => {
                let command = &mut self.commands[me];
                command.facts.may_offer = false;
                command.facts.destination_resumed = match destination {
                    _ if slow => None,
                    Destination::Loaded => {
                        command.destination = Destination::Ran;
                        Some(Answer::Resumed)
                    }
                    Destination::Lost => Some(Answer::Nothing),
                    Destination::Receiving | Destination::Ran => None,
                };
            }
            Next::Take(Step::Wait) => {}
            Next::Take(Step::Cancel) => {
                self.end_migration(Status::Failed);
                self.commands[me].facts.cancel_sent = true;
            }
            Next::Take(Step::ResumeDestination) => {
                let (command, lost) = (&mut self.commands[me], destination == Destination::Lost);
                command.destination = if lost { destination } else { Destination::Ran };
                command.facts.destination_resumed =
                    Some(if lost { Answer::Nothing } else { Answer::Resumed });
            }
            Next::Take(Step::ResumeSource) => {
                self.cont();
                if facts.guest == Guest::Paused {
                    self.stop();
                }
                let answer = if self.run == Run::Dead { Answer::Nothing } else { Answer::Resumed };
                self.commands[me].facts.source_resumed = Some(answer);
            }
            Next::Take(Step::StopSource) => {
                self.stop();
                (self.excused, then) = (true, Next::SwitchEventsOff);
            }
            Next::Take(Step::End(_)) => then = Next::SwitchEventsOff,
            Next::SwitchEventsOff | Next::Nothing => {
                self.events_on &= next == Next::Nothing || self.under_way().is_some();
                then = Next::Nothing;
            }
        }
        self.commands[me].next = then;
        if then == Next::SwitchEventsOff {
            // What it knew no longer matters, and would only multiply the states.
            (self.commands[me].facts, self.commands[me].evidence) =
                (Facts::AT_START, Evidence::default());
        }
        self
    }

    /// `None` if the command has to look at both sides before it decides.
    fn look_at_source(&mut self, me: usize, slow: bool) -> Option<Step> {
        let (status, owner) = self.migration.expect("this command has begun one");
        let Command { facts, evidence, next, .. } = &mut self.commands[me];
        let is_alone = *next == Next::LookAtSourceAlone;
        match self.run {
            Run::Running => evidence.see(Guest::Live),
            Run::Paused => evidence.see(Guest::Paused),
            Run::Postmigrate | Run::Dead => {}
        }
        // Patience runs out only once an earlier look has shown that the copy is over.
        facts.overdue = slow && (facts.source != Source::Sending || facts.cancel_sent);
        let trusts_events = me == 0 && facts.is_on_course() && evidence.has_sent();
        facts.source = match self.run {
            _ if trusts_events => Source::Sent,
            Run::Dead => Source::Dead,
            _ if status == Status::UnderWay => Source::Sending,
            Run::Postmigrate => Source::Sent,
            _ => Source::Holds,
        };
        facts.both_run = self.run == Run::Running && facts.destination == Destination::Ran;
        let (status, is_old) = match self.run {
            Run::Dead => (Status::Completed, false),
            _ => (status, owner == me && status != Status::Failed && !slow),
        };
        facts.owner = evidence.owner(status, is_old, facts.destination == Destination::Loaded);
        if trusts_events {
            facts.owner = Owner::Us;
        }
        facts.guest = evidence.guest();
        let step = (!is_alone || facts.spares_the_destination()).then(|| decide(facts));
        if let Some(step) = step {
            self.check(me, step);
        }
        // The next look replaces these, and they would only multiply the states.
        let facts = &mut self.commands[me].facts;
        (facts.overdue, facts.both_run) = (false, false);
        (facts.owner, facts.destination) = (Owner::Us, Destination::Receiving);
        step
    }

    /// What must hold at the moment at which a command decides.
    fn check(&self, me: usize, step: Step) {
        let Command { facts, destination, .. } = self.commands[me];
        let is_ours = self.migration.is_some_and(|(_, owner)| owner == me);
        let on_source = matches!(self.run, Run::Running | Run::Paused);
        let resumed = facts.source_resumed.or(facts.destination_resumed).is_some();
        let holds = match step {
            Step::Wait => !facts.overdue,
            Step::Cancel => is_ours || facts.destination != destination,
            Step::ResumeDestination | Step::OfferResume | Step::ResumeSource => {
                let keeps_state =
                    self.excused || (facts.guest == Guest::Live) == self.wants_running;
                is_ours && !on_source && keeps_state
            }
            Step::End(Ending::Stayed) => on_source || resumed && self.run == Run::Dead,
            Step::End(Ending::Moved) => {
                let runs = facts.destination == Destination::Ran || resumed;
                !on_source && (self.excused || runs || !self.wants_running)
            }
            Step::StopSource => self.excused || facts.destination != destination,
            // Undisturbed by the operator, a command that began a migration finds out what came of it.
            Step::End(Ending::InDoubt(_)) => self.disturbances > 0 || facts.cancel_sent,
        };
        assert!(holds, "command {me} chose {step:?} in {self:#?}");
    }

    fn disturbed(self) -> Vec<Self> {
        let acts = |act: &dyn Fn(&mut Self)| {
            let mut world = Self { disturbances: self.disturbances + 1, ..self };
            act(&mut world);
            world
        };
        let about_to_resume = self.commands.iter().any(|command| {
            matches!(
                command.next,
                Next::Take(Step::ResumeDestination | Step::OfferResume | Step::ResumeSource)
            )
        });
        let has_run = self.commands.iter().any(|command| command.destination == Destination::Ran);
        let mut worlds = vec![
            acts(&|world| {
                // Without events, a stop that no look follows cannot be told from that of the switchover.
                world.excused |= !world.events_on;
                world.wants_running &= world.run != Run::Running;
                world.stop();
            }),
            acts(&|world| {
                world.excused |= about_to_resume || has_run;
                world.wants_running |= world.run != Run::Dead;
                world.cont();
            }),
            acts(&|world| world.end_migration(Status::Failed)),
            acts(&|world| world.events_on &= world.under_way().is_some()),
            acts(&|world| {
                world.end_migration(Status::Failed);
                world.run = Run::Dead;
            }),
        ];
        for index in 0..2 {
            worlds.push(acts(&|world| world.commands[index].destination = Destination::Lost));
            worlds.push(acts(&|world| world.commands[index].facts.give_up = true));
            if self.commands[index].destination == Destination::Loaded {
                worlds.push(acts(&|world| {
                    (world.commands[index].destination, world.excused) = (Destination::Ran, true);
                }));
            }
        }
        worlds
    }

    fn has_a_choice(&self, me: usize) -> bool {
        let Command { next, facts, .. } = self.commands[me];
        match next {
            Next::LookAtDestination => {
                me == 0 && facts.is_on_course() && facts.source == Source::Sending
            }
            _ => matches!(
                next,
                Next::LookAtSource | Next::LookAtSourceAlone | Next::Take(Step::OfferResume)
            ),
        }
    }

    fn successors(self) -> Vec<Self> {
        let mut completed = self;
        // A stop whose passes go unreported is as unnoticeable as one made while events are off.
        completed.excused |= !self.events_on && self.run == Run::Paused;
        completed.end_migration(Status::Completed);
        let steps = [(0, false), (0, true), (1, false), (1, true)].into_iter();
        let mut worlds: Vec<_> = steps
            .filter(|&(me, slow)| !slow || self.has_a_choice(me))
            .map(|(me, slow)| self.advance(me, slow))
            .collect();
        worlds.push(completed);
        if self.disturbances < DISTURBANCES {
            worlds.extend(self.disturbed());
        }
        worlds
    }
}

#[test]
fn two_commands_and_an_operator_never_make_a_command_harm_the_guest_or_lie() {
    let command = Command {
        next: Next::SwitchEventsOn,
        facts: Facts::AT_START,
        evidence: Evidence::default(),
        destination: Destination::Receiving,
    };
    let start = World {
        run: Run::Running,
        migration: None,
        events_on: false,
        commands: [
            Command { facts: Facts { may_offer: true, ..Facts::AT_START }, ..command },
            command,
        ],
        disturbances: 0,
        wants_running: true,
        excused: false,
    };
    let (mut seen, mut queue, mut steps) = (HashSet::from([start]), vec![start], HashSet::new());
    while let Some(world) = queue.pop() {
        let copies = world.commands.iter().filter(|it| it.destination == Destination::Ran).count();
        let running = copies + usize::from(world.run == Run::Running);
        assert!(running <= 1 || world.excused, "the guest runs twice in {world:#?}");
        steps.insert(world.commands[0].next);
        let successors = world.successors().into_iter();
        queue.extend(successors.filter(|&next| next != world && seen.insert(next)));
    }
    let endings = [Ending::Moved, Ending::Stayed, Ending::InDoubt(Doubt::OtherMigration)];
    let actions = [
        Step::Cancel,
        Step::ResumeDestination,
        Step::OfferResume,
        Step::ResumeSource,
        Step::StopSource,
    ];
    for step in endings.map(Step::End).into_iter().chain(actions) {
        assert!(steps.contains(&Next::Take(step)), "{step:?} is never chosen");
    }
}
