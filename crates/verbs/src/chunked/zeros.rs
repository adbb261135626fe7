//! Finding and making zeros on several threads, since one is slower than a fast link.

use std::io;
use std::ops::Range;
use std::thread;

use crate::memory::{Memory, map_in_parallel};

/// The bytes that a thread takes at a time. Reading them takes far longer than starting it.
const TASK_LEN: usize = 8 << 20;

/// The threads that share the work on a long range.
#[derive(Clone, Copy)]
pub(super) struct ZeroWorkers(usize);

impl ZeroWorkers {
    pub(super) const ALONE: Self = Self(1);

    /// All processors, for when nothing else moves.
    pub(super) fn all() -> Self {
        Self(thread::available_parallelism().map_or(1, usize::from))
    }

    /// Half of the processors: the others carry the transfer.
    pub(super) fn half() -> Self {
        Self(Self::all().0.div_ceil(2))
    }

    /// The maximal runs of zero pages in `range`, in order.
    pub(super) fn zero_runs(self, memory: &Memory, range: Range<usize>) -> Vec<Range<usize>> {
        let search = |start, len| {
            let mut runs = Vec::new();
            memory.zero_runs(start, len, &mut runs);
            runs
        };
        let mut runs: Vec<_> = self.share(range, search).into_iter().flatten().collect();
        runs.dedup_by(|run, last| (last.end == run.start).then(|| last.end = run.end).is_some());
        runs
    }

    pub(super) fn is_zero(self, memory: &Memory, range: Range<usize>) -> io::Result<bool> {
        // Data mostly shows at once, which is not worth a thread.
        let head = range.len().min(TASK_LEN / 8);
        if !memory.is_zero(range.start, head)? {
            return Ok(false);
        }
        let rest = self.share(range.start + head..range.end, |at, len| memory.is_zero(at, len));
        rest.into_iter().try_fold(true, |all, zero| Ok(all & zero?))
    }

    pub(super) fn clear(self, memory: &Memory, range: Range<usize>) -> io::Result<()> {
        self.share(range, |start, len| memory.clear(start, len)).into_iter().collect()
    }

    /// Gives `work` the start and the length of each share of `range`.
    fn share<T: Send>(
        self,
        range: Range<usize>,
        work: impl Fn(usize, usize) -> T + Sync,
    ) -> Vec<T> {
        if self.0 == 1 || range.len() <= TASK_LEN {
            return vec![work(range.start, range.len())];
        }
        let starts: Vec<_> = range.clone().step_by(TASK_LEN).collect();
        map_in_parallel(&starts, self.0, |&start| work(start, TASK_LEN.min(range.end - start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{PageSize, Pages};

    #[test]
    fn any_number_of_workers_finds_and_clears_the_same() {
        let (page, len) = (PageSize::base().bytes(), 4 * TASK_LEN);
        let memory = Memory::allocate(len, Pages::Plain).unwrap();
        // Data ends one share, begins another, and is absent where a third pair meets.
        let (first, second) = (TASK_LEN, 2 * TASK_LEN + page);
        let expected = [page..first, first + page..second, second + page..len - page];
        for workers in [1, 2, 3, 64].map(ZeroWorkers) {
            for offset in [0, first, second, len - 1] {
                memory.write_at(offset, &[1]).unwrap();
            }
            assert_eq!(workers.zero_runs(&memory, page..len - page), expected);
            assert!(!workers.is_zero(&memory, second + 1..len).unwrap());
            workers.clear(&memory, 1..len - 1).unwrap();
            let zero =
                [1..len - 1, 0..len - 1, 1..len].map(|r| workers.is_zero(&memory, r).unwrap());
            assert_eq!(zero, [true, false, false]);
        }
    }
}
