//! The `nic` device against a scripted stand-in for libibverbs: what no device here can show.
#![allow(unsafe_code)]

#[path = "../suite/alone.rs"]
mod alone;
mod fallback;
mod release;
mod stand_in;
mod tuned;

const MIB: usize = 1 << 20;

/// A prerequisite that is missing skips the test, except in CI.
fn need<T>(what: &str, outcome: Result<T, impl std::fmt::Display>) -> Option<T> {
    let skip = |error: &_| {
        assert!(std::env::var_os("CI").is_none(), "needs {what}: {error}");
        eprintln!("skipped, for want of {what}: {error}");
    };
    outcome.inspect_err(skip).ok()
}
