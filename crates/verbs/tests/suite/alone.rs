//! A process for one test alone.

use std::process::Command;
use std::{env, thread};

/// Runs the calling test again in a process of its own, and returns true there.
pub(crate) fn runs_alone() -> bool {
    const MARK: &str = "PAGEFERRY_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = again.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    false
}
