//! Finding runs of zeros on several threads, since one reads memory more slowly than many lanes send it.

use std::ops::Range;
use std::thread;

use crate::memory::Memory;

/// Takes far longer to read than a thread takes to start.
const LEAST_SHARE: usize = 8 << 20;

/// Half of the processors: the others carry the transfer.
pub(super) fn threads() -> usize {
    thread::available_parallelism().map_or(1, |count| count.get().div_ceil(2))
}

/// The maximal runs of zero pages in `range`, in order, found by up to `threads` threads.
pub(super) fn zero_runs(memory: &Memory, range: Range<usize>, threads: usize) -> Vec<Range<usize>> {
    let share = range.len().div_ceil(threads).next_multiple_of(LEAST_SHARE);
    let search = |start: usize| {
        let mut runs = Vec::new();
        memory.zero_runs(start, share.min(range.end - start), &mut runs);
        runs
    };
    if range.len() <= share {
        return search(range.start);
    }
    thread::scope(|scope| {
        let begin = |start| {
            let helper = thread::Builder::new().name("pf-zeros".into());
            (start, helper.spawn_scoped(scope, move || search(start)))
        };
        let helpers: Vec<_> = range.clone().step_by(share).skip(1).map(begin).collect();
        let mut runs = search(range.start);
        for (start, helper) in helpers {
            // A thread that cannot start leaves its share to this one.
            let found = helper.ok().and_then(|helper| helper.join().ok());
            for run in found.unwrap_or_else(|| search(start)) {
                match runs.last_mut() {
                    Some(last) if last.end == run.start => last.end = run.end,
                    _ => runs.push(run),
                }
            }
        }
        runs
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{PageSize, Pages};

    #[test]
    fn any_number_of_threads_finds_the_same_runs() {
        let (page, len) = (PageSize::base().bytes(), 4 * LEAST_SHARE);
        let memory = Memory::allocate(len, Pages::Plain).unwrap();
        // Data ends one share, begins another, and is absent where a third pair meets.
        let (first, second) = (LEAST_SHARE, 2 * LEAST_SHARE + page);
        for offset in [first, second] {
            memory.write_at(offset, &[1]).unwrap();
        }
        let expected = [page..first, first + page..second, second + page..len - page];
        for threads in [1, 2, 3, 4, 64] {
            assert_eq!(zero_runs(&memory, page..len - page, threads), expected, "{threads}");
        }
    }
}
