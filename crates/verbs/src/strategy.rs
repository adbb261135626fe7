//! The ways of registering memory, which plans choose and errors name.

use std::fmt;

/// One way of registering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Every page is faulted in and locked, and counts against the memlock limit.
    Pinned,
    /// `ON_DEMAND|HUGETLB`: nothing is locked, and the device tracks whole huge pages.
    OnDemandHuge,
    /// `ON_DEMAND`: nothing is locked, and the device tracks base pages.
    OnDemand,
    /// The soft device's way: the key follows the addresses, and no page is touched.
    Unpinned,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pinned => "pinned",
            Self::OnDemandHuge => "on-demand, hugetlb",
            Self::OnDemand => "on-demand",
            Self::Unpinned => "unpinned",
        })
    }
}
