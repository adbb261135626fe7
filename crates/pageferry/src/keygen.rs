//! `pageferry keygen`: writes a new key file.

use std::path::PathBuf;

use pageferry_verbs::KeyFile;

use crate::exit::Exit;
use crate::output::note;

/// Arguments of `pageferry keygen`.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file to create, readable by you alone. An existing one is never overwritten
    file: PathBuf,
}

/// Creates the file.
pub(crate) fn run(args: &Args) -> anyhow::Result<Exit> {
    KeyFile::generate(&args.file)?;
    let file = args.file.display();
    note(format_args!("Wrote {file}. Copy it to the other hosts (scp -p), and pass it as --key."));
    Ok(Exit::Done)
}
