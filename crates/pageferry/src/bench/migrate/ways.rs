//! The contenders. Each moves the same memory once and says what that cost.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use crate::interrupt::Interrupt;
use crate::lab::{Machine, Mix, Qemu, Timing, Transfer, free_port};

/// The same in every round, so that all ways move the same bytes.
pub(super) const SEED: u64 = 1;
/// The quickest cipher that GnuTLS has.
const TLS_PRIORITY: &str = "NORMAL:-CIPHER-ALL:+AES-128-GCM";

/// A way to move a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// QEMU's own migration over one TCP connection
    Tcp,
    /// QEMU's own migration over several
    Multifd,
    /// The same, compressed
    MultifdZstd,
    /// The same, encrypted
    MultifdTls,
    /// pageferry's soft device, with QEMU registering chunk by chunk
    Rdma,
    /// pageferry's soft device, with all memory registered at once, as by `pageferry migrate`
    RdmaPinAll,
    /// pageferry's engine for Rust VMMs, with a thread that writes as the guest does
    Engine,
    /// No migration: only the non-zero bytes, over plain sockets
    BareTcp,
}

/// What every way is given.
#[derive(Debug)]
pub(super) struct Course {
    pub machine: Machine,
    pub mix: Mix,
    pub max_downtime: Duration,
    pub timeout: Duration,
    pub channels: u8,
    pub key: Option<PathBuf>,
    pub interrupt: Interrupt,
}

/// What one migration cost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lap {
    pub timing: Timing,
    /// Of both sides, the guest's own work included.
    pub processor_time: Duration,
    pub differing_pages: usize,
}

impl Way {
    pub(super) fn is_ours(self) -> bool {
        matches!(self, Self::Rdma | Self::RdmaPinAll | Self::Engine)
    }

    pub(super) fn run(self, course: &Course) -> anyhow::Result<Lap> {
        match self {
            Self::Tcp | Self::Rdma => self.run_qemu(course, &[]),
            Self::Multifd | Self::MultifdZstd | Self::MultifdTls => {
                self.run_qemu(course, &["multifd"])
            }
            Self::RdmaPinAll => self.run_qemu(course, &["rdma-pin-all"]),
            Self::Engine => super::engine::run(course),
            Self::BareTcp => super::bare_tcp::run(course),
        }
    }

    fn run_qemu(self, course: &Course, capabilities: &[&'static str]) -> anyhow::Result<Lap> {
        let (scheme, wrapper) =
            if self.is_ours() { ("rdma", course.wrapper()?) } else { ("tcp", Vec::new()) };
        let mut source = Qemu::source(&course.machine, &wrapper)?;
        let mut destination = Qemu::destination(&course.machine, &wrapper)?;
        source.ram.fill(course.mix, SEED)?;

        let mut transfer = Transfer::new(
            format!("{scheme}:{}", free_port(Ipv4Addr::LOCALHOST.into())?),
            capabilities,
        );
        transfer.parameters["downtime-limit"] = json!(course.max_downtime.as_millis());
        transfer.parameters["multifd-channels"] = json!(course.channels);
        if self == Self::MultifdZstd {
            transfer.parameters["multifd-compression"] = json!("zstd");
        }
        if self == Self::MultifdTls {
            transfer.parameters["tls-creds"] = json!("tls");
            share_a_tls_key(&mut source, &mut destination)?;
        }

        let before = source.processor_time()? + destination.processor_time()?;
        let timing =
            transfer.run(&mut source, &mut destination, course.timeout, &course.interrupt)?;
        let processor_time = source.processor_time()? + destination.processor_time()? - before;
        let differing_pages = source.ram.pages_unlike(&destination.ram)?.len();
        destination.monitor.run("cont")?;
        destination.wait_for_a_tick()?;
        Ok(Lap { timing, processor_time, differing_pages })
    }
}

impl Course {
    fn wrapper(&self) -> std::io::Result<Vec<OsString>> {
        let mut words = vec![std::env::current_exe()?.into(), "run".into(), "--device=soft".into()];
        if let Some(key) = &self.key {
            words.extend(["--key".into(), std::path::absolute(key)?.into()]);
        }
        words.push("--".into());
        Ok(words)
    }
}

fn share_a_tls_key(source: &mut Qemu, destination: &mut Qemu) -> anyhow::Result<()> {
    // It protects a throwaway guest on loopback, so it need not be unguessable.
    let key = format!("qemu:{:032x}\n", fastrand::u128(..));
    for (qemu, endpoint) in [(source, "client"), (destination, "server")] {
        std::fs::write(qemu.folder().join("keys.psk"), &key)?;
        let object = json!({"qom-type": "tls-creds-psk", "id": "tls", "dir": ".", "endpoint": endpoint, "priority": TLS_PRIORITY});
        qemu.monitor.call("object-add", object)?;
    }
    Ok(())
}
