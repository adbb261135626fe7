//! Writes through this process's page tables, from userfaultfd's asynchronous write protection.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_WP_ASYNC, UFFD_FEATURE_WP_UNPOPULATED, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_WP, uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use pageferry_verbs::memory::{
    Backing, Entry, HostRange, Mapping, Memory, PageSize, find_unmapped, find_written, protect_all,
    protect_written,
};
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use vm_memory::GuestAddress;

use crate::{DirtyPages, DirtyTracker, Error, GuestRange, Ram};

/// Sees every write through this process's mappings, the kernel's included, and every page that
/// is discarded, with no help from the VMM and no privilege. It needs Linux 6.7.
///
/// It does not see other processes, or devices that write to pinned pages. It tracks base pages
/// under transparent huge pages, but whole pages of hugetlb. It costs page tables for all memory,
/// touched or not, and each round walks them twice.
#[derive(Debug)]
pub struct UserfaultTracker {
    ram: Ram,
    watch: Option<Userfaultfd>,
    untouched: Vec<GuestRange>,
    /// Pages of files that were holes at the last look.
    holes: DirtyPages,
}

/// Closing the userfaultfd lifts the protection.
#[derive(Debug)]
struct Userfaultfd(OwnedFd);

impl UserfaultTracker {
    /// Tracks `ram`, which no other userfaultfd may watch.
    pub fn new(ram: &Ram) -> Self {
        Self {
            ram: ram.clone(),
            watch: None,
            untouched: Vec::new(),
            holes: DirtyPages::new(ram.layout()),
        }
    }

    /// A hole that is punched into a file leaves the write protection in place, and shows only by
    /// the page being `unmapped`. Such pages are dirty, unless they were holes before.
    fn mark_new_holes(&mut self, mut unmapped: DirtyPages, dirty: &mut DirtyPages) {
        self.holes.claim_from(&mut unmapped);
        for (index, run) in unmapped.runs() {
            let region = self.ram.layout[index];
            dirty.mark(region.part(run.clone()));
            // The engine maps the others again by reading them.
            let proven = self.ram.parts[index].absent_runs(run);
            proven.for_each(|hole| self.holes.mark(region.part(hole)));
        }
    }
}

/// The whole pages of `mapping`, the first and last of which it may share with another.
fn pages_of(mapping: &Mapping) -> HostRange {
    mapping.range.align_outward(mapping.page_size).unwrap_or(mapping.range)
}

/// Whether it is private and anonymous.
fn is_anonymous(mapping: &Mapping) -> bool {
    mapping.backing == Backing::Anonymous && !mapping.hugetlb
}

/// Where the guest, which has `mapping` at `start`, sees its part of `run`.
fn in_guest(start: GuestAddress, mapping: &Mapping, run: HostRange) -> Option<GuestRange> {
    let common = Some(mapping.range.intersection(run)).filter(|common| !common.is_empty())?;
    let offset = common.start().0 - mapping.range.start().0;
    Some(GuestRange { start: GuestAddress(start.0 + offset as u64), len: common.len() })
}

