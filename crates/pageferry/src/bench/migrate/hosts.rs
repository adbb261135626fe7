//! For the ways without QEMU: two copies of the guest's RAM in this process.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pageferry_verbs::memory::{FileAccess, Memory, Pages};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::time::{ClockId, clock_gettime};

use super::ways::{Course, Lap, SEED};
use crate::lab::guest::{PAGE, WORKING_SET_START};
use crate::lab::{Backing, Block, Timing};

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
        let (program, size) =
            (std::fs::read(&machine.qemu)?, machine.ram_size() - WORKING_SET_START);
        course.mix.generate(size, &program, SEED, |offset, bytes| {
            anyhow::Ok(hosts.source.write_at((WORKING_SET_START + offset).try_into()?, bytes)?)
        })?;
        Ok(hosts)
    }

    /// The runs of the source's pages that are not zero.
    pub(super) fn data_runs(&self) -> Vec<Range<usize>> {
        let (mut zeros, len) = (Vec::new(), self.source.len());
        self.source.zero_runs(0, len, &mut zeros);
        let starts = [0].into_iter().chain(zeros.iter().map(|run| run.end));
        let ends = zeros.iter().map(|run| run.start).chain([len]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|run| !run.is_empty()).collect()
    }

    /// Runs `transfer`, and compares the two memories.
    pub(super) fn lap(
        &self,
        transfer: impl FnOnce() -> anyhow::Result<Timing>,
    ) -> anyhow::Result<Lap> {
        const PIECE: usize = 1 << 20;
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        let before = used()?;
        let timing = transfer()?;
        let processor_time = used()? - before;

        let (mut ours, mut theirs, mut differing_pages) = (vec![0; PIECE], vec![0; PIECE], 0);
        for offset in (0..self.source.len()).step_by(PIECE) {
            self.source.read_at(offset, &mut ours)?;
            self.destination.read_at(offset, &mut theirs)?;
            let pages = ours.chunks(PAGE.try_into()?).zip(theirs.chunks(PAGE.try_into()?));
            differing_pages += pages.filter(|(one, other)| one != other).count();
        }
        Ok(Lap { timing, processor_time, differing_pages })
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
