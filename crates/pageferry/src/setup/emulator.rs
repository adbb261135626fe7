//! `pageferry emulator`, which the wrappers call: `pageferry run`, with options from a file.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use pageferry_host::config;

use super::saved;
use crate::exit::Exit;

/// The arguments of `pageferry emulator`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// QEMU and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// Becomes QEMU, and so returns only an error.
pub(crate) fn run(args: Args) -> anyhow::Result<Exit> {
    let mut settings = fs::read_to_string(&args.config)
        .map_err(anyhow::Error::from)
        .and_then(|text| settings(&text, args.command))
        .with_context(|| format!("cannot use {}", args.config.display()))?;
    // A guest that cannot migrate is better than one that cannot boot.
    settings.key_may_be_missing = true;
    crate::run::run(settings)
}

/// The arguments with which a configuration runs `command`.
pub(super) fn settings(text: &str, command: Vec<OsString>) -> anyhow::Result<crate::run::Args> {
    let options = config::parse(text)?.into_iter().map(OsString::from);
    saved::parse("run", options.chain(["--".into()]).chain(command))
}
