//! `pageferry send` and `pageferry receive`: a memory file, moved by the migration engine.

mod common;
pub(crate) mod receive;
pub(crate) mod send;
