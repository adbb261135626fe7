//! For the ways without QEMU: two copies of the guest's RAM in this process.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use pageferry_verbs::memory::{FileAccess, Memory, Pages};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::course::Course;
use super::heat::{Lap, Track};
use crate::{Backing, Block, Timing};

const PIECE: usize = 1 << 20;

/// Memory of the same kind and content as QEMU gets.
pub(super) struct Hosts {
    pub source: Arc<Memory>,
    pub destination: Arc<Memory>,
}

impl Hosts {
    pub(super) fn new(course: &Course) -> anyhow::Result<Self> {
        let machine = &course.machine;
        let new = || -> anyhow::Result<_> {
            let memory = allocate(machine.blocks[0])?;
            machine.preallocate.then(|| memory.prefault()).transpose()?;
            Ok(Arc::new(memory))
        };
        let hosts = Self { source: new()?, destination: new()? };
        course.content.pour(machine.ram_size(), |offset, bytes| {
            hosts.source.write_at(offset.try_into().map_err(io::Error::other)?, bytes)
        })?;
        Ok(hosts)
    }

    /// The source's pages that are not zero, in pieces that threads can share evenly.
    pub(super) fn data_pieces(&self) -> Vec<Range<usize>> {
        let (mut zeros, len) = (Vec::new(), self.source.len());
        self.source.zero_runs(0, len, &mut zeros);
        let starts = [0].into_iter().chain(zeros.iter().map(|run| run.end));
        let ends = zeros.iter().map(|run| run.start).chain([len]);
        let cut = |(start, end): (usize, usize)| {
            (start..end).step_by(PIECE).map(move |at| at..end.min(at + PIECE))
        };
        starts.zip(ends).flat_map(cut).collect()
    }

    /// Runs `transfer`, and compares the two memories.
    pub(super) fn lap(
        &self,
        track: Track<'_>,
        transfer: impl FnOnce() -> anyhow::Result<Timing>,
    ) -> anyhow::Result<Lap> {
        let compare = track.compare;
        let timing = track.run(transfer)?;
        let ram_identical = compare.then(|| self.are_identical()).transpose()?;
        Ok(Lap { timing, ram_identical, ..Lap::default() })
    }

    fn are_identical(&self) -> io::Result<bool> {
        let (mut ours, mut theirs) = (vec![0; PIECE], vec![0; PIECE]);
        for offset in (0..self.source.len()).step_by(PIECE) {
            self.source.read_at(offset, &mut ours)?;
            self.destination.read_at(offset, &mut theirs)?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn allocate(Block { size, backing, .. }: Block) -> anyhow::Result<Memory> {
    let flags = match backing {
        Backing::Thp => {
            let memory = Memory::allocate(size.try_into()?, Pages::Transparent);
            // Where they are switched off, QEMU gets base pages too.
            return memory.or_else(|_| Ok(Memory::allocate(size.try_into()?, Pages::Plain)?));
        }
        Backing::Base => MemfdFlags::empty(),
        Backing::Huge2M => MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB,
        Backing::Huge1G => MemfdFlags::HUGETLB | MemfdFlags::HUGE_1GB,
    };
    let file = memfd_create("guest", flags | MemfdFlags::CLOEXEC)?;
    ftruncate(&file, size)?;
    Ok(Memory::map_file(&file, 0, size.try_into()?, FileAccess::Shared)?)
}
