//! Giving new shared memory huge pages just before it is filled.
//!
//! Linux by default ignores `MADV_HUGEPAGE` on a memfd, and faulting base pages in costs three times
//! as much as receiving their bytes. `MADV_COLLAPSE` works unless the host's setting is `deny`.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, Advice};

use crate::allocation::Mapped;
use crate::fault::{is_memfd, populate};
use crate::holes::collapsing_keeps_data_visible;
use crate::span::Span;
use crate::{HostAddr, HostRange, Intent, Mapping, PageSize, maps, transparent_page_size};

/// A write must be this fraction of a huge page to get one, so that sparse memory stays sparse.
const MIN_FRACTION: usize = 8;

/// The huge pages that one mapping can get.
pub(crate) struct Collapser {
    /// The part of the mapping that holds whole huge pages of its file.
    mapping: Mapping,
    /// The same bytes at a multiple of `huge`, as the kernel wants them. A memfd is seldom mapped so.
    alias: Mapped,
    huge: PageSize,
    /// For each huge page. Whoever is about to write to one waits while it is made.
    made: Box<[Once]>,
    is_stopped: AtomicBool,
}

impl Collapser {
    /// `None` unless the program has asked for huge pages there, and the kernel would give none.
    pub(crate) fn for_span(span: Span<'_>) -> Option<Self> {
        let mapping = *span.mapping();
        // Any other file may have a size limit, towards which a huge page's zeros would count.
        if !(mapping.shared && mapping.writable && is_memfd(&mapping)) {
            return None;
        }
        let [usage] = &maps::read("/proc/self/smaps", span.range()).ok()?[..] else { return None };
        let is_wanted = usage.flags.iter().any(|flag| flag == "hg");
        let has_userfault = usage.flags.iter().any(|flag| flag.starts_with('u'));
        if !is_wanted
            || usage.transparent_eligible
            || has_userfault
            || !collapsing_keeps_data_visible(usage)
        {
            return None;
        }
        let (huge, (_, position)) = (transparent_page_size()?, mapping.clip(span.range()).file()?);
        let lead = usize::try_from(position).ok()?.wrapping_neg() % huge.bytes();
        let count = span.range().len().checked_sub(lead)? / huge.bytes();
        let mapping = mapping.clip(span.range().part(lead, count * huge.bytes()));
        let alias = Mapped::alias(mapping.range, huge).ok()?;
        let made = (0..count).map(|_| Once::new()).collect();
        Some(Self { mapping, alias, huge, made, is_stopped: AtomicBool::new(false) })
    }

    /// Makes and maps the huge pages under `range`, if that is long enough. It changes no byte.
    pub(crate) fn prepare(&self, range: HostRange) {
        let (whole, huge) = (self.mapping.range, self.huge.bytes());
        let range = range.intersection(whole);
        if range.len() < huge / MIN_FRACTION || self.is_stopped.load(Relaxed) {
            return;
        }
        let offset = |address: HostAddr| address.0 - whole.start().0;
        for index in offset(range.start()) / huge..offset(range.end()).div_ceil(huge) {
            self.made[index].call_once(|| self.collapse(index * huge));
        }
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    fn collapse(&self, offset: usize) {
        let [page, alias] = [self.mapping.range, self.alias.range()]
            .map(|whole| whole.part(offset, self.huge.bytes()));
        // The kernel collapses nothing that is all a hole.
        if populate(&self.mapping, page.part(0, 1), Intent::Read).is_err() {
            return self.stop();
        }
        let start = alias.start().as_ptr().cast();
        // SAFETY: the alias is ours, and collapsing changes no byte.
        if unsafe { libc::madvise(start, alias.len(), libc::MADV_COLLAPSE) } != 0 {
            // Only a busy page is no reason to give up. A search for free memory is slow to fail.
            if std::io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN) {
                self.stop();
            }
            return;
        }
        // SAFETY: the alias is ours and shared, so the file keeps the bytes. Left mapped there,
        // they would count twice as resident.
        let _ = unsafe { mm::madvise(start, alias.len(), Advice::LinuxDontNeed) };
        // A fault for reading maps many pages, and a memfd's are then writable too.
        let _only_slower = populate(&self.mapping, page, Intent::Read);
    }
}
