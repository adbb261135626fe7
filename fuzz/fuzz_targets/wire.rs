#![no_main]

use pageferry_fuzz::{check, sow};

libfuzzer_sys::fuzz_target!(init: sow("wire"), |input: &[u8]| check("wire", input));
