//! The files of `/proc/self` that stay open, and the binary interface of `maps`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use linux_raw_sys::general::{PROCFS_IOCTL_MAGIC, procmap_query, procmap_query_flags};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Backing, HostAddr, HostRange, Mapping, PageSize, PerProcess};

/// A file about this process that stays open.
#[derive(Clone, Copy)]
pub(crate) enum ProcFile {
    Maps,
    Pagemap,
}

/// For each [`ProcFile`] file its descriptor plus one, or 0.
type Slots = [AtomicI32; 2];

/// An inherited descriptor describes the parent, and would give wrong proofs of zeros. So the slots
/// are in a page that the kernel wipes in any child, even one made by a bare `clone`.
fn slots() -> io::Result<&'static Slots> {
    static PAGE: PerProcess<&Slots> = PerProcess::new();
    let (len, rights) = (size_of::<Slots>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel picks the address, the page is never unmapped once it is in use, and zeros
    // are valid atomics.
    let map = || unsafe {
        let page = mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
        mm::madvise(page, len, Advice::LinuxWipeOnFork)
            .inspect_err(|_| _ = mm::munmap(page, len))?;
        Ok(&*page.cast())
    };
    PAGE.get_or_try_init(map).copied()
}

impl ProcFile {
    pub(crate) fn descriptor(self) -> io::Result<BorrowedFd<'static>> {
        let slot = &slots()?[self as usize];
        if slot.load(Ordering::Acquire) == 0 {
            let file = File::open(match self {
                Self::Maps => "/proc/self/maps",
                Self::Pagemap => "/proc/self/pagemap",
            })?;
            let stored = file.as_raw_fd() + 1;
            if slot.compare_exchange(0, stored, Ordering::AcqRel, Ordering::Acquire).is_ok() {
                let _kept_open = file.into_raw_fd();
            }
        }
        // SAFETY: a descriptor in a slot is never closed.
        Ok(unsafe { BorrowedFd::borrow_raw(slot.load(Ordering::Acquire) - 1) })
    }
}

/// The addresses between two of the kernel's words.
#[allow(clippy::cast_possible_truncation, reason = "the crate builds only for 64 bits")]
pub(crate) fn kernel_range(start: u64, end: u64) -> HostRange {
    HostRange::between(HostAddr(start as usize), HostAddr(end as usize))
}

fn ask(address: HostAddr, name: &mut [u8]) -> io::Result<Option<procmap_query>> {
    const PROCMAP_QUERY: Opcode = opcode::read_write::<procmap_query>(PROCFS_IOCTL_MAGIC, 17);
    let mut query = procmap_query {
        size: size_of::<procmap_query>() as u64,
        query_addr: address.0 as u64,
        vma_name_size: name.len().try_into().unwrap_or(u32::MAX),
        vma_name_addr: if name.is_empty() { 0 } else { name.as_mut_ptr() as u64 },
        // SAFETY: the structure holds only integers.
        ..unsafe { std::mem::zeroed() }
    };
    let maps = ProcFile::Maps.descriptor()?;
    // SAFETY: the structure is the one that the request takes, and `name` has the size stated.
    match unsafe { ioctl(maps, Updater::<PROCMAP_QUERY, _>::new(&mut query)) } {
        Ok(()) => Ok(Some(query)),
        Err(rustix::io::Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// This process's mapping at `address`. Fails before Linux 6.11.
pub(crate) fn query_mapping(address: HostAddr) -> io::Result<Option<Mapping>> {
    let Some(found) = ask(address, &mut [])? else { return Ok(None) };
    let has = |flag: procmap_query_flags| found.vma_flags & flag as u64 != 0;
    let mut mapping = Mapping {
        range: kernel_range(found.vma_start, found.vma_end),
        page_size: PageSize::base(),
        hugetlb: false,
        readable: has(procmap_query_flags::PROCMAP_QUERY_VMA_READABLE),
        writable: has(procmap_query_flags::PROCMAP_QUERY_VMA_WRITABLE),
        shared: has(procmap_query_flags::PROCMAP_QUERY_VMA_SHARED),
        backing: Backing::new(found.dev_major, found.dev_minor, found.inode, found.vma_offset),
    };
    let size = found.vma_page_size.try_into().ok().and_then(PageSize::new);
    if let Some(size) = size.filter(|&size| size > mapping.page_size) {
        let mut name = [0; libc::PATH_MAX as usize];
        ask(address, &mut name)?;
        mapping.set_page_size(size, &name);
    }
    Ok(Some(mapping))
}
