//! The text of `/proc/PID/maps` and `/proc/PID/smaps`, and the files that it names.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, fstat, open};

use crate::{Backing, FileId, HostAddr, HostRange, Mapping, PageSize};

/// A whole mapping and what is in it right now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MappingUsage {
    /// The mapping.
    pub mapping: Mapping,
    /// The file's path, a label such as `[heap]`, or nothing.
    pub name: PathBuf,
    /// Bytes that have a page, hugetlb included.
    pub resident_bytes: usize,
    /// Bytes in transparent huge pages.
    pub transparent_bytes: usize,
    /// Bytes in swap.
    pub swapped_bytes: usize,
    /// Whether the kernel may use transparent huge pages here.
    pub transparent_eligible: bool,
    /// The two-letter codes of the `VmFlags` line.
    pub flags: Vec<String>,
}

impl MappingUsage {
    fn take_field(&mut self, line: &[u8]) -> Option<()> {
        let (key, value) = str::from_utf8(line).ok()?.split_once(':')?;
        let add = |total: &mut usize| *total = total.saturating_add(kibibytes(value).unwrap_or(0));
        match key {
            "KernelPageSize" => {
                let size = PageSize::new(kibibytes(value)?)?;
                self.mapping.set_page_size(size, self.name.as_os_str().as_bytes());
            }
            "Rss" | "Shared_Hugetlb" | "Private_Hugetlb" => add(&mut self.resident_bytes),
            "AnonHugePages" | "ShmemPmdMapped" | "FilePmdMapped" => {
                add(&mut self.transparent_bytes);
            }
            "Swap" => add(&mut self.swapped_bytes),
            "THPeligible" => self.transparent_eligible = value.trim() == "1",
            "VmFlags" => self.flags = value.split_whitespace().map(str::to_owned).collect(),
            _ => {}
        }
        Some(())
    }
}

/// The bytes in a value such as `  12 kB`.
pub(crate) fn kibibytes(value: &str) -> Option<usize> {
    value.trim().strip_suffix("kB")?.trim_end().parse::<usize>().ok()?.checked_mul(1024)
}

/// Parses a copy of `smaps` or `maps`, skipping lines that it does not understand.
pub fn parse_smaps(text: &[u8]) -> Vec<MappingUsage> {
    let everything = HostRange::between(HostAddr(0), HostAddr(usize::MAX));
    parse(text, everything).unwrap_or_default()
}

/// The mappings that overlap `range`, uncut, from the `maps` or `smaps` at `path`.
pub(crate) fn read(path: &str, range: HostRange) -> io::Result<Vec<MappingUsage>> {
    parse(BufReader::with_capacity(1024, File::open(path)?), range)
}

/// Reads no further than it must, because the kernel works for every line that it prints.
fn parse(mut input: impl BufRead, range: HostRange) -> io::Result<Vec<MappingUsage>> {
    let (mut found, mut line) = (Vec::<MappingUsage>::new(), Vec::new());
    while input.read_until(b'\n', &mut line)? > 0 {
        match (parse_range(&line), found.last_mut()) {
            (Some(next), _) if next.start() >= range.end() => break,
            (Some(next), _) if next.overlaps(range) => found.extend(parse_heading(&line)),
            (None, Some(usage)) => {
                usage.take_field(&line);
                // The flags come last, and the next mapping may be costly to print.
                if !usage.flags.is_empty() && usage.mapping.range.end() >= range.end() {
                    break;
                }
            }
            _ => {}
        }
        line.clear();
    }
    Ok(found)
}

fn parse_range(line: &[u8]) -> Option<HostRange> {
    let word = line.split(|&byte| byte == b' ').next()?;
    let (start, end) = str::from_utf8(word).ok()?.split_once('-')?;
    let address = |hex| usize::from_str_radix(hex, 16).ok().map(HostAddr);
    Some(HostRange::between(address(start)?, address(end)?))
}

/// Parses `start-end rwxp offset major:minor inode   name`.
fn parse_heading(line: &[u8]) -> Option<MappingUsage> {
    let range = parse_range(line)?;
    let mut words = line.strip_suffix(b"\n").unwrap_or(line).splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(words.next()?).ok();
    let (_, rights, offset, device, inode) = (word()?, word()?, word()?, word()?, word()?);
    let (major, minor) = device.split_once(':')?;
    let mapping = Mapping {
        range,
        page_size: PageSize::base(),
        hugetlb: false,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        shared: rights.contains('s'),
        backing: Backing::new(
            u32::from_str_radix(major, 16).ok()?,
            u32::from_str_radix(minor, 16).ok()?,
            inode.parse().ok()?,
            u64::from_str_radix(offset, 16).ok()?,
        ),
    };
    Some(MappingUsage {
        mapping,
        name: OsStr::from_bytes(words.next().unwrap_or_default().trim_ascii_start()).into(),
        resident_bytes: 0,
        transparent_bytes: 0,
        swapped_bytes: 0,
        transparent_eligible: false,
        flags: Vec::new(),
    })
}

fn leads_to(link: &Path, usage: &MappingUsage) -> bool {
    fs::read_link(link).is_ok_and(|target| target == usage.name)
}

pub(crate) fn link_to(handle: &OwnedFd) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

/// An `O_PATH` descriptor of the regular file that is mapped. Opening and closing one has no
/// effect on a file, whatever it turns out to be.
pub(crate) fn handle_behind(usage: &MappingUsage) -> Option<OwnedFd> {
    let ((id, _), range) = (usage.mapping.file()?, usage.mapping.range);
    // This link works only with privilege, and a memfd has no path, so look among the
    // program's descriptors too.
    let link = format!("/proc/self/map_files/{:x}-{:x}", range.start().0, range.end().0);
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut candidates = [PathBuf::from(link), usage.name.clone()]
        .into_iter()
        .chain(descriptors.map(|entry| entry.path()).filter(|path| leads_to(path, usage)));
    candidates.find_map(|path| {
        let handle = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let status = fstat(&handle).ok()?;
        // The name matters too: System V segments number their inodes apart from memfds.
        let is_it = FileId { device: status.st_dev, inode: status.st_ino } == id
            && leads_to(&link_to(&handle), usage)
            && FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        is_it.then_some(handle)
    })
}
