//! `pageferry receive`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, bail};
use pageferry_migrate::Error;
use pageferry_migrate::file::Receiver;
use pageferry_units::human;
use pageferry_units::input::Address;
use serde::Serialize;

use super::common::{Common, fail, resolve, with_port};
use crate::exit::Exit;
use crate::output;

/// The arguments of `pageferry receive`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file to create; it appears only when it is whole
    file: PathBuf,
    /// Where to wait for `pageferry send`; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = with_port)]
    listen: Address,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize, derive_more::Display)]
#[display("Received {} in {}.", human::size(*file_bytes), human::duration(*total))]
struct Received {
    file_bytes: u64,
    #[serde(rename = "total_ms", serialize_with = "human::as_milliseconds")]
    total: Duration,
}

/// Takes one file from the first sender that calls.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    let receiver = match Receiver::create(&args.file, args.overwrite) {
        Err(Error::File { cause, .. }) if cause.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists; choose another name, or add --overwrite", args.file.display())
        }
        other => other?,
    };
    let (device, migration) = args.common.open()?;
    let listener = device.listen(resolve(&args.listen)?.0).map_err(|error| anyhow!("{error}"))?;
    output::note(format_args!("Listening on {}", listener.local_addr()));
    match receiver.receive(&migration, &listener) {
        Ok(file) => {
            args.common
                .format
                .print(&Received { file_bytes: file.total_bytes, total: file.total })?;
            Ok(Exit::Done)
        }
        Err(cause) => fail(cause, format!("{} was not received", args.file.display())),
    }
}
