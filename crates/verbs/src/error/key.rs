//! Why a key file cannot be used.

use std::io;
use std::path::PathBuf;

/// What is wrong with a key file. No message shows any of its content.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum KeyError {
    #[error(
        "cannot read the key file {path}: {cause}; make one with `pageferry keygen`, and let this user read it"
    )]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot create the key file {path}: {cause}")]
    Uncreatable { path: PathBuf, cause: io::Error },
    #[error("{path} exists already, and a key is never overwritten: choose another name")]
    Exists { path: PathBuf },
    #[error(
        "the key file {path} may be read by others or changed by its group (mode {mode:04o}): run `chmod 600` on it, and replace the key if they may have used that"
    )]
    Exposed { path: PathBuf, mode: u32 },
    #[error("{path} is no key file: {why}")]
    Invalid { path: PathBuf, why: String },
}
