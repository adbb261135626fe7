//! `pageferry completions` and `pageferry man-pages`: help that is made from the arguments.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use clap::Command;
use clap_complete::Shell;

use crate::exit::Exit;

/// Prints the completion script for `shell`.
pub(crate) fn completions(mut command: Command, shell: Shell) -> anyhow::Result<Exit> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "pageferry", &mut script);
    io::stdout().write_all(&script).context("cannot write to standard output")?;
    Ok(Exit::Done)
}

/// Writes a page for the command and for each subcommand into `folder`.
pub(crate) fn man_pages(command: Command, folder: &Path) -> anyhow::Result<Exit> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(Exit::Done)
}
