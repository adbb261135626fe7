//! One ssh login for all connections to a `qemu+ssh://` URI, by OpenSSH's connection sharing.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{Access, access};
use tempfile::TempDir;

use super::uri;

/// libvirt runs this in place of `ssh`. Sharing that the user has set up is left alone. The login
/// ends soon after its last connection, or when it has been silent for as long as libvirt allows.
/// ssh counts that in whole seconds, so with 1 it could end before its first connection.
const SCRIPT: &str = r#"#!/bin/sh
login=${0%/*}/login
[ -S "$login" ] || case $(ssh -G "$@" 2>/dev/null) in *"
controlpath "*) exec ssh "$@" ;; esac
exec ssh -S "$login" -oControlMaster=auto -oControlPersist=4 \
    -oServerAliveInterval=5 -oServerAliveCountMax=6 "$@"
"#;

/// A folder that only we can enter. It is in `/tmp`, so its path fits a socket's and needs no quotes.
pub(crate) fn private_folder() -> std::io::Result<TempDir> {
    let mode = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix("pageferry-").permissions(mode).tempdir_in("/tmp")
}

/// The URI that shares a login for as long as the folder exists. `None` if `plain` does not use the
/// usual `ssh`, or `/tmp` allows no programs: each connection then logs in by itself.
pub(super) fn shared(plain: &str) -> Option<(String, TempDir)> {
    if !uri::uses_ssh(plain) || uri::parameter(plain, "command").is_some() {
        return None;
    }
    let folder = private_folder().ok()?;
    let script = folder.path().join("ssh");
    fs::write(&script, SCRIPT).ok()?;
    fs::set_permissions(&script, Permissions::from_mode(0o700)).ok()?;
    access(&script, Access::EXEC_OK).ok()?;
    Some((uri::with_parameter(plain, "command", script.to_str()?), folder))
}
