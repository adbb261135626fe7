//! Telling people what happened: a line on standard error for each failure, and one JSON object
//! in the memfd `pageferry-status`, which `pageferry migrate` reads through `/proc`.

#![deny(unsafe_code)]

use std::fmt::Display;
use std::os::fd::OwnedFd;

use pageferry_abi::boundary::complain;
use pageferry_verbs::{Device, Error, Security};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::boundary::Errno;

pub(crate) struct Status {
    device: Device,
    security: &'static str,
    /// `None` where a sandbox forbids memfds; the device works without.
    file: Option<OwnedFd>,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    open_connections: usize,
    /// How many connections so far have had the device's help for QEMU.
    qemu_connections: usize,
    last_error: Option<String>,
    /// The file never shrinks, so that one write replaces all of it.
    file_len: usize,
}

impl Status {
    pub(crate) fn new(device: Device, security: &Security) -> Self {
        let security = match security {
            Security::LoopbackOnly | Security::Insecure => "clear",
            Security::Key(_) => "encrypted",
        };
        let file = memfd_create("pageferry-status", MemfdFlags::CLOEXEC).ok();
        let status = Self { device, security, file, facts: Mutex::default() };
        status.refresh();
        status
    }

    /// A new listener or connection begins, so earlier failures no longer count.
    pub(crate) fn new_attempt(&self) {
        self.update(|facts| facts.last_error = None);
    }

    pub(crate) fn failed(&self, reason: impl Display) {
        complain(&reason);
        self.update(|facts| facts.last_error = Some(reason.to_string()));
    }

    /// Reports `error`, of which an `errno` would say too little.
    pub(crate) fn refused(&self, error: Error) -> Errno {
        self.failed(&error);
        Errno(error.errno())
    }

    /// Counts a connection as open until the result is dropped.
    pub(crate) fn connection_opened(&self) -> impl Drop {
        self.update(|facts| facts.open_connections += 1);
        scopeguard::guard(self, |status| status.update(|facts| facts.open_connections -= 1))
    }

    pub(crate) fn qemu_connected(&self) {
        self.update(|facts| facts.qemu_connections += 1);
    }

    /// Writes the device's counters as they are now.
    pub(crate) fn refresh(&self) {
        self.update(|_| {});
    }

    fn update(&self, change: impl FnOnce(&mut Facts)) {
        let Some(file) = &self.file else { return };
        let mut facts = self.facts.lock();
        change(&mut facts);
        let traffic = self.device.traffic();
        let object = serde_json::json!({
            "device": "soft",
            "security": self.security,
            "payload_bytes": traffic.payload_bytes,
            "wire_bytes": traffic.wire_bytes,
            "zero_bytes": traffic.zero_bytes,
            "compression_saved_bytes": traffic.compression_saved_bytes,
            "unchanged_bytes": traffic.unchanged_bytes,
            "qemu_connections": facts.qemu_connections,
            "open_connections": facts.open_connections,
            "last_error": facts.last_error,
        });
        let mut text = object.to_string().into_bytes();
        facts.file_len = facts.file_len.max(text.len());
        text.resize(facts.file_len, b' ');
        let _ = rustix::io::pwrite(file, &text, 0);
    }
}
