//! Questions to the page tables, through `PAGEMAP_SCAN`. All fail before Linux 6.7.
#![allow(unsafe_code)]

use std::io;

use linux_raw_sys::general::{
    PAGE_IS_HUGE as HUGE, PAGE_IS_PFNZERO as ZERO_PAGE, PAGE_IS_PRESENT as PRESENT,
    PAGE_IS_SWAPPED as SWAPPED, PAGE_IS_WRITTEN as WRITTEN, PM_SCAN_CHECK_WPASYNC,
    PM_SCAN_WP_MATCHING, PROCFS_IOCTL_MAGIC, page_region, pm_scan_arg,
};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

use crate::procfs::{ProcFile, kernel_range};
use crate::{HostRange, PageSize, fault};

const NO_RUN: page_region = page_region { start: 0, end: 0, categories: 0 };

/// A scan of the pages that have all the categories `all_of`, once those in `inverted` are flipped.
fn scan(flags: u32, inverted: u32, all_of: u32, reported: u32) -> pm_scan_arg {
    pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        flags: flags.into(),
        category_inverted: inverted.into(),
        category_mask: all_of.into(),
        return_mask: reported.into(),
        // SAFETY: the structure holds only integers.
        ..unsafe { std::mem::zeroed() }
    }
}

/// Puts matching runs into `runs`, which is all zero, and returns the part of `pages` that is left.
fn step(
    mut scan: pm_scan_arg,
    pages: HostRange,
    runs: &mut [page_region],
) -> io::Result<HostRange> {
    const PAGEMAP_SCAN: Opcode = opcode::read_write::<pm_scan_arg>(PROCFS_IOCTL_MAGIC, 16);
    let pagemap = ProcFile::Pagemap.descriptor()?;
    (scan.start, scan.end) = (pages.start().0 as u64, pages.end().0 as u64);
    (scan.vec, scan.vec_len) = (runs.as_mut_ptr() as u64, runs.len() as u64);
    // SAFETY: the structure is the one that the request takes, and `runs` has the length
    // stated. The kernel protects only pages whose faults it resolves by itself.
    unsafe { ioctl(pagemap, Updater::<PAGEMAP_SCAN, _>::new(&mut scan)) }?;
    Ok(kernel_range(runs.iter().map(|run| run.end).fold(scan.walk_end, u64::max), scan.end))
}

/// Gives `visit` each matching run, in order, with its reported categories.
fn walk(
    scan: pm_scan_arg,
    mut pages: HostRange,
    mut visit: impl FnMut(HostRange, u64),
) -> io::Result<()> {
    while !pages.is_empty() {
        let mut runs = [NO_RUN; 256];
        pages = step(scan, pages, &mut runs)?;
        for run in runs.iter().take_while(|run| run.end != 0) {
            visit(kernel_range(run.start, run.end), run.categories);
        }
    }
    Ok(())
}

/// How many bytes of `pages` huge pages of any kind back now.
pub(crate) fn huge_len(pages: HostRange) -> io::Result<usize> {
    let (mut len, scan) = (0, scan(0, ZERO_PAGE, PRESENT | HUGE | ZERO_PAGE, HUGE));
    walk(scan, pages, |run, _| len += run.len())?;
    Ok(len)
}

/// How many bytes at the start of `pages` have empty page-table entries: no page, swap entry or
/// marker. Missing tables are skipped whole.
pub(crate) fn empty_len(pages: HostRange) -> io::Result<usize> {
    let (mut first, used) = ([NO_RUN], PRESENT | SWAPPED);
    let scan =
        pm_scan_arg { max_pages: 1, category_anyof_mask: used.into(), ..scan(0, 0, 0, used) };
    let left = step(scan, pages, &mut first)?;
    let [page_region { start, end, .. }] = first;
    let stop = if end == 0 { left } else { kernel_range(start, end) }.start();
    Ok(stop.0.saturating_sub(pages.start().0).min(pages.len()))
}

/// Write-protects `pages`, which a userfaultfd in asynchronous mode must watch. `on_empty` gets
/// runs that had neither a page nor a swap entry: once protected, they look like swap.
///
/// Never pass hugetlb memory: where it has no page table, Linux 6.7 to 7.1 hang for good.
pub fn protect_all(pages: HostRange, mut on_empty: impl FnMut(HostRange)) -> io::Result<()> {
    /// 1 GiB of 4 KiB pages, which takes milliseconds.
    const STEP_ORDER: u32 = 18;
    let scan = scan(PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC, 0, 0, PRESENT | SWAPPED);
    for step in pages.split(PageSize::of_order(STEP_ORDER)) {
        let (swapped_before, mut empty) = (pages_swapped_out(), Vec::new());
        walk(scan, step, |run, categories| {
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
    let scan = scan(PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC, 0, WRITTEN, WRITTEN);
    walk(scan, pages, |run, _| on_written(run))
}

/// Like [`protect_written`], but leaves the runs unprotected.
pub fn find_written(pages: HostRange, mut on_written: impl FnMut(HostRange)) -> io::Result<()> {
    let scan = scan(PM_SCAN_CHECK_WPASYNC, 0, WRITTEN, WRITTEN);
    walk(scan, pages, |run, _| on_written(run))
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
    let scan = scan(0, PRESENT, PRESENT, SWAPPED);
    walk(scan, pages, |run, categories| {
        visit(run, if categories == 0 { Entry::Empty } else { Entry::SwapOrMarker });
    })
}
