#![no_main]

use pageferry_fuzz::{check, sow};

libfuzzer_sys::fuzz_target!(init: sow("input"), |input: &[u8]| check("input", input));
