//! What `send` and `receive` share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;
use pageferry_migrate::{Error, Migration};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_units::input::{self, Address, UsageError};
use pageferry_verbs::{Device, SoftConfig};

use crate::exit::Exit;
use crate::output::{self, Format};
use crate::security::SecurityArgs;

/// For the other end's work, such as flushing a disk. The device notices a lost peer far sooner.
const WORK_TIMEOUT: Duration = Duration::from_secs(3600);

/// What both ends take.
#[derive(Debug, clap::Args)]
pub(super) struct Common {
    #[command(flatten)]
    pub(super) security: SecurityArgs,
    /// Fail when the other end is silent for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = input::duration)]
    pub(super) stall_timeout: Duration,
    #[command(flatten)]
    pub(super) format: Format,
}

impl Common {
    /// The device, and settings that Ctrl-C cancels.
    pub(super) fn open(&self) -> anyhow::Result<(Device, Migration)> {
        let (security, stall_timeout) = (self.security.load()?, self.stall_timeout);
        let device = Device::soft(SoftConfig { security, stall_timeout, ..SoftConfig::default() });
        let mut migration = Migration::new(&device);
        migration.stall_timeout = WORK_TIMEOUT.max(stall_timeout);
        migration.cancel = Arc::<AtomicBool>::from(Interrupt::catch()?).into();
        Ok((device, migration))
    }
}

pub(super) fn with_port(text: &str) -> Result<Address, UsageError> {
    let address: Address = text.parse()?;
    match address.port {
        Some(_) => Ok(address),
        None => Err(UsageError(format!("it has no port; write it like {}", address.or_port(4444)))),
    }
}

/// The first of the host's addresses, and the others.
pub(super) fn resolve(address: &Address) -> anyhow::Result<(SocketAddr, Vec<SocketAddr>)> {
    let found = address.resolve().with_context(|| format!("cannot look up {}", address.host))?;
    let (first, others) = found.split_first().context("the host has no address")?;
    Ok((*first, others.to_vec()))
}

/// Ends a transfer after which the file is certainly not at the receiver.
pub(super) fn fail(error: Error, action: String) -> anyhow::Result<Exit> {
    if matches!(error, Error::Cancelled) {
        output::note("pageferry: interrupted; no file was created");
        return Ok(Exit::Interrupted);
    }
    // The message has its causes in it already.
    Err(anyhow::anyhow!("{action}: {error}"))
}
