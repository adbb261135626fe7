//! Questions to the page tables, through `PAGEMAP_SCAN`. All fail before Linux 6.7.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

use crate::procfs::Own;
use crate::{HostAddr, HostRange, PageSize, fault};

/// `struct pm_scan_arg`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct PageScan {
    size: usize,
    flags: u64,
    start: usize,
    end: usize,
    walk_end: usize,
    regions: usize,
    regions_len: usize,
    max_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    reported: u64,
}

const PAGEMAP_SCAN: Opcode = opcode::read_write::<PageScan>(b'f', 16);
const PROTECT_MATCHING: u64 = 1;
const ONLY_IF_WATCHED: u64 = 2;

const WRITTEN: u64 = 1 << 1;
const PRESENT: u64 = 1 << 3;
const SWAPPED: u64 = 1 << 4;
const ZERO_PAGE: u64 = 1 << 5;
const HUGE: u64 = 1 << 6;

/// `struct page_region`: start, end and categories.
type Run = [usize; 3];

impl PageScan {
    /// Puts matching runs into `runs`, which is all zero, and returns where it has stopped.
    fn step(
        self,
        pagemap: BorrowedFd<'_>,
        pages: HostRange,
        runs: &mut [Run],
    ) -> io::Result<usize> {
        let mut scan = Self {
            size: size_of::<Self>(),
            start: pages.start().0,
            end: pages.end().0,
            regions: runs.as_mut_ptr().expose_provenance(),
            regions_len: runs.len(),
            ..self
        };
        // SAFETY: the structure is the one that the request takes, and `runs` has the length
        // stated. The kernel protects only pages whose faults it resolves by itself.
        unsafe { ioctl(pagemap, Updater::<PAGEMAP_SCAN, _>::new(&mut scan)) }?;
        Ok(scan.walk_end)
    }

    /// Gives `visit` each matching run, in order, with its reported categories.
    fn walk(
        self,
        pagemap: BorrowedFd<'_>,
        pages: HostRange,
        mut visit: impl FnMut(HostRange, usize),
    ) -> io::Result<()> {
        let mut start = pages.start().0;
        while start < pages.end().0 {
            let mut runs = [[0; 3]; 256];
            start =
                self.step(pagemap, HostRange::between(HostAddr(start), pages.end()), &mut runs)?;
            for &[from, to, categories] in runs.iter().take_while(|[_, to, _]| *to != 0) {
                visit(HostRange::between(HostAddr(from), HostAddr(to)), categories);
                start = start.max(to);
            }
        }
        Ok(())
    }

    fn protecting(all_of: u64, reported: u64) -> Self {
        Self { flags: PROTECT_MATCHING | ONLY_IF_WATCHED, all_of, reported, ..Self::default() }
    }
}

/// The parts of `pages` that huge pages of any kind back now.
pub(crate) fn huge_ranges(pagemap: BorrowedFd<'_>, pages: HostRange) -> io::Result<Vec<HostRange>> {
    let (mut found, all_of) = (Vec::new(), PRESENT | HUGE | ZERO_PAGE);
    let scan = PageScan { inverted: ZERO_PAGE, all_of, reported: HUGE, ..PageScan::default() };
    scan.walk(pagemap, pages, |run, _| found.push(run))?;
    Ok(found)
}

/// How many bytes at the start of `pages` have empty page-table entries: no page, swap entry or
/// marker. Missing tables are skipped whole.
pub(crate) fn empty_len(pagemap: BorrowedFd<'_>, pages: HostRange) -> io::Result<usize> {
    let (mut first, used) = ([[0; 3]], PRESENT | SWAPPED);
    let scan = PageScan { max_pages: 1, any_of: used, reported: used, ..PageScan::default() };
    let stopped = scan.step(pagemap, pages, &mut first)?;
    let [[start, end, _]] = first;
    Ok(if end == 0 { stopped } else { start }.saturating_sub(pages.start().0))
}

/// Write-protects `pages`, which a userfaultfd in asynchronous mode must watch. `on_empty` gets
/// runs that had neither a page nor a swap entry: once protected, they look like swap.
///
/// Never pass hugetlb memory: where it has no page table, Linux 6.7 to 7.1 hang for good.
pub fn protect_all(pages: HostRange, mut on_empty: impl FnMut(HostRange)) -> io::Result<()> {
    /// 1 GiB of 4 KiB pages, which takes milliseconds.
    const STEP_ORDER: u32 = 18;
    let scan = PageScan::protecting(0, PRESENT | SWAPPED);
    for step in pages.split(PageSize::of_order(STEP_ORDER)) {
        let (swapped_before, mut empty) = (pages_swapped_out(), Vec::new());
        scan.walk(Own::Pagemap.descriptor()?, step, |run, categories| {
            empty.extend((categories == 0).then_some(run));
        })?;
        // Where a page table is missing, the kernel reports first and protects afterwards, under no
        // lock. A page written in between looks clean, and shows only by being resident.
        let empty = still_absent(&empty);
        if swapped_before.is_some() && swapped_before == pages_swapped_out() {
            empty.into_iter().for_each(&mut on_empty);
        }
    }
    Ok(())
}

/// The parts of `runs` that have no page in memory.
fn still_absent(runs: &[HostRange]) -> Vec<HostRange> {
    let (mut absent, mut pages) = (Vec::<HostRange>::new(), [0; fault::WINDOW_PAGES]);
    for window in runs.iter().copied().flat_map(fault::windows) {
        let Some(pages) = fault::residency(window, &mut pages) else { continue };
        for (stretch, _) in fault::stretches(window, pages).filter(|&(_, resident)| resident == 0) {
            match absent.last_mut() {
                Some(last) if last.end() == stretch.start() => {
                    *last = HostRange::between(last.start(), stretch.end());
                }
                _ => absent.push(stretch),
            }
        }
    }
    absent
}

/// By the whole host, in any way, since it started.
fn pages_swapped_out() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    (counters.lines().filter_map(|line| line.split_once(' ')))
        .filter(|(name, _)| matches!(*name, "pswpout" | "zswpout" | "swpout_zero"))
        .map(|(_, count)| count.parse::<u64>().ok())
        .sum()
}

/// Gives `on_written` the runs written since [`protect_all`] or the last call, and protects them
/// again in the same step.
pub fn protect_written(pages: HostRange, mut on_written: impl FnMut(HostRange)) -> io::Result<()> {
    let scan = PageScan::protecting(WRITTEN, WRITTEN);
    scan.walk(Own::Pagemap.descriptor()?, pages, |run, _| on_written(run))
}

/// Like [`protect_written`], but leaves the runs unprotected.
pub fn find_written(pages: HostRange, mut on_written: impl FnMut(HostRange)) -> io::Result<()> {
    let scan = PageScan { flags: ONLY_IF_WATCHED, ..PageScan::protecting(WRITTEN, WRITTEN) };
    scan.walk(Own::Pagemap.descriptor()?, pages, |run, _| on_written(run))
}

/// What the page table has for a page that is not mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// Nothing, so no write protection either.
    Empty,
    /// A swap entry, or a marker that keeps the write protection.
    SwapOrMarker,
}

/// Gives `visit` the runs of `pages` that are not mapped.
pub fn find_unmapped(pages: HostRange, mut visit: impl FnMut(HostRange, Entry)) -> io::Result<()> {
    let scan =
        PageScan { inverted: PRESENT, all_of: PRESENT, reported: SWAPPED, ..PageScan::default() };
    scan.walk(Own::Pagemap.descriptor()?, pages, |run, categories| {
        visit(run, if categories == 0 { Entry::Empty } else { Entry::SwapOrMarker });
    })
}
