//! Having the kernel fault pages in, so that a page that cannot be backed is an error, not SIGBUS.
//!
//! Nothing here changes a byte, so any address is safe to pass.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, fstat, memfd_create};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MsyncFlags};

use crate::{Backing, FileId, HostAddr, HostRange, Mapping, PageSize, unbacked};

/// What a page is about to be used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// Loads only.
    Read,
    /// Stores too.
    Write,
}

/// Makes sure that we can touch `range` of `mapping` without a signal.
#[inline]
pub(crate) fn guard(mapping: &Mapping, range: HostRange, intent: Intent) -> io::Result<()> {
    if mapping.backing == Backing::Anonymous { Ok(()) } else { guard_file(mapping, range, intent) }
}

fn guard_file(mapping: &Mapping, range: HostRange, intent: Intent) -> io::Result<()> {
    if is_resident_memfd(mapping, range) {
        return Ok(());
    }
    if mapping.hugetlb && range.pages(mapping.page_size) == 1 {
        let page = range.start().align_down(mapping.page_size);
        return unless_recent((page, mapping.file(), intent), || populate(mapping, range, intent));
    }
    populate(mapping, range, intent)
}

/// A stretch of pages that is guarded as one: an address and a place in a file that name it, and
/// what it is guarded for.
type Guarded = (HostAddr, Option<(FileId, u64)>, Intent);

/// Runs `check`, unless it has just passed for `pages` on this thread.
///
/// Small copies come in dozens for neighbouring bytes, and a system call costs as much as one of
/// them. Any guard can be overtaken by a hole punched after it; this one only holds a moment longer.
fn unless_recent<E>(pages: Guarded, check: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    const VALID_FOR: Duration = Duration::from_micros(200);
    thread_local!(static LAST: Cell<Option<(Guarded, Instant)>> = const { Cell::new(None) });

    let now = Instant::now();
    if LAST.get().is_none_or(|(last, when)| last != pages || now - when > VALID_FOR) {
        check()?;
        LAST.set(Some((pages, now)));
    }
    Ok(())
}

/// Asking which pages are resident is twenty times cheaper than populating them. But the kernel
/// answers "all" for a file that we may not open for writing, so trust it only for memfds and
/// shared anonymous memory, which anybody may.
fn is_resident_memfd(mapping: &Mapping, range: HostRange) -> bool {
    /// Up to here, populating costs no more than asking.
    const FEW_PAGES: usize = 4;
    /// A shorter range, such as a TLS record's, is asked about with its neighbours: 64 pages.
    const GROUP_ORDER: u32 = 6;
    if range.pages(PageSize::base()) <= FEW_PAGES || !is_memfd(mapping) {
        return false;
    }
    let size = PageSize::of_order(GROUP_ORDER);
    let Some(groups) = range.align_outward(size).filter(|_| range.len() < size.bytes() / 4) else {
        return windows(range).all(is_resident);
    };
    groups.intersection(mapping.range).split(size).all(|group| {
        let pages = (group.end(), mapping.clip(group).file(), Intent::Write);
        unless_recent(pages, || is_resident(group).then_some(()).ok_or(())).is_ok()
    })
}

/// Whether `mapping` is of a memfd or of shared anonymous memory, and not on hugetlbfs.
pub(crate) fn is_memfd(mapping: &Mapping) -> bool {
    static MEMFD_DEVICE: LazyLock<Option<u64>> = LazyLock::new(|| {
        Some(fstat(memfd_create("pageferry", MemfdFlags::CLOEXEC).ok()?).ok()?.st_dev)
    });
    mapping.file().is_some_and(|(id, _)| Some(id.device) == *MEMFD_DEVICE)
}

/// Faults in every page that holds a byte of `range`.
pub(crate) fn populate(mapping: &Mapping, range: HostRange, intent: Intent) -> io::Result<()> {
    let outcome = if mapping.hugetlb {
        // The kernel would visit each base page of a huge page.
        range.split(mapping.page_size).try_for_each(|page| advise(page.part(0, 1), intent))
    } else {
        advise(range, intent)
    };
    match outcome {
        // Advice that is unknown (before Linux 5.14) is refused even for no bytes.
        Err(Errno::INVAL) if advise(HostRange::default(), intent).is_err() => {
            range.split(mapping.page_size).try_for_each(|page| touch(page.start(), intent))
        }
        // The rights are known to suffice, so this is device memory, which cannot be populated.
        Err(Errno::INVAL) if mapping.backing != Backing::Unknown => Ok(()),
        other => other,
    }
    .map_err(|errno| explain(errno, mapping, range))
}

