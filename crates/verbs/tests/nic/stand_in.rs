//! Builds the stand-in, and loads it under the real library's name before anything else can.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use pageferry_verbs::memory::{HostAddr, HostRange, Memory, PageSize};
use pageferry_verbs::{Device, Domain, QueuePair, QueuePairConfig, RemoteAddr, tuned};
use parking_lot::{Mutex, MutexGuard};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::alone::runs_alone;
use crate::need;

fn load() -> Result<(), String> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join("libibverbs.so.1");
    let built = Command::new("cc")
        .args(["-std=gnu2x", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"])
        .args(["-Wl,-soname,libibverbs.so.1", "tests/nic/stand_in.c", "-o"])
        .arg(&library)
        .output()
        .map_err(|error| error.to_string())?;
    if !built.status.success() {
        return Err(String::from_utf8_lossy(&built.stderr).into_owned());
    }
    let path = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: the library has no constructor.
    assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.is_null());
    Ok(())
}

/// Calls a function of the stand-in.
macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        // SAFETY: that is its signature in stand_in.c.
        let found = unsafe { pageferry_abi::find_function(c"libibverbs.so.1", $name) };
        let function: extern "C" fn($($type),*) $(-> $result)? = found.unwrap();
        function($($argument),*)
    }};
}

/// The one scripted device, which tests take in turns.
pub(crate) struct StandIn {
    _turn: MutexGuard<'static, ()>,
}

impl StandIn {
    /// Scripts the device, and opens a domain on it.
    pub(crate) fn new(script: &str) -> Option<(Self, Domain)> {
        static LOADED: LazyLock<Result<(), String>> = LazyLock::new(load);
        static TURN: Mutex<()> = Mutex::new(());
        need("cc and libibverbs-dev", LOADED.as_ref())?;
        let (stand_in, script) = (Self { _turn: TURN.lock() }, CString::new(script).unwrap());
        call!(c"stand_in_script"(script.as_ptr() => *const c_char));
        Some((stand_in, Device::nic(Some("standin0")).unwrap().domain().unwrap()))
    }

    /// Like [`new`](Self::new), for a test that spoils what is global, or forks.
    pub(crate) fn alone(script: &str) -> Option<(Self, Domain)> {
        if runs_alone() { Self::new(script) } else { None }
    }

    /// The calls since the last look.
    pub(crate) fn calls(&self) -> Vec<String> {
        let mut text = vec![0_u8; 1 << 16];
        call!(c"stand_in_journal"(text.as_mut_ptr() => *mut u8, text.len() => usize));
        let text = CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap();
        text.lines().map(str::to_owned).collect()
    }

    /// Makes releases hang until [`finish_releases`](Self::finish_releases), and clears the log.
    pub(crate) fn hold_releases(&self) {
        self.calls();
        call!(c"stand_in_gate"(true => bool));
    }

    /// The calls since the last look, once every release has happened.
    pub(crate) fn finish_releases(&self) -> Vec<String> {
        open_gate();
        tuned::wait_for_releases().unwrap();
        self.calls()
    }

    pub(crate) fn set_state(&self, queue_pair: &QueuePair, state: u32) {
        call!(c"stand_in_set_state"(queue_pair.number().0 => u32, state.cast_signed() => c_int));
    }

    /// A queue pair on which a peer can reach `domain`.
    pub(crate) fn connected(&self, domain: &Domain) -> QueuePair {
        let queue_pair = domain.queue_pair(config(domain)).unwrap();
        self.set_state(&queue_pair, pageferry_abi::IBV_QPS_RTS);
        self.calls();
        queue_pair
    }

    pub(crate) fn peer_reaches(&self, at: RemoteAddr, len: usize) -> bool {
        call!(c"stand_in_reaches"(at.key.0 => u32, at.addr.0 => u64, len => usize) -> bool)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.finish_releases();
    }
}

pub(crate) fn open_gate() {
    call!(c"stand_in_gate"(false => bool));
}

pub(crate) fn config(domain: &Domain) -> QueuePairConfig {
    QueuePairConfig::new(&domain.device().completion_queue(16).unwrap())
}

/// A true hugetlb mapping with no pages reserved, so that it needs no pool. It is never unmapped.
pub(crate) fn hugetlb(len: usize, page: PageSize) -> Option<Arc<Memory>> {
    let huge = MapFlags::hugetlb_with_size_log2(page.bytes().ilog2()).unwrap();
    let (rights, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel picks the address.
    let mapped = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, rights, flags | huge) };
    let range = HostRange::new(HostAddr(need("hugetlb", mapped)? as usize), len).unwrap();
    // SAFETY: the range stays mapped, and nothing else refers to it.
    Some(Arc::new(unsafe { Memory::foreign(range, Box::new(())) }.unwrap()))
}

/// `huge`, from [`hugetlb`], with base pages in place of its second half.
pub(crate) fn with_plain_second_half(huge: &Memory) -> Arc<Memory> {
    let (half, rights) = (huge.len() / 2, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: no test accesses these bytes, and they stay mapped.
    unsafe {
        let second = (huge.start().0 + half) as *mut _;
        mm::mmap_anonymous(second, half, rights, MapFlags::PRIVATE | MapFlags::FIXED).unwrap();
        Arc::new(Memory::foreign(huge.range().unwrap(), Box::new(())).unwrap())
    }
}

/// Whether `check` holds in a forked child. Only for a test that runs [`StandIn::alone`]: a thread that
/// starts or ends holds a lock of the standard library, which the child would inherit.
pub(crate) fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: no other test runs, and the child never returns.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(20);
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit((!held.unwrap_or(false)).into());
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}
