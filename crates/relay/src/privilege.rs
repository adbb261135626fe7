//! Giving up what only loading the rule needed.

use std::io;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    path_beneath_rules,
};
use pageferry_verbs::Security;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Gid, Resource, Rlimit, Uid, geteuid, getrlimit, set_dumpable_behavior,
    setrlimit,
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::StartError;

/// The user `nobody`, and its group.
const NOBODY: u32 = 65534;

/// Leaves the calling thread, and all that it starts, with no more than a relay needs. So call it
/// before any other thread exists.
///
/// Root becomes `nobody`, and all capabilities go. With a key, the one to read any file stays, so
/// that a key file of root's can be read for each connection. Where the kernel has Landlock, that
/// reaches only the key's folder, `/proc` and `/sys`, and no file can be written or run.
pub fn give_up_privilege(security: &Security) -> Result<(), StartError> {
    let key = if let Security::Key(key) = security { Some(key.path()) } else { None };
    raise_limits();
    let kept = if key.is_some() { CapabilitySet::DAC_READ_SEARCH } else { CapabilitySet::empty() };
    keep_only(kept).map_err(|errno| StartError::Privilege(errno.into()))?;
    key.map_or(Ok(()), confine_to).map_err(|error| StartError::Privilege(io::Error::other(error)))
}

/// Each stream takes some descriptors, and on a NIC locked memory.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let hard = getrlimit(resource).maximum;
        // If both are refused, the old limit holds and a stream that meets it says so.
        let _ = setrlimit(resource, Rlimit { current: None, maximum: None })
            .or_else(|_| setrlimit(resource, Rlimit { current: hard, maximum: hard }));
    }
}

fn keep_only(wanted: CapabilitySet) -> Result<(), Errno> {
    if geteuid().is_root() {
        become_nobody()?;
    }
    let kept = thread::capabilities(None)?.permitted & wanted;
    let inheritable = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable },
    )?;
    thread::set_no_new_privs(true)?;
    // Its memory holds the key and guests' pages.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

fn become_nobody() -> Result<(), Errno> {
    let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    match thread::set_thread_res_gid(group, group, group) {
        // A user namespace that maps only its root has nobody else to become.
        Err(Errno::INVAL) => return Ok(()),
        changed => changed?,
    }
    thread::set_thread_groups(&[])?;
    thread::set_keep_capabilities(true)?;
    thread::set_thread_res_uid(user, user, user)
}

/// The whole folder, as a key is replaced by renaming another file to it.
fn confine_to(key: &Path) -> Result<(), RulesetError> {
    let target = key.canonicalize().unwrap_or_else(|_| key.into());
    let folders = [key, &target].into_iter().filter_map(Path::parent);
    let readable = folders.chain(["/proc", "/sys"].map(Path::new));
    Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V3))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::ReadFile | AccessFs::ReadDir))?
        .restrict_self()
        .map(drop)
}
