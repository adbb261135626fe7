//! What the operator asks of an evacuation.

use std::num::NonZeroU8;
use std::time::Duration;

use pageferry_units::input::Address;
use pageferry_verbs::Security;

/// Which guests go where, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// Names or UUIDs. With none, all running guests.
    pub guests: Vec<String>,
    /// The source's libvirt.
    pub connect: String,
    /// The destination's libvirt.
    pub to: String,
    /// Where the source reaches the destination, if not by the host in `to`.
    pub address: Option<Address>,
    /// That of this host's relay.
    pub security: Security,
    /// Whether guests may go past the relay, in clear text.
    pub insecure: bool,
    /// Whether local disks are copied.
    pub copy_storage: bool,
    /// What to take those disks for of which it cannot be seen.
    pub unknown_disks: Option<Sharing>,
    /// How many guests move at the same time.
    pub at_once: NonZeroU8,
    /// QEMU's downtime limit, in place of each guest's own.
    pub max_downtime: Option<Duration>,
    /// Only check and plan.
    pub dry_run: bool,
}

/// Which hosts see a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Only the source.
    Local,
    /// The destination too.
    Shared,
}
