//! The rounds on a device. The client ends each with an empty Send, which arrives behind all else.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use pageferry_verbs::{
    Abilities, Access, Completed, Completion, CompletionQueue, Connection, Data, Device, Domain,
    LocalSlice, Operation, QueuePair, QueuePairConfig, Region, Request, RequestFlags,
};

use super::report::Figures;
use super::round::{PATIENCE, Round};
use super::ways::{Verb, Wait};

/// Requests in a send queue, and receives that a stream keeps posted.
const DEPTH: u32 = 256;
/// A stream has this many groups of requests in flight, each with one completion.
const GROUPS: usize = 4;
const LONGEST_GROUP: usize = 32;
/// Large messages come in shorter groups, so that a round ends on time.
const GROUP_BYTES: usize = 4 << 20;
const SEND: Operation = Operation::Send { immediate: None };

struct End {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    /// Where bytes arrive.
    inbox: Region,
    domain: Domain,
    wait: Wait,
    /// A server may hear nothing for a whole round.
    patience: Duration,
}

impl End {
    fn new(device: &Device, wait: Wait, round: &Round) -> anyhow::Result<Self> {
        let (len, patience) = (round.content.len(), round.time + PATIENCE);
        let (domain, completions) = (device.domain()?, device.completion_queue(2 * DEPTH)?);
        let config = QueuePairConfig::new(&completions);
        let config = QueuePairConfig { send_depth: DEPTH, receive_depth: DEPTH, ..config };
        let inbox = domain.allocate(len, Access::all_remote())?;
        inbox.memory().prefault()?;
        Ok(Self {
            queue_pair: domain.queue_pair(config)?,
            completions,
            inbox,
            domain,
            wait,
            patience,
        })
    }

    fn post(&self, operation: Operation, slice: LocalSlice, signal: bool) -> anyhow::Result<()> {
        let flags = if signal { RequestFlags::SIGNALLED } else { RequestFlags::empty() };
        let data = Data::Registered(&[slice]);
        Ok(self.queue_pair.post(&Request { id: 0, operation, data, flags })?)
    }

    fn poll(&self) -> anyhow::Result<Option<Completion>> {
        Ok(self.completions.poll()?.map(Completion::check).transpose()?)
    }

    fn next(&self) -> anyhow::Result<Completion> {
        match self.wait {
            Wait::Poll => self.spin(|| self.poll()),
            Wait::Sleep => Ok(self.completions.wait(self.patience)?.check()?),
        }
    }

    /// Waits for a Send; false for the one that ends the round.
    fn next_message(&self) -> anyhow::Result<bool> {
        loop {
            if let Completion { kind: Completed::Receive, len, .. } = self.next()? {
                return Ok(len > 0);
            }
        }
    }

    /// Waits until a Write has left `mark` in the inbox's last byte; false at the round's end.
    fn next_write(&self, mark: u8) -> anyhow::Result<bool> {
        let (memory, mut last) = (self.inbox.memory(), [0]);
        self.spin(|| {
            let ended = self.poll()?.is_some_and(|done| done.kind == Completed::Receive);
            memory.read_at(memory.len() - 1, &mut last)?;
            Ok((ended || last == [mark]).then_some(!ended))
        })
    }

    fn check_inbox(&self, expected: &[u8]) -> anyhow::Result<()> {
        let mut found = Vec::new();
        self.inbox.memory().append_to(0, expected.len(), &mut found)?;
        ensure!(found == expected, "wrong bytes arrived");
        Ok(())
    }

    fn spin<T>(&self, mut attempt: impl FnMut() -> anyhow::Result<Option<T>>) -> anyhow::Result<T> {
        let began = Instant::now();
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            ensure!(began.elapsed() < self.patience, "nothing came for {:?}", self.patience);
        }
    }
}

struct Link {
    connections: [Connection; 2],
    client: End,
    server: End,
    /// The content, at the client. For Reads it is in the server's inbox too.
    outbox: Region,
}

impl Link {
    fn new(verb: Verb, wait: Wait, round: &Round) -> anyhow::Result<Self> {
        let (len, devices) = (round.content.len(), round.devices);
        let (client, server) =
            (End::new(&devices[0], wait, round)?, End::new(&devices[1], wait, round)?);
        let outbox = client.domain.allocate(len, Access::LOCAL_WRITE)?;
        outbox.memory().write_at(0, round.content)?;
        if verb == Verb::Read {
            server.inbox.memory().write_at(0, round.content)?;
        }
        let listener = devices[1].listen((round.ip, 0).into())?;
        let dialled = devices[0].connect(&client.queue_pair, listener.local_addr(), b"")?;
        let accepted = listener.next(PATIENCE)?.accept(&server.queue_pair, b"")?;
        dialled.wait_established()?;
        Ok(Self { connections: [dialled, accepted], client, server, outbox })
    }

