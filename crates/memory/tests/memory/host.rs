//! Borrowing huge pages, swap and file systems from the host, and giving them back.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pageferry_memory::{HugePool, PageSize};
use tempfile::NamedTempFile;

use crate::{MIB, need, page};

/// Free 2 MiB pages for one test: added to the pool by root, else already there.
pub(crate) struct HugePages {
    added: isize,
    _turn: MutexGuard<'static, ()>,
}

impl HugePages {
    const COUNT: usize = 8;

    pub(crate) fn get() -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let added = Self::resize(Self::COUNT.cast_signed()).unwrap_or(0);
        let pages = Self { added, _turn: turn };
        let pool = HugePool::of(PageSize::HUGE_2M);
        let enough = pool.filter(|pool| pool.available() >= Self::COUNT).map(|_| pages);
        need("8 free huge pages of 2 MiB", enough.ok_or("run as root, or fill the pool"))
    }

    fn resize(by: isize) -> io::Result<isize> {
        const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages";
        let size = || std::fs::read_to_string(POOL).map(|n| n.trim().parse::<isize>().unwrap());
        let before = size()?;
        std::fs::write(POOL, (before + by).to_string())?;
        Ok((size()? - before).clamp(0, by.abs()))
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        let _ = Self::resize(-self.added);
    }
}

/// A small swap file that is in use while this lives.
pub(crate) struct Swap(NamedTempFile);

impl Swap {
    pub(crate) fn get() -> Option<Self> {
        need("root, to add a swap file", Self::add())
    }

    fn add() -> io::Result<Self> {
        const VERSION_AT: usize = 1024;
        let mut bytes = vec![0; 32 * MIB];
        let last_page = u32::try_from(bytes.len() / page() - 1).unwrap();
        bytes[VERSION_AT..][..8]
            .copy_from_slice([1, last_page].map(u32::to_ne_bytes).as_flattened());
        bytes[page() - 10..page()].copy_from_slice(b"SWAPSPACE2");
        let mut swap = Self(NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?);
        swap.0.write_all(&bytes)?;
        swap.0.as_file().sync_all()?;
        // SAFETY: the path is a C string.
        let added = unsafe { libc::swapon(swap.path().as_ptr(), 0) } == 0;
        if added { Ok(swap) } else { Err(io::Error::last_os_error()) }
    }

    fn path(&self) -> CString {
        CString::new(self.0.path().as_os_str().as_encoded_bytes()).unwrap()
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        // SAFETY: the path is a C string.
        unsafe { libc::swapoff(self.path().as_ptr()) };
    }
}

/// An empty file on a new file system of `kind` that has room for 2 MiB, and that nobody else sees.
pub(crate) fn file_with_little_room(kind: &CStr, options: &CStr) -> Option<File> {
    let directory = tempfile::tempdir().unwrap();
    let path = CString::new(directory.path().as_os_str().as_encoded_bytes()).unwrap();
    let mount = || {
        let (none, private) = (std::ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
        // SAFETY: the arguments are C strings, and the mounts belong to this thread alone.
        let mounted = unsafe {
            libc::unshare(libc::CLONE_NEWNS) == 0
                && libc::mount(none, c"/".as_ptr(), none, private, none.cast()) == 0
                && libc::mount(
                    kind.as_ptr(),
                    path.as_ptr(),
                    kind.as_ptr(),
                    0,
                    options.as_ptr().cast(),
                ) == 0
        };
        if mounted {
            File::create_new(directory.path().join("ram"))
        } else {
            Err(io::Error::last_os_error())
        }
    };
    need("root, to mount", std::thread::scope(|scope| scope.spawn(mount).join().unwrap()))
}
