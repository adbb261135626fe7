#![no_main]

use pageferry_fuzz::{check, sow};

libfuzzer_sys::fuzz_target!(init: sow("messages"), |input: &[u8]| check("messages", input));
