//! `--key` and `--insecure`, for every command that takes them.

use std::path::PathBuf;

use pageferry_verbs::{KeyError, KeyFile, Security};

/// Whom the soft device may talk to. With neither flag, that is loopback alone.
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct SecurityArgs {
    /// Encrypt, and talk only to peers with this key file (see `pageferry keygen`)
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    pub key: Option<PathBuf>,

    /// Allow clear text beyond loopback: anyone on the network can read and write what is shared
    #[arg(long)]
    pub insecure: bool,
}

impl SecurityArgs {
    /// Whether either flag was given.
    pub(crate) fn is_given(&self) -> bool {
        self.key.is_some() || self.insecure
    }

    /// Checks the key file, if there is one.
    pub(crate) fn load(&self) -> Result<Security, KeyError> {
        Ok(match &self.key {
            Some(path) => Security::Key(KeyFile::open(path)?),
            None if self.insecure => Security::Insecure,
            None => Security::LoopbackOnly,
        })
    }
}
