#![no_main]

use pageferry_fuzz::{check, sow};

libfuzzer_sys::fuzz_target!(init: sow("files"), |input: &[u8]| check("files", input));
