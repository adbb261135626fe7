//! The far end of an `ssh://` monitor. It passes QMP through, and adds one command for what only its host can do.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::local::{DeviceStatus, LocalQemu, Question};
use super::watchdog::Watchdog;
use crate::qmp::{self, Message};

/// The command whose arguments are a [`Request`].
pub(super) const COMMAND: &str = "pageferry-agent";
/// The last event, once QEMU has closed its monitor. Its data are the [`LastWords`].
pub(super) const CLOSED: &str = "PAGEFERRY_CLOSED";
/// What the caller knows of the source grows stale, so it has to look again after this long.
const OFFER_LIFETIME: Duration = Duration::from_millis(100);
const LOAD_POLL: Duration = Duration::from_micros(500);
/// The id of our own commands. The caller counts up from 1.
const OWN_ID: u64 = u64::MAX;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case", tag = "request", content = "with")]
pub(super) enum Request {
    /// Finds the QEMU with this processor thread, for later questions.
    Find(u64),
    Ask(Question),
    /// The address at which ssh has reached this host.
    Address,
    /// Gives these lines to a [`Watchdog`], which the caller's end sets off. With none, dismisses it.
    Watch(Vec<String>),
    /// Sends `cont` as soon as the whole guest is here, and answers as QEMU does. Or answers `false` within
    /// [`OFFER_LIFETIME`], and never sends it.
    ResumeOnceLoaded,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct LastWords {
    pub has_exited: bool,
    /// A [`Request::ResumeOnceLoaded`] has led to a `cont`.
    pub sent_cont: bool,
    pub device: Option<DeviceStatus>,
    pub log: Vec<String>,
}

struct Agent {
    qemu: UnixStream,
    unread: Vec<u8>,
    output: File,
    local: Option<LocalQemu>,
    watchdog: Option<Watchdog>,
    has_run: bool,
    sent_cont: bool,
}

/// Serves the `pageferry migrate` at the other end of `input` and `output`, until it or QEMU has gone.
pub fn serve(input: impl AsFd, output: impl AsFd) -> anyhow::Result<()> {
    let mut input = BufReader::new(File::from(input.as_fd().try_clone_to_owned()?));
    let mut line = String::new();
    input.read_line(&mut line)?;
    let path: PathBuf =
        serde_json::from_str(&line).context("only `pageferry migrate` calls this")?;
    let mut agent = Agent {
        qemu: UnixStream::connect(path)?,
        unread: Vec::new(),
        output: output.as_fd().try_clone_to_owned()?.into(),
        local: None,
        watchdog: None,
        has_run: false,
        sent_cont: false,
    };
    agent.output.write_all(qmp::AGENT_READY.as_bytes())?;
    let served = agent.serve(&mut input);
    if let Some(watchdog) = agent.watchdog.take() {
        watchdog.set_off();
    }
    if served.is_err() {
        agent.say_last_words()?;
    }
    Ok(())
}

impl Agent {
    /// Succeeds when the caller has hung up.
    fn serve(&mut self, input: &mut BufReader<File>) -> io::Result<()> {
        let mut line = Vec::new();
        loop {
            if input.buffer().is_empty() {
                let [from_qemu, from_caller] = readable([&self.qemu, input.get_ref()], None);
                if from_qemu {
                    self.pass_on()?;
                }
                if !from_caller {
                    continue;
                }
            }
            // One read at most, as the caller also sends spaces that no line end follows.
            let mut available = input.fill_buf()?;
            match available.read_until(b'\n', &mut line)? {
                0 => return Ok(()),
                length => input.consume(length),
            }
            if line.ends_with(b"\n") {
                self.carry_out(&std::mem::take(&mut line))?;
            }
        }
    }

