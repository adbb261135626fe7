//! Mappings made the way a foreign program makes them.

use std::fs::File;
use std::ptr;
use std::sync::Arc;

use pageferry_memory::{HostAddr, HostRange, Memory, PageSize};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{MIB, page};

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
pub(crate) const HUGE: MapFlags = MapFlags::HUGETLB.union(MapFlags::HUGE_2MB);

pub(crate) fn memfd(len: usize) -> File {
    let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

pub(crate) fn huge_memfd(len: usize) -> File {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
    let file = File::from(memfd_create("test", flags).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

pub(crate) fn disk_file() -> File {
    tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Private anonymous base pages from a 2 MiB boundary on, parts of which can be replaced.
pub(crate) struct Arena {
    whole: HostRange,
    pub(crate) range: HostRange,
}

impl Arena {
    pub(crate) fn new(len: usize) -> Arc<Self> {
        let padded = len + 2 * MIB;
        // SAFETY: the kernel picks the address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, READ_WRITE, MapFlags::PRIVATE) };
        let whole = HostRange::new(HostAddr(start.unwrap().expose_provenance()), padded).unwrap();
        let range =
            HostRange::new(whole.start().align_up(PageSize::HUGE_2M).unwrap(), len).unwrap();
        advise(whole, Advice::LinuxNoHugepage);
        Arc::new(Self { whole, range })
    }

    pub(crate) fn part(&self, offset: usize, len: usize) -> HostRange {
        let part = HostRange::new(HostAddr(self.range.start().0 + offset), len).unwrap();
        assert!(part.end() <= self.range.end());
        part
    }

    pub(crate) fn remap(&self, offset: usize, len: usize, rights: ProtFlags, flags: MapFlags) {
        let at = pointer(self.part(offset, len));
        // SAFETY: the addresses are ours, and no reference to them exists.
        unsafe { mm::mmap_anonymous(at, len, rights, flags | MapFlags::FIXED) }.unwrap();
    }

    pub(crate) fn map_file(&self, offset: usize, len: usize, file: &File, position: usize) {
        let (at, flags) = (
            pointer(self.part(offset, len)),
            MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE,
        );
        // SAFETY: the addresses are ours, and no reference to them exists.
        unsafe { mm::mmap(at, len, READ_WRITE, flags, file, position as u64) }.unwrap();
    }

    pub(crate) fn memory(self: &Arc<Self>) -> Memory {
        // SAFETY: the memory keeps the arena, and tests finish remapping before they use it.
        unsafe { Memory::foreign(self.range, Box::new(Arc::clone(self))) }.unwrap()
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and nothing points into them any more.
        unsafe { mm::munmap(pointer(self.whole), self.whole.len()) }.unwrap();
    }
}

pub(crate) fn pointer(range: HostRange) -> *mut std::ffi::c_void {
    ptr::with_exposed_provenance_mut(range.start().0)
}

pub(crate) fn advise(range: HostRange, advice: Advice) {
    // SAFETY: no reference to the tests' memory exists.
    unsafe { mm::madvise(pointer(range), range.len(), advice) }.unwrap();
}

/// Asks for transparent huge pages whatever the host's `defrag` setting. Old kernels refuse.
pub(crate) fn collapse(range: HostRange) {
    const MADV_COLLAPSE: i32 = 25;
    // SAFETY: it changes no byte.
    unsafe { libc::madvise(pointer(range), range.len(), MADV_COLLAPSE) };
}

pub(crate) fn resident_pages(range: HostRange) -> usize {
    let mut pages = vec![0; range.len() / page()];
    // SAFETY: there is a byte for each page.
    assert_eq!(unsafe { libc::mincore(pointer(range), range.len(), pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|&&page| page & 1 == 1).count()
}

/// Runs `test` in a child that has only this thread, and says whether it returned true.
pub(crate) fn in_fork(test: impl FnOnce() -> bool) -> bool {
    // SAFETY: glibc's allocator survives a fork, and the child leaves without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
            libc::_exit(i32::from(!passed.unwrap_or(false)));
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status == 0
    }
}
