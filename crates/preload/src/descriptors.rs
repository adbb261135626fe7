//! A NIC's queue pairs take no file descriptors, so programs allow none for ours.

#![deny(unsafe_code)]

use pageferry_verbs::SoftConfig;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::boundary::{Errno, Result, complain_once};

/// For the device's threads, and the least that a program needs itself.
const RESERVED: u64 = 32;
/// The soft limit that programs expect.
const USUAL_LIMIT: u64 = 1024;

/// The descriptors that the device's connections may take.
pub(crate) struct Budget {
    config: SoftConfig,
    limit: u64,
}

impl Budget {
    /// Raises the soft limit to make room for `queue_pairs`, as far as the hard limit allows.
    pub(crate) fn claim(config: SoftConfig, queue_pairs: u32) -> Self {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let [current, limit] = [current, maximum].map(|limit| limit.unwrap_or(u64::MAX));
        let wanted = limit.min(USUAL_LIMIT + config.sockets_for(queue_pairs.into()));
        if wanted > current {
            // If a sandbox refuses, a connection fails later and says why.
            let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
        }
        Self { config, limit }
    }

    /// Refuses a queue pair now that could not be connected later, when its peer would only wait.
    pub(crate) fn admit(&self, queue_pairs: usize) -> Result {
        let (needed, limit) = (RESERVED + self.config.sockets_for(queue_pairs as u64), self.limit);
        if queue_pairs == 1 || needed <= limit {
            return Ok(());
        }
        let message = format!(
            "{queue_pairs} queue pairs need {needed} file descriptors, but the hard limit is \
             {limit}: raise `ulimit -Hn`, or use --lanes 0"
        );
        complain_once("descriptors", message);
        Err(Errno(libc::EMFILE))
    }
}
