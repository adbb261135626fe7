//! What a pair of test machines looks like, and the QEMU arguments for it.

use std::path::PathBuf;

use pageferry_verbs::memory::{HugePool, PageSize};
use serde::Serialize;

use super::guest::{Guest, Pattern, WORKING_SET_START};

/// The pages behind a guest's RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display)]
pub enum Backing {
    /// Base pages of a memfd
    #[value(name = "4k", alias = "base")]
    #[serde(rename = "4k")]
    #[strum(to_string = "base pages")]
    Base,
    /// Anonymous memory, with transparent huge pages where the kernel gives them
    #[serde(rename = "thp")]
    #[strum(to_string = "transparent huge pages")]
    Thp,
    /// 2 MiB hugetlb pages
    #[value(name = "2m")]
    #[serde(rename = "2m")]
    #[strum(to_string = "2 MiB hugetlb pages")]
    Huge2M,
    /// 1 GiB hugetlb pages
    #[value(name = "1g")]
    #[serde(rename = "1g")]
    #[strum(to_string = "1 GiB hugetlb pages")]
    Huge1G,
}

impl Backing {
    /// The size of its hugetlb pages, if it has them.
    pub fn huge_page_size(self) -> Option<u64> {
        match self {
            Self::Base | Self::Thp => None,
            Self::Huge2M => Some(2 << 20),
            Self::Huge1G => Some(1 << 30),
        }
    }

    /// Whether the host can back `bytes` in this way now.
    pub fn has_room_for(self, bytes: u64) -> bool {
        self.huge_page_size().is_none_or(|page| {
            let pool = page.try_into().ok().and_then(PageSize::new).and_then(HugePool::of);
            pool.map_or(0, |pool| pool.available()) as u64 >= bytes.div_ceil(page)
        })
    }
}

/// One block of guest RAM.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// In bytes.
    pub size: u64,
    /// Its pages.
    pub backing: Backing,
    /// Whether it is mapped shared.
    pub shared: bool,
}

impl Block {
    /// A block that is shared or private as QEMU has it by default.
    pub fn new(size: u64, backing: Backing) -> Self {
        Self { size, backing, shared: backing != Backing::Thp }
    }
}

/// A virtual PC that runs our guest under QEMU's emulator.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The QEMU to run.
    pub qemu: PathBuf,
    /// Its RAM, in address order. Several blocks become NUMA nodes, and must stay under 3 GiB in all.
    pub blocks: Vec<Block>,
    /// Whether RAM is faulted in before the guest starts.
    pub preallocate: bool,
    /// Bytes of pages that the guest dirties a second.
    pub dirty_rate: u64,
    /// The most memory in which it does so.
    pub working_set: u64,
    /// The order in which it does so.
    pub pattern: Pattern,
    /// The bytes that it rewrites in each of those pages.
    pub write_len: u64,
    /// A guest to run in place of ours: the absolute path of a migration stream, from a PC with one serial port.
    pub saved: Option<PathBuf>,
    /// Further arguments for QEMU.
    pub extra_arguments: Vec<String>,
}

impl Machine {
    /// A machine with one block of RAM and an idle guest.
    pub fn new(qemu: PathBuf, block: Block) -> Self {
        Self {
            qemu,
            blocks: vec![block],
            preallocate: false,
            dirty_rate: 0,
            working_set: u64::MAX,
            pattern: Pattern::Scattered,
            write_len: 4,
            saved: None,
            extra_arguments: Vec::new(),
        }
    }

    /// Its RAM in bytes.
    pub fn ram_size(&self) -> u64 {
        self.blocks.iter().map(|block| block.size).sum()
    }

    /// The program that it runs.
    pub fn guest(&self) -> Guest {
        Guest::new(
            self.dirty_rate,
            self.working_set.min(self.ram_size().saturating_sub(WORKING_SET_START)),
            self.pattern,
            self.write_len,
        )
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        let switch = |on| if on { "on" } else { "off" };
        let guest = match self.saved {
            Some(_) => "-accel tcg,tb-size=64 -serial null",
            None => "-accel tcg,tb-size=8 -bios ./guest",
        };
        let mut line =
            format!("{guest} -nodefaults -no-user-config -display none -m {}B", self.ram_size());
        for (index, Block { size, backing, shared }) in self.blocks.iter().enumerate() {
            let kind = if *backing == Backing::Thp { "ram" } else { "memfd" };
            let (shared, preallocate) = (switch(*shared), switch(self.preallocate));
            line += &format!(
                " -object memory-backend-{kind},id=ram{index},size={size},share={shared},prealloc={preallocate}"
            );
            if let Some(page) = backing.huge_page_size() {
                line += &format!(",hugetlb=on,hugetlbsize={page}");
            }
            line += &match self.blocks.len() {
                1 => " -machine memory-backend=ram0".to_owned(),
                _ => format!(" -numa node,memdev=ram{index}"),
            };
        }
        line.split(' ').map(str::to_owned).chain(self.extra_arguments.iter().cloned()).collect()
    }
}

/// What the kernel says can be allocated without swapping.
pub fn available_memory() -> Option<u64> {
    size_in("/proc/meminfo", "MemAvailable:")
}

/// The size after `label` in a file of `/proc`.
pub(crate) fn size_in(file: &str, label: &str) -> Option<u64> {
    let table = std::fs::read_to_string(file).ok()?;
    pageferry_units::input::size(table.lines().find_map(|line| line.strip_prefix(label))?).ok()
}
