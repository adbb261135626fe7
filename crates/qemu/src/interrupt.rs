//! Ctrl-C, for commands that have to clean up.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

/// What a shell reports for a process that SIGINT has ended.
const INTERRUPTED: i32 = 128 + SIGINT;

/// Whether the user has asked this process to stop.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Catches SIGINT, SIGTERM and SIGHUP from now on. A second Ctrl-C ends the process at once.
    pub fn catch() -> io::Result<Self> {
        let interrupt = Self::default();
        flag::register_conditional_shutdown(SIGINT, INTERRUPTED, interrupt.0.clone())?;
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            flag::register(signal, interrupt.0.clone())?;
        }
        Ok(interrupt)
    }

    /// True once a signal has arrived.
    pub fn happened(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl From<Interrupt> for Arc<AtomicBool> {
    fn from(interrupt: Interrupt) -> Self {
        interrupt.0
    }
}
