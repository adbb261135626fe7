//! Finding and making zeros, without touching absent pages that are known to be zero.

use std::io;
use std::ops::Range;
use std::time::Duration;

use super::Memory;
use crate::absent::{Absence, LONG_WAIT, SHORT_WAIT};
use crate::fault::{self, WINDOW_PAGES};
use crate::span::Span;
use crate::{HostRange, PageSize};

impl Memory {
    /// Appends the offsets of the maximal runs of whole base pages in the range that read as zero.
    ///
    /// What cannot be read is not zero: a range out of bounds, and the rest of a mapping from
    /// where it cannot be backed. Sending those bytes reports the error.
    pub fn zero_runs(&self, offset: usize, len: usize, runs: &mut Vec<Range<usize>>) {
        let earlier = runs.len();
        for (at, span) in self.spans(offset, len).into_iter().flatten() {
            let pages = span.clip(span.range().align_inward(PageSize::base()));
            let _unreadable = classify(pages, &mut |stretch, zero| {
                let start = at + (stretch.start().0 - span.range().start().0);
                match runs[earlier..].last_mut() {
                    _ if !zero => {}
                    Some(run) if run.end == start => run.end += stretch.len(),
                    _ => runs.push(start..start + stretch.len()),
                }
                Ok(())
            });
        }
    }

    /// Runs in `range` of absent pages that are known to be zero; short ones between data may be
    /// missed. It touches none. Each probe gives a run, empty where it met data, so the next never
    /// takes long.
    ///
    /// The first proof takes a look at the whole process. This call waits up to 2 s for that, so
    /// hold no lock. The other calls wait 20 ms at most, and read absent pages in the meantime.
    pub fn absent_runs(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        /// A probe is a system call, which costs about as much as sending a page.
        const PROBE_STEP_BYTES: usize = 1 << 20;
        let mut offset = range.start;
        std::iter::from_fn(move || {
            let (_, span) = self.spans(offset, range.end.checked_sub(offset)?)?.next()?;
            let run = offset..offset + absent_len(span, LONG_WAIT);
            let (page, at) = (span.mapping().page_size, span.range().start());
            let step = page.bytes().max(PROBE_STEP_BYTES) - at.offset_in(page);
            offset = if run.is_empty() { offset + step } else { run.end };
            Some(run)
        })
    }

    /// Whether it is known to be all zero, as new memory is, without reading more than a little.
    /// Private hugetlb memory has no such proof, and counts as long as none of its pages is mapped.
    pub fn seems_untouched(&self) -> bool {
        self.spans(0, self.len()).into_iter().flatten().all(|(at, span)| {
            let (range, mapping) = (span.range(), span.mapping());
            if mapping.hugetlb && !mapping.shared {
                return !range.split(mapping.page_size).any(|p| fault::is_resident(p.part(0, 1)));
            }
            let proven = absent_len(span, LONG_WAIT);
            let rest = range.len() - proven;
            rest < Absence::WORTHWHILE_BYTES && self.is_zero(at + proven, rest).unwrap_or(false)
        })
    }

    /// Whether every byte of the range reads as zero.
    pub fn is_zero(&self, offset: usize, len: usize) -> io::Result<bool> {
        let mut all_zero = true;
        let outcome = self.checked_spans(offset, len)?.try_for_each(|(_, span)| {
            classify(span, &mut |_, zero| {
                all_zero = zero;
                // Not a failure, only the way to stop early.
                if zero { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
            })
        });
        if all_zero { outcome.map(|()| true) } else { Ok(false) }
    }

    /// Makes the range read as zeros. Pages that already do are not written, and none is discarded.
    pub fn clear(&self, offset: usize, len: usize) -> io::Result<()> {
        self.check_writable()?;
        self.checked_spans(offset, len)?.try_for_each(|(_, span)| {
            classify(span, &mut |stretch, zero| {
                if !zero {
                    span.clip(stretch).store()?.fill_with_zeros();
                }
                Ok(())
            })
        })
    }
}

fn absent_len(span: Span<'_>, patience: Duration) -> usize {
    let pages = span.range().align_inward(PageSize::base());
    // Looking for a proof is costly at first, so make sure that there is a need.
    let may_be_absent =
        || pages.start() == span.range().start() && !fault::is_resident(pages.part(0, 1));
    (span.absence().filter(|_| span.mapping().readable && !pages.is_empty() && may_be_absent()))
        .map_or(0, |absence| absence.proven_len(pages, patience))
}

/// Cuts `span` at page boundaries into stretches, and tells `visit`, in order, which are zero.
fn classify(
    span: Span<'_>,
    visit: &mut impl FnMut(HostRange, bool) -> io::Result<()>,
) -> io::Result<()> {
    // Proving a hugetlb page zero takes reading all of it, however short the span is.
    let absence = span.absence().filter(|_| span.mapping().readable && !span.mapping().hugetlb);
    let mut pages = [0; WINDOW_PAGES];
    let mut settle = |stretch, proven_zero| {
        if proven_zero { visit(stretch, true) } else { span.clip(stretch).load()?.classify(visit) }
    };
    let mut rest = span.range();
    while let Some(window) = fault::windows(rest).next() {
        rest = rest.part(window.len(), usize::MAX);
        let known =
            absence.and_then(|absence| Some((absence, fault::residency(window, &mut pages)?)));
        let Some((absence, pages)) = known else {
            settle(window, false)?;
            continue;
        };
        for (stretch, resident) in fault::stretches(window, pages) {
            if resident == 1 {
                settle(stretch, false)
            } else {
                absence.classify(stretch, &mut settle)
            }?;
        }
        // After a window without a page, the gap may be a terabyte.
        if !pages.contains(&1) && !rest.is_empty() {
            let gap = rest.part(0, absent_len(span.clip(rest), SHORT_WAIT));
            if !gap.is_empty() {
                settle(gap, true)?;
            }
            rest = rest.part(gap.len(), usize::MAX);
        }
    }
    Ok(())
}
