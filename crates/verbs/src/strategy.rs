//! The ways of registering memory, which plans choose and errors name.

/// One way of registering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Strategy {
    /// Every page is faulted in and locked, and counts against the memlock limit.
    Pinned,
    /// `ON_DEMAND|HUGETLB`: nothing is locked, and the device tracks whole huge pages.
    #[strum(to_string = "on-demand, hugetlb")]
    OnDemandHuge,
    /// `ON_DEMAND`: nothing is locked, and the device tracks base pages.
    OnDemand,
    /// The soft device's way: the key follows the addresses, and no page is touched.
    Unpinned,
}