impl DirtyTracker for UserfaultTracker {
    fn start(&mut self) -> io::Result<()> {
        /// Untouched runs of fewer pages are read: leaving them unmapped slows each round's scan.
        const LEAST_PAGES: usize = 16;
        self.stop();
        let watch = self.watch.insert(Userfaultfd::new().map_err(|error| {
            let cure = "it needs Linux 6.7 or later, and a seccomp filter that allows it";
            io::Error::new(error.kind(), format!("userfaultfd is not available ({error}): {cure}"))
        })?);
        for (start, mapping) in self.ram.mappings() {
            let pages = pages_of(&mapping);
            watch.register(pages)?;
            // `PAGEMAP_SCAN` must not protect hugetlb pages: before Linux 7.2 it hangs on untouched
            // ones, and skips those that are not of the default size.
            if mapping.hugetlb {
                watch.protect(pages)?;
                continue;
            }
            // Linux 6.12 skips empty entries of existing page tables, and later calls them written.
            protect_all(pages, |run| {
                if is_anonymous(&mapping) && run.pages(PageSize::base()) >= LEAST_PAGES {
                    self.untouched.extend(in_guest(start, &mapping, run));
                }
            })?;
        }
        let renewed = self.ram.parts.iter().map(|part| Arc::new(Memory::renewed(part)));
        self.ram = self.ram.through(renewed.collect());
        self.holes.clear();
        if self.ram.mappings().any(|(_, mapping)| !is_anonymous(&mapping)) {
            for (index, run) in self.ram.untouched_runs() {
                self.holes.mark(self.ram.layout[index].part(run));
            }
        }
        Ok(())
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        let watch = self.watch.as_ref().ok_or_else(|| io::Error::other("it is not started"))?;
        let mappings: Vec<_> = self.ram.mappings().collect();
        let mut unmapped = DirtyPages::new(self.ram.layout());
        // A page is reported once, so it goes to every mapping that has some of it.
        let mark = |set: &mut DirtyPages, run| {
            let parts =
                mappings.iter().filter_map(|(start, mapping)| in_guest(*start, mapping, run));
            parts.for_each(|part| set.mark(part));
        };
        for &(_, mapping) in &mappings {
            let (pages, mut unprotected) = (pages_of(&mapping), Vec::new());
            if mapping.hugetlb {
                find_written(pages, |run| unprotected.push(run))?;
            } else {
                protect_written(pages, |run| mark(dirty, run))?;
            }
            find_unmapped(pages, |run, entry| match entry {
                // Discarded. Before Linux 7.2 it does not count as written if its page table went too.
                Entry::Empty => unprotected.push(run),
                Entry::SwapOrMarker if is_anonymous(&mapping) => {}
                Entry::SwapOrMarker => mark(&mut unmapped, run),
            })?;
            for run in unprotected {
                watch.protect(run)?;
                mark(dirty, run);
            }
        }
        self.mark_new_holes(unmapped, dirty);
        Ok(())
    }

    fn stop(&mut self) {
        (self.watch, self.untouched) = (None, Vec::new());
    }

    fn check_tracks(&self, ram: &Ram) -> Result<(), Error> {
        ram.check_is("the tracker's memory", self.ram.placement())
    }

    fn take_untouched(&mut self) -> Vec<GuestRange> {
        std::mem::take(&mut self.untouched)
    }
}

impl Userfaultfd {
    fn new() -> io::Result<Self> {
        let flags =
            UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        // SAFETY: the descriptor never leaves this type, which uses it to change no byte.
        let faults = unsafe { userfaultfd(flags) }?;
        let features = (UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED).into();
        let mut api = uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
        // SAFETY: the request takes this structure.
        unsafe { ioctl(&faults, Updater::<{ UFFDIO_API as Opcode }, _>::new(&mut api)) }?;
        Ok(Self(faults))
    }

    fn register(&self, pages: HostRange) -> io::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let mut request = uffdio_register { range: range_of(pages), mode, ioctls: 0 };
        // SAFETY: the request takes this structure. In this mode the kernel resolves each fault by
        // itself, so no access blocks or changes.
        let done = unsafe {
            ioctl(&self.0, Updater::<{ UFFDIO_REGISTER as Opcode }, _>::new(&mut request))
        };
        done.map_err(|errno| {
            let cure = "it must be writable, and under no other userfaultfd";
            io::Error::new(errno.kind(), format!("cannot watch {pages} ({errno}): {cure}"))
        })
    }

    fn protect(&self, pages: HostRange) -> io::Result<()> {
        /// `linux-raw-sys` lacks it.
        const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;
        let mut request =
            uffdio_writeprotect { range: range_of(pages), mode: UFFDIO_WRITEPROTECT_MODE_WP };
        // SAFETY: the request takes this structure, and the kernel resolves the faults.
        Ok(unsafe {
            ioctl(&self.0, Updater::<{ UFFDIO_WRITEPROTECT as Opcode }, _>::new(&mut request))
        }?)
    }
}

fn range_of(pages: HostRange) -> uffdio_range {
    uffdio_range { start: pages.start().0 as u64, len: pages.len() as u64 }
}
