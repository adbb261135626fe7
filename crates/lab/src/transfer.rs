//! A migration by plain QMP commands, timed in the same way whatever carries it.

use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::qmp::{self, Monitor};
use pageferry_units::human;
use serde::Serialize;
use serde_json::{Value, json};

use super::qemu::Qemu;

/// An address on which nobody listens. For a minute the kernel picks its port for no other socket,
/// as a closed connection lingers there, but a listener may ask for it.
pub fn free_port(host: IpAddr) -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind((host, 0))?;
    let address = listener.local_addr()?;
    let _caller = TcpStream::connect(address)?;
    // The end that closes first lingers. Unlike closing, this works while a fork holds a copy.
    listener.accept()?.0.shutdown(Shutdown::Both)?;
    socket2::SockRef::from(&listener).shutdown(Shutdown::Both)?;
    Ok(address)
}

/// How to migrate.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// Where the destination listens.
    pub uri: String,
    /// Where the source connects, if not there.
    pub via: Option<String>,
    /// The capabilities to switch on, on both sides.
    pub capabilities: Vec<&'static str>,
    /// The argument of `migrate-set-parameters`, for both sides.
    pub parameters: Value,
    /// Whether the guest changes sides after the first pass, and runs there at once. It needs `postcopy-ram`.
    pub postcopy: bool,
}

/// A migration was given up after this long.
#[derive(Debug, thiserror::Error)]
#[error("not finished after {}", human::duration(*.0))]
pub struct Unfinished(pub Duration);

/// How long a migration took.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Timing {
    /// From the `migrate` command until both sides have answered that it has completed.
    #[serde(rename = "total_ms", serialize_with = "human::as_milliseconds")]
    pub total: Duration,
    /// From the guest's stop until that same moment, which is when a manager could resume it.
    /// With postcopy, until the destination runs it.
    #[serde(rename = "blackout_ms", serialize_with = "human::as_milliseconds")]
    pub blackout: Duration,
}

impl Transfer {
    /// A transfer with QEMU's bandwidth cap lifted, and its other defaults.
    pub fn new(uri: String, capabilities: &[&'static str]) -> Self {
        Self {
            uri,
            via: None,
            capabilities: capabilities.to_vec(),
            parameters: json!({"max-bandwidth": 1_u64 << 40}),
            postcopy: false,
        }
    }

    /// Makes `destination` listen. Without postcopy it will keep the guest paused, so that the two RAMs can be compared.
    pub fn listen(&self, destination: &mut Qemu) -> anyhow::Result<()> {
        self.configure(destination)?;
        if !self.postcopy {
            destination.monitor.run("stop")?;
        }
        let result = destination.monitor.call("migrate-incoming", json!({"uri": self.uri}));
        result
            .map(drop)
            .with_context(|| format!("the destination cannot listen: {}", destination.log()))
    }

    /// Starts sending, and returns when that was.
    pub fn start(&self, source: &mut Qemu) -> anyhow::Result<Instant> {
        self.configure(source)?;
        let began = Instant::now();
        let result =
            source.monitor.call("migrate", json!({"uri": self.via.as_ref().unwrap_or(&self.uri)}));
        result.with_context(|| format!("the source cannot connect: {}", source.log()))?;
        Ok(began)
    }

    /// Migrates the guest, giving up after `limit`.
    pub fn run(
        &self,
        source: &mut Qemu,
        destination: &mut Qemu,
        limit: Duration,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Timing> {
        self.listen(destination)?;
        let began = self.start(source)?;
        let (mut stopped, mut resumed, mut completed) = (None, None, 0);
        while completed < 2 {
            ensure!(began.elapsed() < limit, Unfinished(limit));
            ensure!(!interrupt.happened(), "interrupted");
            Monitor::wait_for_any(
                [&source.monitor, &destination.monitor],
                Duration::from_millis(200),
            );
            let (mut failed, mut first_pass_ended) = (false, false);
            for monitor in [&mut source.monitor, &mut destination.monitor] {
                failed |= monitor.collect_events().is_err();
                for (event, _) in monitor.take_events() {
                    stopped = stopped.or((event.name == "STOP").then_some(event.timestamp));
                    resumed = resumed.or((event.name == "RESUME").then_some(event.timestamp));
                    first_pass_ended |= event.name == "MIGRATION_PASS" && event.data["pass"] == 2;
                    completed += usize::from(event.data["status"] == "completed");
                    failed |= event.data["status"] == "failed";
                }
            }
            if failed {
                bail!(
                    "the migration failed\nsource: {}\ndestination: {}",
                    source.log(),
                    destination.log()
                );
            }
            if self.postcopy && first_pass_ended {
                source.monitor.run("migrate-start-postcopy")?;
            }
        }
        // An event can leave QEMU while its monitor is still blocked, for instance by a slow deregistration.
        source.run_state()?;
        destination.run_state()?;
        let (total, now) = (began.elapsed(), SystemTime::UNIX_EPOCH.elapsed()?);
        let end = resumed.unwrap_or(now);
        Ok(Timing { total, blackout: stopped.map_or(total, |stopped| end.saturating_sub(stopped)) })
    }

    fn configure(&self, qemu: &mut Qemu) -> Result<(), qmp::Error> {
        let states = self.capabilities.iter().chain(&["events"]).map(|&name| (name, true));
        qemu.monitor.call("migrate-set-capabilities", qmp::capabilities(states))?;
        qemu.monitor.call("migrate-set-parameters", self.parameters.clone())?;
        qemu.monitor.take_events();
        Ok(())
    }
}
