//! The files of `/proc/self` that stay open, and the binary interface of `maps`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Backing, HostAddr, HostRange, Mapping, PageSize};

/// A file about this process that stays open.
#[derive(Clone, Copy)]
pub(crate) enum Own {
    Maps,
    Pagemap,
}

/// For each [`Own`] file its descriptor plus one, or 0.
type Slots = [AtomicI32; 2];

/// The slots are in a page that a fork wipes: an inherited descriptor describes the parent.
fn slots() -> io::Result<&'static Slots> {
    static PAGE: AtomicPtr<Slots> = AtomicPtr::new(ptr::null_mut());
    if PAGE.load(Ordering::Acquire).is_null() {
        let (len, rights) = (size_of::<Slots>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, and the page is unmapped only if never published.
        unsafe {
            let page = mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
            let advised = mm::madvise(page, len, Advice::LinuxWipeOnFork);
            let published = advised.is_ok()
                && PAGE
                    .compare_exchange(
                        ptr::null_mut(),
                        page.cast(),
                        Ordering::AcqRel,
                        Ordering::Acquire,
                    )
                    .is_ok();
            if !published {
                mm::munmap(page, len)?;
            }
            advised?;
        }
    }
    // SAFETY: a published page stays mapped for ever, and zeros are valid atomics.
    Ok(unsafe { &*PAGE.load(Ordering::Acquire) })
}

impl Own {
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

/// `struct procmap_query`.
#[repr(C)]
#[derive(Default)]
struct MapQuery {
    size: usize,
    query_flags: u64,
    address: usize,
    start: usize,
    end: usize,
    flags: u64,
    page_size: usize,
    offset: u64,
    inode: u64,
    major: u32,
    minor: u32,
    name_size: u32,
    build_id_size: u32,
    name: usize,
    build_id: usize,
}

const PROCMAP_QUERY: Opcode = opcode::read_write::<MapQuery>(b'f', 17);
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
const SHARED: u64 = 8;

fn ask(address: HostAddr, name: &mut [u8]) -> io::Result<Option<MapQuery>> {
    let mut query = MapQuery {
        size: size_of::<MapQuery>(),
        address: address.0,
        name_size: name.len().try_into().unwrap_or(u32::MAX),
        name: if name.is_empty() { 0 } else { name.as_mut_ptr().expose_provenance() },
        ..MapQuery::default()
    };
    let maps = Own::Maps.descriptor()?;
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
    let mut mapping = Mapping {
        range: HostRange::between(HostAddr(found.start), HostAddr(found.end)),
        page_size: PageSize::base(),
        hugetlb: false,
        readable: found.flags & READABLE != 0,
        writable: found.flags & WRITABLE != 0,
        shared: found.flags & SHARED != 0,
        backing: Backing::new(found.major, found.minor, found.inode, found.offset),
    };
    if let Some(size) = PageSize::new(found.page_size).filter(|&size| size > mapping.page_size) {
        let mut name = [0; libc::PATH_MAX as usize];
        ask(address, &mut name)?;
        mapping.set_page_size(size, &name);
    }
    Ok(Some(mapping))
}
