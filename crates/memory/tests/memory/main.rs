//! Tests against the running kernel. Old kernels are played by seccomp filters.
#![allow(unsafe_code, reason = "the tests map memory the way a foreign program does")]

mod access;
mod allocation;
mod collapse;
mod host;
mod kernel;
mod layout;
mod mapped;
mod table;
mod zeros;

use pageferry_memory::PageSize;
use proptest::test_runner::{Config, RngSeed};

const MIB: usize = 1 << 20;

fn page() -> usize {
    PageSize::base().bytes()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The value, or `None` after saying what is lacking. In CI nothing may be lacking.
fn need<T>(what: &str, outcome: Result<T, impl std::fmt::Display>) -> Option<T> {
    let complain = |error: &_| {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}: {error}");
        eprintln!("skipped: this test needs {what}: {error}");
    };
    outcome.inspect_err(complain).ok()
}
