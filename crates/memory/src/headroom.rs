//! How many threads we may start and still leave the program some.
//!
//! QEMU aborts when it cannot start a thread or allocate, and its guest is lost. The limits are
//! read and not tried, since a trial would take the last thread for a moment. A limit that cannot
//! be read counts as none.

use std::path::Path;
use std::{fs, io};

use rustix::process::{Resource, getrlimit, getuid};

use crate::PageSize;
use crate::system::{field, number};

/// Threads left to the program. QEMU starts two for a migration, and others for its disks.
const RESERVED_THREADS: u64 = 4;
/// Address space left to the program: the stacks of those threads, and a malloc arena.
const RESERVED_MIB: u64 = 96;
/// Address space that a thread of ours takes: glibc's arena of 64 MiB, its stack and its buffers.
const THREAD_MIB: u64 = 72;

/// How many threads may be started now, at least one. The error names the limit that allows none.
pub fn spare_threads() -> io::Result<usize> {
    // The unit of a limit, what it must leave the program, and what each thread takes.
    let threads = ("threads", RESERVED_THREADS, 1);
    let address_space = ("MiB of address space", RESERVED_MIB, THREAD_MIB);
    let mut spare = u64::MAX;
    for (limit, free, (unit, reserved, each)) in [
        ("the cgroup's pids.max (systemd's TasksMax)", free_in_cgroups(), threads),
        ("`ulimit -u` (libvirt's max_processes)", free_for_user(), threads),
        ("`ulimit -v`", free_address_space_mib(), address_space),
    ] {
        let (free, needed) = (free.unwrap_or(u64::MAX), reserved + each);
        if free < needed {
            let why = format!("{limit} leaves {free} {unit}, and {needed} are needed");
            let message = format!(
                "cannot start a thread and leave the program enough: {why}; raise that limit"
            );
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
        }
        spare = spare.min((free - reserved) / each);
    }
    Ok(spare.try_into().unwrap_or(usize::MAX))
}

/// The least that `pids.max` leaves in this process's cgroup and those above it.
fn free_in_cgroups() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group =
        |prefix| groups.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(prefix));
    let (mount, group) = match group("pids:/") {
        Some(version_1) => ("/sys/fs/cgroup/pids", version_1),
        None => ("/sys/fs/cgroup", group(":/")?),
    };
    let free = |group: &Path| {
        let read = |name| number::<u64>(Path::new(mount).join(group).join(name));
        Some(read("pids.max")?.saturating_sub(read("pids.current")?))
    };
    Path::new(group).ancestors().filter_map(free).min()
}

/// What `RLIMIT_NPROC` leaves. It counts the threads of all the user's processes, and spares root.
fn free_for_user() -> Option<u64> {
    /// With this many free even if all the host's threads were the user's, nobody counts them.
    const PLENTY: u64 = 64;
    let user = Some(getuid()).filter(|user| !user.is_root())?.as_raw();
    let limit = getrlimit(Resource::Nproc).current?;
    let at_least = limit.saturating_sub(rustix::system::sysinfo().procs.into());
    if at_least >= PLENTY {
        return Some(at_least);
    }
    let threads_of = |process: fs::DirEntry| {
        process.file_name().to_str()?.parse::<u32>().ok()?;
        let status = fs::read(process.path().join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |key| field(&status, key)?.parse::<u64>().ok();
        field("Threads:").filter(|_| field("Uid:") == Some(user.into()))
    };
    Some(limit.saturating_sub(fs::read_dir("/proc").ok()?.flatten().filter_map(threads_of).sum()))
}

/// What `RLIMIT_AS` leaves.
fn free_address_space_mib() -> Option<u64> {
    let limit = getrlimit(Resource::As).current?;
    let used = number::<u64>("/proc/self/statm")? * PageSize::base().bytes() as u64;
    Some(limit.saturating_sub(used) >> 20)
}
