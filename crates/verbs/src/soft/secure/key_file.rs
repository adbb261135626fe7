//! Key files: text, with one key on each line.
//!
//! ```text
//! # A comment.
//! pageferry-key-1 <64 hexadecimal digits>
//! ```

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::KeyError;

const LABEL: &str = "pageferry-key-";
const VERSION: &str = "1";
const MAX_KEYS: usize = 16;
const MAX_FILE_LEN: usize = 64 << 10;

pub(super) type Key = Zeroizing<[u8; 32]>;

/// The keys of one file. The first is shown to peers, and a peer may show any of them.
#[derive(derive_more::Debug)]
#[debug("Keyring({} keys)", _0.len())]
pub struct Keyring(pub(super) Vec<Key>);

impl Keyring {
    /// Parses a key file's content, or says what is wrong with it.
    pub fn parse(content: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(content).map_err(|_| "it is not UTF-8 text; save it as that")?;
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
        let keys = lines
            .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
            .map(|(line, number)| parse_key(line).map_err(|why| format!("line {number} {why}")))
            .collect::<Result<Vec<_>, _>>()?;
        match keys.len() {
            0 => Err("it holds no key; make one with `pageferry keygen`".into()),
            1..=MAX_KEYS => Ok(Self(keys)),
            count => Err(format!("it holds {count} keys; remove all but {MAX_KEYS}")),
        }
    }
}

fn parse_key(line: &str) -> Result<Key, &'static str> {
    let unlabelled = "does not start with `pageferry-key-1`; make a key with `pageferry keygen`";
    let mut words = line.strip_prefix(LABEL).ok_or(unlabelled)?.split_whitespace();
    if words.next() != Some(VERSION) {
        return Err("has a format that this release does not know; upgrade pageferry");
    }
    let mut key = Key::default();
    let digits = words.next().unwrap_or_default();
    if hex::decode_to_slice(digits, &mut *key).is_err()
        || words.next().is_some_and(|word| !word.starts_with('#'))
    {
        return Err("does not hold exactly 64 hexadecimal digits; copy the file again");
    }
    Ok(key)
}

/// Names a key file. It is read again for each connection, so keys change without a restart.
#[derive(Clone, Debug)]
pub struct KeyFile(PathBuf);

impl KeyFile {
    /// Checks that `path` holds a key, and that other users can neither read nor change it.
    /// Its group may read it, so that a service's user can.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let unreadable = |cause| KeyError::Unreadable { path: path.into(), cause };
        let file = Self(std::path::absolute(path).map_err(unreadable)?);
        file.read().map(|_| file)
    }

    /// Writes a new random key to a new file that only its owner can read.
    pub fn generate(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => KeyError::Exists { path: path.into() },
            _ => KeyError::Uncreatable { path: path.into(), cause },
        };
        let digits =
            Zeroizing::new(hex::encode(Key::new(crate::soft::shared::random().map_err(failed)?)));
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
            .map_err(failed)?;
        let written = writeln!(file, "{LABEL}{VERSION} {}", *digits).and_then(|()| file.sync_all());
        written.inspect_err(|_| _ = std::fs::remove_file(path)).map_err(failed)?;
        Self::open(path)
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(in crate::soft) fn read(&self) -> Result<Keyring, KeyError> {
        let path = || self.0.clone();
        let unreadable = |cause| KeyError::Unreadable { path: path(), cause };
        let invalid = |why: &str| KeyError::Invalid { path: path(), why: why.into() };
        // Without O_NONBLOCK, opening a pipe would wait for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&self.0)
            .map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(invalid(
                "it is not a regular file, which can be read again for each connection",
            ));
        }
        if metadata.mode() & 0o026 != 0 {
            return Err(KeyError::Exposed { path: path(), mode: metadata.mode() & 0o7777 });
        }
        let len = usize::try_from(metadata.len()).ok().filter(|&len| len <= MAX_FILE_LEN);
        // Room for all of it, so that no copy is left behind by growing.
        let mut content = Zeroizing::new(Vec::with_capacity(
            len.ok_or_else(|| invalid("it is over 64 KiB"))? + 1,
        ));
        file.take(MAX_FILE_LEN as u64).read_to_end(&mut content).map_err(unreadable)?;
        Keyring::parse(&content).map_err(|why| invalid(&why))
    }
}