    /// Posts the client's request for `len` bytes at `offset`.
    fn post(&self, verb: Verb, offset: usize, len: usize, signal: bool) -> anyhow::Result<()> {
        let far = self.server.inbox.remote(offset);
        let (operation, near) = match verb {
            Verb::Write => (Operation::Write { to: far, immediate: None }, &self.outbox),
            Verb::Read => (Operation::Read { from: far }, &self.client.inbox),
            Verb::Send => (SEND, &self.outbox),
        };
        self.client.post(operation, near.slice(offset..offset + len), signal)
    }

    /// Runs both ends, until the server has seen the end of the round.
    fn run<T>(
        &self,
        client: impl FnOnce() -> anyhow::Result<T>,
        server: impl FnOnce() -> anyhow::Result<()> + Send,
    ) -> anyhow::Result<T> {
        let hang_up = |_: &anyhow::Error| self.connections[0].disconnect();
        thread::scope(|scope| {
            let served = scope.spawn(|| server().inspect_err(hang_up));
            let end = |value| self.post(Verb::Send, 0, 0, true).map(|()| value);
            let value = client().and_then(end).inspect_err(hang_up)?;
            served.join().expect("the server does not panic").map(|()| value)
        })
    }
}

pub(super) fn stream(verb: Verb, wait: Wait, round: &Round) -> anyhow::Result<Figures> {
    let link = Link::new(verb, wait, round)?;
    let (Link { client, server, .. }, size) = (&link, round.size);
    let receives = AtomicUsize::new(0);
    let post_receive = || {
        let offset = round.offset(receives.load(Ordering::Relaxed));
        server.queue_pair.receive(0, server.inbox.slice(offset..offset + size))?;
        receives.fetch_add(1, Ordering::Release);
        anyhow::Ok(())
    };
    (0..DEPTH).try_for_each(|_| post_receive())?;
    // There a Send that finds no receive would end the connection.
    let must_hold_back = verb == Verb::Send
        && !round.devices[0].attributes().abilities.contains(Abilities::EARLY_SENDS);
    let group = (GROUP_BYTES / size).clamp(1, LONGEST_GROUP);

    let began = Instant::now();
    let post_all = || {
        let (mut posted, mut groups) = (0, 0);
        while posted == 0 || began.elapsed() < round.time {
            if must_hold_back {
                client.spin(|| {
                    Ok((receives.load(Ordering::Acquire) > posted + group).then_some(()))
                })?;
            }
            for index in 1..=group {
                link.post(verb, round.offset(posted), size, index == group)?;
                posted += 1;
            }
            groups += 1;
            if groups == GROUPS {
                client.next()?;
                groups -= 1;
            }
        }
        (0..groups).try_for_each(|_| client.next().map(drop)).map(|()| posted)
    };
    let messages = link.run(post_all, || {
        // A stream of Writes or Reads shows the server nothing until its end.
        if verb != Verb::Send {
            return Ok(server.completions.wait(server.patience)?.check().map(drop)?);
        }
        while server.next_message()? {
            post_receive()?;
        }
        Ok(())
    })?;
    let figures = Figures::of_stream(messages, size, began.elapsed());
    let target = if verb == Verb::Read { client } else { server };
    target.check_inbox(&round.content[..round.content.len().min(messages * size)])?;
    Ok(figures)
}

/// The server answers a Write or a Send with one of the same bytes. A Read is a round trip itself.
pub(super) fn ping_pong(verb: Verb, wait: Wait, round: &Round) -> anyhow::Result<Figures> {
    let link = Link::new(verb, wait, round)?;
    let (Link { client, server, outbox, .. }, size) = (&link, round.size);
    // Now and then a completion has to free the send queue.
    let signal = |mark: u8| usize::from(mark) % LONGEST_GROUP == 0;
    server.queue_pair.receive(0, server.inbox.whole())?;

    let mut mark = 0_u8;
    let trip = || {
        mark = mark.wrapping_add(1);
        match verb {
            Verb::Write => outbox.memory().write_at(size - 1, &[mark])?,
            Verb::Send => client.queue_pair.receive(0, client.inbox.whole())?,
            Verb::Read => {}
        }
        link.post(verb, 0, size, verb == Verb::Read || signal(mark))?;
        match verb {
            Verb::Write => client.next_write(mark).map(drop),
            Verb::Send => client.next_message().map(drop),
            Verb::Read => client.next().map(drop),
        }
    };
    let answer_all = || {
        let back = Operation::Write { to: client.inbox.remote(0), immediate: None };
        for mark in (0..=u8::MAX).cycle().skip(1) {
            match verb {
                Verb::Write if server.next_write(mark)? => {
                    server.post(back, server.inbox.whole(), signal(mark))?;
                }
                Verb::Send if server.next_message()? => {
                    server.queue_pair.receive(0, server.inbox.whole())?;
                    server.post(SEND, server.inbox.whole(), signal(mark))?;
                }
                Verb::Read => return server.next_message().map(drop),
                _ => break,
            }
        }
        Ok(())
    };
    let figures = link.run(|| round.time_trips(trip), answer_all)?;
    client.check_inbox(&round.content[..size - usize::from(verb == Verb::Write)])?;
    Ok(figures)
}
