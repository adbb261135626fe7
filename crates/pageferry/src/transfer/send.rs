//! `pageferry send`.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use pageferry_migrate::file::Sender;
use pageferry_migrate::{Error, Failure};
use pageferry_units::human;
use pageferry_units::input::Address;
use pageferry_verbs::chunked::ChunkError;
use pageferry_verbs::{self as verbs, ConnectionError};
use serde::Serialize;

use super::common::{Common, fail, resolve, with_port};
use crate::exit::Exit;
use crate::output;

/// The arguments of `pageferry send`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file, which nothing may write to meanwhile
    file: PathBuf,
    /// Where `pageferry receive` listens
    #[arg(value_name = "HOST:PORT", value_parser = with_port)]
    address: Address,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Sent {
    file_bytes: u64,
    wire_bytes: u64,
    unchanged_bytes: u64,
    #[serde(rename = "total_ms", serialize_with = "human::as_milliseconds")]
    total: Duration,
}

impl Display for Sent {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, wire) = (human::size(self.file_bytes), human::size(self.wire_bytes));
        write!(out, "Sent {size} in {}, with {wire} on the wire.", human::duration(self.total))?;
        if self.unchanged_bytes > 0 {
            write!(out, " Unchanged blocks saved {}.", human::size(self.unchanged_bytes))?;
        }
        Ok(())
    }
}

/// Sends the file, and returns when it is whole and under its name at the receiver.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    let mut sender = Sender::open(&args.file)?;
    let (first, others) = resolve(&args.address)?;
    let (_, mut migration) = args.common.open()?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let shown = bar.clone();
    migration.on_progress = Some(Arc::new(move |progress| {
        shown.set_length(progress.round_bytes);
        shown.set_position(progress.sent_bytes);
    }));

    let mut outcome = sender.send(&migration, first);
    for address in others {
        if matches!(&outcome, Err(Failure::Stayed(cause)) if is_unreachable(cause)) {
            outcome = sender.send(&migration, address);
        }
    }
    bar.finish_and_clear();
    match outcome {
        Ok(report) => {
            args.common.format.print(&Sent {
                file_bytes: sender.total_bytes(),
                wire_bytes: report.traffic.wire_bytes,
                unchanged_bytes: report.traffic.unchanged_bytes,
                total: report.total,
            })?;
            Ok(Exit::Done)
        }
        Err(Failure::Stayed(cause)) => fail(cause, format!("cannot send to {}", args.address)),
        Err(Failure::InDoubt(cause)) => {
            output::note(format_args!(
                "pageferry: every byte arrived, but the receiver did not confirm the file: \
                 {cause}. If `pageferry receive` succeeded it is whole; otherwise send it again"
            ));
            Ok(Exit::InDoubt)
        }
    }
}

/// Whether another address of the same host is worth a try.
fn is_unreachable(error: &Error) -> bool {
    use verbs::Error::{Connection, Socket};
    let Error::Transfer(ChunkError::Device(error)) = error else { return false };
    matches!(error, Connection(ConnectionError::NobodyListens) | Socket { .. })
}
