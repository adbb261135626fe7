//! Writes through this process's page tables, from userfaultfd's asynchronous write protection.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;

use pageferry_verbs::memory::{Backing, HostRange, PageSize, protect_all, protect_written};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use vm_memory::GuestAddress;

use crate::{DirtyPages, DirtyTracker, GuestRange, Ram};

// From <linux/userfaultfd.h>. Each structure is an array of 64-bit fields.
const USER_MODE_ONLY: u32 = 1;
const API: usize = 0xaa;
const FEATURE_WP_UNPOPULATED: usize = 1 << 13;
const FEATURE_WP_ASYNC: usize = 1 << 15;
const REGISTER_MODE_WP: usize = 2;
const UFFDIO_API: Opcode = opcode::read_write::<[usize; 3]>(0xaa, 0x3f);
const UFFDIO_REGISTER: Opcode = opcode::read_write::<[usize; 4]>(0xaa, 0);

/// Sees every write through this process's mappings, the kernel's included, with no help from
/// the VMM and no privilege. It needs Linux 6.7.
///
/// It does not see other processes, or devices that write to pinned pages. It tracks base pages
/// under transparent huge pages, but whole pages of hugetlb. It costs page tables for all memory,
/// touched or not, and each round walks them.
#[derive(Debug)]
pub struct UserfaultTracker {
    ram: Ram,
    watch: Option<Watch>,
    untouched: Vec<GuestRange>,
}

/// Closing the userfaultfd lifts the protection.
#[derive(Debug)]
struct Watch(OwnedFd);

impl UserfaultTracker {
    /// Tracks `ram`, which no other userfaultfd may watch.
    pub fn new(ram: &Ram) -> Self {
        Self { ram: ram.clone(), watch: None, untouched: Vec::new() }
    }
}

/// Bytes of the guest that are consecutive on the host too.
struct Piece {
    bytes: HostRange,
    start: GuestAddress,
    /// The whole pages around `bytes`, which it may share with another piece.
    pages: HostRange,
    /// Whether it is private and anonymous.
    is_plain: bool,
}

impl Piece {
    fn all(ram: &Ram) -> Vec<Self> {
        let mut pieces = Vec::new();
        for (region, part) in ram.layout.iter().zip(&ram.parts) {
            let mut start = region.start;
            for mapping in part.layout().mappings() {
                let bytes = mapping.range;
                let pages = bytes.align_outward(mapping.page_size).unwrap_or(bytes);
                let is_plain = mapping.backing == Backing::Anonymous && !mapping.hugetlb;
                pieces.push(Self { bytes, start, pages, is_plain });
                start = GuestAddress(start.0.saturating_add(bytes.len() as u64));
            }
        }
        pieces
    }

    /// Where the guest sees this piece's part of `run`.
    fn in_guest(&self, run: HostRange) -> Option<GuestRange> {
        let common = Some(self.bytes.intersection(run)).filter(|common| !common.is_empty())?;
        let offset = common.start().0 - self.bytes.start().0;
        Some(GuestRange { start: GuestAddress(self.start.0 + offset as u64), len: common.len() })
    }
}

impl DirtyTracker for UserfaultTracker {
    fn start(&mut self) -> io::Result<()> {
        /// Shorter runs are not worth remembering.
        const LEAST_PAGES: usize = 16;
        self.stop();
        let watch = self.watch.insert(Watch::new().map_err(|error| {
            let cure = "it needs Linux 6.7 or later, and a seccomp filter that allows it";
            io::Error::new(error.kind(), format!("userfaultfd is not available ({error}): {cure}"))
        })?);
        for piece in Piece::all(&self.ram) {
            watch.register(piece.pages)?;
            // Linux 6.12 skips empty entries of existing page tables, and later calls them written.
            protect_all(piece.pages, |run| {
                if piece.is_plain && run.pages(PageSize::base()) >= LEAST_PAGES {
                    self.untouched.extend(piece.in_guest(run));
                }
            })?;
        }
        Ok(())
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        self.watch.as_ref().ok_or_else(|| io::Error::other("it is not started"))?;
        let pieces = Piece::all(&self.ram);
        // A write is reported once, so it goes to every piece on its page.
        let mut mark = |run| {
            pieces.iter().filter_map(|piece| piece.in_guest(run)).for_each(|at| dirty.mark(at));
        };
        pieces.iter().try_for_each(|piece| protect_written(piece.pages, &mut mark))
    }

    fn stop(&mut self) {
        (self.watch, self.untouched) = (None, Vec::new());
    }

    fn take_untouched(&mut self) -> Vec<GuestRange> {
        std::mem::take(&mut self.untouched)
    }
}

impl Watch {
    fn new() -> io::Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: the descriptor never leaves this type, which uses it to change no byte.
        let faults = unsafe { userfaultfd(flags) }?;
        let mut api = [API, FEATURE_WP_ASYNC | FEATURE_WP_UNPOPULATED, 0];
        // SAFETY: the array is `struct uffdio_api`.
        unsafe { ioctl(&faults, Updater::<UFFDIO_API, _>::new(&mut api)) }?;
        Ok(Self(faults))
    }

    fn register(&self, pages: HostRange) -> io::Result<()> {
        let mut request = [pages.start().0, pages.len(), REGISTER_MODE_WP, 0];
        // SAFETY: the array is `struct uffdio_register`. In this mode the kernel resolves each
        // fault by itself, so no access blocks or changes.
        unsafe { ioctl(&self.0, Updater::<UFFDIO_REGISTER, _>::new(&mut request)) }.map_err(
            |errno| {
                let cure = "it must be writable, and under no other userfaultfd";
                io::Error::new(errno.kind(), format!("cannot watch {pages} ({errno}): {cure}"))
            },
        )
    }
}
