//! `pageferry completions` and `pageferry man-pages`: help that is made from the arguments.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;
use crate::exit::Exit;

/// Prints the completion script for `shell`.
pub(crate) fn completions(shell: Shell) -> anyhow::Result<Exit> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pageferry", &mut script);
    io::stdout().write_all(&script).context("cannot write to standard output")?;
    Ok(Exit::Done)
}

/// Writes a page for the command and for each subcommand into `folder`.
pub(crate) fn man_pages(folder: &Path) -> anyhow::Result<Exit> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(Exit::Done)
}
