//! Mappings that we make and own.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::str::FromStr;
use std::{env, io, ptr, slice};

use rustix::fs::{FileType, fstat, fstatfs};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{
    Backing, HostAddr, HostRange, HugePool, Intent, Layout, MemoryError, PageSize, TransparentMode,
    prefault, transparent_page_size,
};

/// Which pages to allocate. Every kind but `Best` is an error if it cannot be had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Pages {
    /// The first of the others that is available and wastes at most an eighth of the length.
    /// The environment variable `PAGEFERRY_PAGES` (`1G`, `2M`, `thp`, `plain`) forces one kind.
    #[default]
    Best,
    /// 1 GiB pages from the hugetlb pool.
    #[strum(to_string = "1G")]
    Huge1G,
    /// 2 MiB pages from the hugetlb pool.
    #[strum(to_string = "2M")]
    Huge2M,
    /// Memory aligned and marked for transparent huge pages, which the kernel gives as it can.
    #[strum(to_string = "thp")]
    Transparent,
    /// Base pages.
    Plain,
}

impl FromStr for Pages {
    type Err = MemoryError;

    fn from_str(text: &str) -> Result<Self, MemoryError> {
        let word = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        match word.as_str() {
            "best" | "auto" => Ok(Self::Best),
            "1g" | "1gb" | "1gib" | "huge1g" => Ok(Self::Huge1G),
            "2m" | "2mb" | "2mib" | "huge2m" => Ok(Self::Huge2M),
            "thp" | "transparent" => Ok(Self::Transparent),
            "plain" | "base" => Ok(Self::Plain),
            "4k" | "4kb" | "4kib" if PageSize::base().bytes() == 4096 => Ok(Self::Plain),
            _ => Err(MemoryError::UnknownPages { text: text.to_owned() }),
        }
    }
}

/// How to map a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileAccess {
    /// Stores reach the file, which must be open for reading and writing.
    Shared,
    /// Stores go to a private copy.
    Private,
    /// No stores.
    ReadOnly,
}

/// Whole pages that are unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapped(HostRange);

impl Mapped {
    const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    fn new(
        len: usize,
        page: PageSize,
        map: impl FnOnce(usize) -> Result<*mut std::ffi::c_void, Errno>,
    ) -> Result<Self, Errno> {
        let len = len.checked_next_multiple_of(page.bytes()).ok_or(Errno::NOMEM)?;
        let start = map(len)?.expose_provenance();
        Ok(Self(HostRange::between(HostAddr(start), HostAddr(start + len))))
    }

    fn anonymous(len: usize, page: PageSize, flags: MapFlags) -> Result<Self, Errno> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        Self::new(len, page, |len| unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, Self::READ_WRITE, MapFlags::PRIVATE | flags)
        })
    }

    fn hugetlb(len: usize, page_size: PageSize) -> Result<Self, MemoryError> {
        let flags = MapFlags::hugetlb_with_size_log2(page_size.bytes().ilog2())
            .ok_or(MemoryError::NoSuchPool { page_size })?;
        Self::anonymous(len, page_size, flags).map_err(|errno| match errno {
            Errno::INVAL | Errno::NOSYS => MemoryError::NoSuchPool { page_size },
            _ => explain_hugetlb(errno, len, page_size),
        })
    }

    fn transparent(len: usize) -> Result<Self, MemoryError> {
        let page = transparent_page_size()
            .filter(|_| TransparentMode::anonymous() != TransparentMode::Never)
            .ok_or(MemoryError::TransparentPagesOff)?;
        let mapped =
            Self::aligned(len, page, MapFlags::empty()).map_err(|errno| refused(errno, len))?;
        mapped.prefer_huge_pages(true).map_err(|_| MemoryError::TransparentPagesOff)?;
        Ok(mapped)
    }

    /// Anonymous memory that starts and ends at a multiple of `page`.
    fn aligned(len: usize, page: PageSize, flags: MapFlags) -> Result<Self, Errno> {
        let mut mapped = Self::anonymous(len.saturating_add(page.bytes()), page, flags)?;
        let whole = mapped.0;
        mapped.0 = whole.align_inward(page).part(0, whole.len() - page.bytes());
        drop(Self(HostRange::between(whole.start(), mapped.0.start())));
        drop(Self(HostRange::between(mapped.0.end(), whole.end())));
        Ok(mapped)
    }

    /// A second mapping, at a multiple of `page`, of `range`, which is in one shared mapping.
    pub(crate) fn alias(range: HostRange, page: PageSize) -> Result<Self, Errno> {
        let place = Self::aligned(range.len(), page, MapFlags::NORESERVE)?;
        let (from, to) = (range.start().as_ptr().cast(), place.0.start().as_ptr().cast());
        // SAFETY: with an old length of 0 nothing is unmapped but `place`, which is ours.
        match unsafe { mm::mremap_fixed(from, 0, range.len(), mm::MremapFlags::MAYMOVE, to) } {
            Ok(_) => Ok(place),
            Err(errno) => {
                // The kernel may have unmapped it, and another thread may have the addresses by now.
                std::mem::forget(place);
                Err(errno)
            }
        }
    }

    pub(crate) fn range(&self) -> HostRange {
        self.0
    }

    fn plain(len: usize) -> Result<Self, MemoryError> {
        let mapped = Self::anonymous(len, PageSize::base(), MapFlags::empty())
            .map_err(|errno| refused(errno, len))?;
        // Only a kernel without transparent huge pages refuses.
        let _ = mapped.prefer_huge_pages(false);
        Ok(mapped)
    }

    fn prefer_huge_pages(&self, huge: bool) -> Result<(), Errno> {
        let advice = if huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: the mapping is ours, and this advice changes no byte.
        unsafe { mm::madvise(self.0.start().as_ptr().cast(), self.0.len(), advice) }
    }

    /// Maps the pages that hold `len` bytes at `offset`, and says where those bytes are.
    pub(crate) fn file(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: FileAccess,
    ) -> Result<(Self, HostRange), MemoryError> {
        if len == 0 {
            return Err(MemoryError::Empty);
        }
        let status = fstat(file).map_err(|errno| refused(errno, len))?;
        let size = status.st_size.cast_unsigned();
        let has_size = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
        if has_size && offset.saturating_add(len as u64) > size {
            return Err(MemoryError::FileTooShort { offset, len, size });
        }
        let huge = (fstatfs(file).ok())
            .filter(|system| i128::from(system.f_type) == i128::from(libc::HUGETLBFS_MAGIC))
            .and_then(|system| PageSize::new(system.f_bsize.try_into().ok()?));
        let page = huge.unwrap_or_else(PageSize::base);
        let lead = usize::try_from(offset).map_or(0, |offset| offset % page.bytes());
        let (rights, flags) = match access {
            FileAccess::Shared => (Self::READ_WRITE, MapFlags::SHARED),
            FileAccess::Private => (Self::READ_WRITE, MapFlags::PRIVATE),
            FileAccess::ReadOnly => (ProtFlags::READ, MapFlags::SHARED),
        };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let mapped = Self::new(len.saturating_add(lead), page, |len| unsafe {
            mm::mmap(ptr::null_mut(), len, rights, flags, file, offset - lead as u64)
        })
        .map_err(|errno| explain_hugetlb(errno, len.saturating_add(lead), page))?;
        let range = mapped.0.part(lead, len);
        Ok((mapped, range))
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the pages are ours, and whatever points into them borrows their owner.
            let _ = unsafe { mm::munmap(self.0.start().as_ptr().cast(), self.0.len()) };
        }
    }
}