#[cold]
fn explain(errno: Errno, mapping: &Mapping, range: HostRange) -> io::Error {
    let cause = match errno {
        Errno::FAULT => return unbacked::diagnose(mapping, range),
        Errno::NOMEM => "the host is out of memory, or it is no longer mapped",
        Errno::INVAL => "its protection forbids the access",
        _ => return errno.into(),
    };
    io::Error::new(errno.kind(), format!("no page can be had for {range}: {cause}"))
}

fn advise(range: HostRange, intent: Intent) -> Result<(), Errno> {
    let advice = match intent {
        Intent::Read => Advice::LinuxPopulateRead,
        Intent::Write => Advice::LinuxPopulateWrite,
    };
    let start = range.start().align_down(PageSize::base());
    let len = if range.is_empty() { 0 } else { range.end().0 - start.0 };
    // SAFETY: populating changes no byte, and the kernel checks the addresses.
    rustix::io::retry_on_intr(|| unsafe { mm::madvise(start.as_ptr().cast(), len, advice) })
}

/// Has the kernel load, or atomically add zero to, a word of the page. Futex calls do just that.
fn touch(address: HostAddr, intent: Intent) -> Result<(), Errno> {
    let word = address.align_down(PageSize::base()).as_ptr();
    let nobody_waits_here = 0_u32;
    let idle = (&raw const nobody_waits_here).cast_mut().cast::<u8>();
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 1);
    let (operation, first, second, argument) = match intent {
        Intent::Read => (libc::FUTEX_CMP_REQUEUE, word, idle, 0),
        Intent::Write => (libc::FUTEX_WAKE_OP, idle, word, add_zero),
    };
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: neither operation changes a byte, and the kernel checks the addresses. At worst a
    // waiter wakes spuriously, which futexes allow.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, first, operation, 0, 0_usize, second, argument) };
    match (result < 0).then(|| Errno::from_io_error(&io::Error::last_os_error())).flatten() {
        None | Some(Errno::AGAIN) => Ok(()),
        Some(errno) => Err(errno),
    }
}

/// `range` up to its first address that is not mapped, found without `/proc`.
pub(crate) fn mapped_part(range: HostRange) -> HostRange {
    let start = range.start().align_down(PageSize::base());
    let is_mapped_up_to = |end: usize| {
        // SAFETY: an asynchronous msync does nothing but check the addresses.
        let synced = unsafe { mm::msync(start.as_ptr().cast(), end - start.0, MsyncFlags::ASYNC) };
        // The kernel rounds the length up, and takes one that wraps for zero.
        synced.is_ok() && HostAddr(end).align_up(PageSize::base()).is_some()
    };
    let (mut mapped, mut unmapped) = (range.start().0, range.end().0);
    if range.is_empty() || is_mapped_up_to(unmapped) {
        return range;
    }
    while unmapped - mapped > 1 {
        let middle = mapped.midpoint(unmapped);
        *(if is_mapped_up_to(middle) { &mut mapped } else { &mut unmapped }) = middle;
    }
    HostRange::between(range.start(), HostAddr(mapped))
}

/// The most pages that the kernel is asked about at once.
pub(crate) const WINDOW_PAGES: usize = 512;

/// Cuts `range` into pieces that touch at most [`WINDOW_PAGES`] pages.
pub(crate) fn windows(range: HostRange) -> impl Iterator<Item = HostRange> {
    range.split(PageSize::of_order(WINDOW_PAGES.ilog2()))
}

/// 1 for each page of `window` that is in memory, else 0. Swapped pages are not in memory.
pub(crate) fn residency(window: HostRange, pages: &mut [u8; WINDOW_PAGES]) -> Option<&[u8]> {
    let base = PageSize::base();
    let pages = &mut pages[..window.pages(base)];
    let start = window.start().align_down(base).as_ptr();
    // SAFETY: the kernel writes one byte for each page, and checks the addresses.
    if unsafe { libc::mincore(start.cast(), pages.len() * base.bytes(), pages.as_mut_ptr()) } != 0 {
        return None;
    }
    pages.iter_mut().for_each(|page| *page &= 1);
    Some(pages)
}

/// Whether the kernel says that all of `window` is in memory.
pub(crate) fn is_resident(window: HostRange) -> bool {
    residency(window, &mut [0; WINDOW_PAGES]).is_some_and(|pages| !pages.contains(&0))
}

/// Cuts `window` wherever the state of its pages changes.
pub(crate) fn stretches<T: Copy + PartialEq>(
    window: HostRange,
    pages: &[T],
) -> impl Iterator<Item = (HostRange, T)> {
    let base = PageSize::base();
    let mut start = window.start().align_down(base);
    pages.chunk_by(T::eq).map(move |alike| {
        let end = HostAddr(start.0 + alike.len() * base.bytes());
        (HostRange::between(std::mem::replace(&mut start, end), end).intersection(window), alike[0])
    })
}