    fn carry_out(&mut self, line: &[u8]) -> io::Result<()> {
        let command: Value = serde_json::from_slice(line).unwrap_or_default();
        if command["execute"] != COMMAND {
            return self.qemu.write_all(line);
        }
        let answer = match Request::deserialize(&command["arguments"]) {
            Ok(Request::Find(thread)) => {
                self.local = qmp::peer_of(&self.qemu).and_then(|it| LocalQemu::find(it, thread));
                json!(self.local.is_some())
            }
            Ok(Request::Ask(question)) => json!(self.local.as_mut().map(|it| it.answer(question))),
            Ok(Request::Address) => {
                json!(std::env::var("SSH_CONNECTION").unwrap_or_default().split(' ').nth(2))
            }
            Ok(Request::Watch(lines)) => {
                self.watchdog = Watchdog::start(&self.qemu, &lines);
                Value::Null
            }
            Ok(Request::ResumeOnceLoaded) if self.await_guest()? => {
                self.sent_cont = true;
                return say(&self.qemu, &json!({"execute": "cont", "id": command["id"]}));
            }
            Ok(Request::ResumeOnceLoaded) => json!(false),
            // A later release asks for more.
            Err(_) => Value::Null,
        };
        say(&self.output, &json!({"return": answer, "id": command["id"]}))
    }

    /// Whether QEMU comes to hold a guest that ran on the source and has not run here, within [`OFFER_LIFETIME`].
    fn await_guest(&mut self) -> io::Result<bool> {
        let deadline = Instant::now() + OFFER_LIFETIME;
        let mut is_asked = false;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if !std::mem::replace(&mut is_asked, true) {
                say(&self.qemu, &json!({"execute": "query-status", "id": OWN_ID}))?;
            }
            if readable([&self.qemu], Some(left)) == [true]
                && let Some(answer) = self.pass_on()?
            {
                if answer["status"] != "inmigrate" {
                    return Ok(answer["status"] == "paused" && !self.has_run);
                }
                readable([&self.qemu], Some(LOAD_POLL));
                is_asked = false;
            }
        }
        Ok(false)
    }

    /// Reads from QEMU once, and passes on whole messages, so that ours can go between them. Returns the answer to
    /// our own command, if that was one of them.
    fn pass_on(&mut self) -> io::Result<Option<Value>> {
        let mut bytes = [0; 16 << 10];
        match self.qemu.read(&mut bytes)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            length => self.unread.extend(&bytes[..length]),
        }
        let (mut own, mut whole) = (None, 0);
        while let Some(parsed) = Message::parse(&self.unread[whole..]).transpose() {
            // If it is no QMP, the caller will say so.
            whole += parsed.as_ref().map_or(self.unread.len() - whole, |&(_, length)| length);
            match parsed {
                Ok((Message::Reply { id: Some(OWN_ID), result }, _)) => own = result.ok(),
                Ok((Message::Event(event), _)) => self.has_run |= event.name == "RESUME",
                _ => {}
            }
        }
        self.output.write_all(self.unread.drain(..whole).as_slice())?;
        Ok(own)
    }

    fn say_last_words(&mut self) -> io::Result<()> {
        // It may have been a write that failed, with QEMU's last events unread.
        while readable([&self.qemu], Some(Duration::ZERO)) == [true] && self.pass_on().is_ok() {}
        let mut words = LastWords { sent_cont: self.sent_cont, ..LastWords::default() };
        if let Some(local) = &mut self.local {
            words.has_exited = local.has_exited();
            (words.device, words.log) = (local.device_status(), local.new_log_lines());
        }
        say(&self.output, &json!({"event": CLOSED, "data": words}))
    }
}

/// In one write, and so in one packet.
fn say(mut to: impl Write, message: &Value) -> io::Result<()> {
    to.write_all(format!("{message}\n").as_bytes())
}

fn readable<const N: usize>(files: [&dyn AsFd; N], limit: Option<Duration>) -> [bool; N] {
    let mut watched = files.map(|file| PollFd::from_borrowed_fd(file.as_fd(), PollFlags::IN));
    let _ = poll(&mut watched, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
    watched.map(|file| !file.revents().is_empty())
}
