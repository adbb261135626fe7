//! What a region got, and why.

use std::fmt;

use pageferry_memory::PageSize;

use super::plan::Policy;
use crate::error::list;
use crate::{Access, DeviceAttributes, Refusal, Strategy};

/// How a region was registered.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{strategy} ({reason})")]
pub struct Registration {
    /// The way that worked.
    pub strategy: Strategy,
    /// Why it was that one.
    pub reason: Reason,
}

/// Why a region got its strategy.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Reason {
    /// It comes first under this policy.
    #[display("the first choice of the policy {_0}")]
    FirstChoice(Policy),
    /// The caller asked for [`Access::ON_DEMAND`].
    #[display("as the caller asked")]
    Asked,
    /// The soft device never pins.
    #[display("the soft device pins nothing")]
    NothingToPin,
    /// The policy prefers paging on demand, which the device cannot do for this access.
    #[display("the device cannot page this access on demand")]
    NoOnDemand,
    /// The device refused these first.
    #[display("{}", list(_0))]
    Fallback(Vec<Refusal>),
}

/// Everything about a region's registration, from [`Region::report`](crate::Region::report).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionReport {
    /// The flags that the device was given.
    pub access: Access,
    /// The bytes that one entry of its translation table covers. On a NIC this is the largest
    /// size that the memory and the device allow; the kernel does not tell what it chose.
    pub page_size: PageSize,
    /// The entries of that table.
    pub entries: usize,
    /// The strategy, and why.
    pub registration: Registration,
}

impl DeviceAttributes {
    /// What one entry of its translation table covers, at best, in memory of such `pages`.
    pub fn entry_size(&self, pages: PageSize) -> PageSize {
        entry_size(pages, 0, self.page_sizes)
    }
}

/// The largest of the `supported` sizes that fits in one of `pages`, and at which addresses that
/// were moved by `shift` still line up.
pub(crate) fn entry_size(pages: PageSize, shift: u64, supported: u64) -> PageSize {
    let order = (pages.bytes() as u64 | shift).trailing_zeros();
    let usable = supported & (u64::MAX >> (u64::BITS - 1 - order));
    let largest = usable.checked_ilog2().and_then(|order| PageSize::new(1 << order));
    largest.unwrap_or_else(PageSize::base)
}

impl fmt::Display for RegionReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { access, page_size, entries, registration } = self;
        write!(f, "{registration}; {entries} x {page_size}; access ")?;
        if access.is_empty() {
            f.write_str("local read")
        } else {
            bitflags::parser::to_writer(access, f)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_as_large_as_memory_device_and_address_allow() {
        let (base, huge) = (PageSize::base(), PageSize::new(512 << 20).unwrap());
        let three_sizes = (base.bytes() | 2 << 20 | 1 << 30) as u64;
        assert_eq!(entry_size(huge, 0, u64::MAX), huge);
        assert_eq!(entry_size(huge, 0, three_sizes), PageSize::HUGE_2M);
        assert_eq!(entry_size(huge, (2_u64 << 20).wrapping_neg(), u64::MAX), PageSize::HUGE_2M);
        assert_eq!(entry_size(huge, base.bytes() as u64, u64::MAX), base);
        assert_eq!(entry_size(huge, 0, 0), base);
    }
}
