//! When to tell the peer about posted receives.
//!
//! A credit rides along with the next request if it can, as a packet of its own wakes a thread at
//! the peer. It goes alone only when the peer is, or soon will be, waiting for it.

/// Credits worth a packet of their own while the peer streams Sends.
const CREDITS_IN_PACKET: u32 = 8;
/// Receives announced without delay after the peer had to ask.
const EAGER_RECEIVES: u32 = 64;

/// The receiver's account of credits.
#[derive(Debug, Default)]
pub struct Grants {
    unannounced: u32,
    /// Announced, and not yet used by the peer.
    unused: u32,
    eager: u32,
}

impl Grants {
    /// `count` receives were posted.
    pub fn post(&mut self, count: u32) {
        self.unannounced += count;
        self.eager = self.eager.saturating_sub(1);
    }

    /// A Send of the peer used up a receive.
    pub fn consume(&mut self) {
        self.unused = self.unused.saturating_sub(1);
    }

    /// The peer has a Send waiting.
    pub fn want(&mut self) {
        self.eager = EAGER_RECEIVES;
    }

    /// Whether credits should go out now, even alone.
    pub fn are_due(&self) -> bool {
        self.unannounced > 0
            && (self.eager > 0 || self.unannounced >= CREDITS_IN_PACKET.max(self.unused))
    }

    /// The credits to announce, if there are any.
    pub fn announce(&mut self) -> Option<u32> {
        let count = std::mem::take(&mut self.unannounced);
        self.unused += count;
        (count > 0).then_some(count)
    }
}

/// The sender's account of credits.
#[derive(Debug, Default)]
pub struct Credits {
    left: u32,
    asked: bool,
}

/// Whether a Send may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spend {
    /// Yes.
    Granted,
    /// No, and the peer must be told with [`Control::Want`](crate::Control::Want).
    Ask,
    /// No, and the peer knows.
    Wait,
}

impl Credits {
    /// The count that lifts the need for credits.
    pub const UNLIMITED: u32 = u32::MAX;

    /// The peer announced `count` receives.
    pub fn add(&mut self, count: u32) {
        self.left = self.left.saturating_add(count);
        self.asked &= count == 0;
    }

    /// Whether the peer has lifted the need for credits.
    pub fn are_unlimited(&self) -> bool {
        self.left == Self::UNLIMITED
    }

    /// Takes a credit for one Send.
    pub fn spend(&mut self) -> Spend {
        match self.left {
            0 if std::mem::replace(&mut self.asked, true) => return Spend::Wait,
            0 => return Spend::Ask,
            Self::UNLIMITED => {}
            _ => self.left -= 1,
        }
        Spend::Granted
    }
}