fn refused(errno: Errno, len: usize) -> MemoryError {
    MemoryError::Map { len, cause: io::Error::from(errno) }
}

/// Blames the pool of `page_size`, if there is one and it really is too small.
fn explain_hugetlb(errno: Errno, len: usize, page_size: PageSize) -> MemoryError {
    let wanted = len.div_ceil(page_size.bytes());
    match HugePool::of(page_size).map(|pool| pool.available()) {
        Some(available) if errno == Errno::NOMEM && available < wanted => {
            MemoryError::PoolTooSmall { page_size, wanted, available }
        }
        _ => refused(errno, len),
    }
}

/// Private anonymous memory that starts as zeros and is freed on drop.
#[derive(Debug)]
pub struct Allocation {
    mapped: Mapped,
    len: usize,
    pages: Pages,
}

impl Allocation {
    /// Maps `len` bytes. Hugetlb pages are reserved, but no page is faulted in yet.
    pub fn new(len: usize, pages: Pages) -> Result<Self, MemoryError> {
        if len == 0 {
            return Err(MemoryError::Empty);
        }
        match env::var_os("PAGEFERRY_PAGES").filter(|text| pages == Pages::Best && !text.is_empty())
        {
            Some(forced) => (forced.to_string_lossy().parse())
                .and_then(|pages| Self::of_kind(len, pages))
                .map_err(|cause| MemoryError::ForcedByEnvironment(Box::new(cause))),
            None => Self::of_kind(len, pages),
        }
    }

    fn of_kind(len: usize, pages: Pages) -> Result<Self, MemoryError> {
        let mapped = match pages {
            Pages::Best => return Self::best(len),
            Pages::Huge1G => Mapped::hugetlb(len, PageSize::HUGE_1G),
            Pages::Huge2M => Mapped::hugetlb(len, PageSize::HUGE_2M),
            Pages::Transparent => Mapped::transparent(len),
            Pages::Plain => Mapped::plain(len),
        }?;
        Ok(Self { mapped, len, pages })
    }

    fn best(len: usize) -> Result<Self, MemoryError> {
        let fits = |page: PageSize| len.wrapping_neg() % page.bytes() <= len / 8;
        let candidates = [
            (Pages::Huge1G, fits(PageSize::HUGE_1G)),
            (Pages::Huge2M, fits(PageSize::HUGE_2M)),
            (Pages::Transparent, fits(PageSize::HUGE_2M) || len > PageSize::HUGE_2M.bytes()),
        ];
        (candidates.into_iter().filter(|&(_, suits)| suits))
            .find_map(|(pages, _)| Self::of_kind(len, pages).ok())
            .map_or_else(|| Self::of_kind(len, Pages::Plain), Ok)
    }

    /// The kind of page that it got; never [`Pages::Best`].
    pub fn pages(&self) -> Pages {
        self.pages
    }

    /// The bytes asked for.
    pub fn range(&self) -> HostRange {
        self.mapped.0.part(0, self.len)
    }

    /// Gives every page its memory now, on several threads.
    pub fn prefault(&self) -> Result<(), MemoryError> {
        prefault(&self.layout()?, Intent::Write)
    }

    /// Only the kernel knows which file holds hugetlb memory. Of other pages there is nothing to ask.
    pub(crate) fn layout(&self) -> Result<Layout, MemoryError> {
        match self.pages {
            Pages::Huge1G | Pages::Huge2M => Layout::of(self.range()),
            _ => Ok(Layout::of_base_pages(self.range(), Backing::Anonymous)),
        }
    }

    /// The bytes, which nobody else can reach until this becomes a [`Memory`](crate::Memory).
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are mapped, initialised and private, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.range().start().as_ptr(), self.len) }
    }
}
