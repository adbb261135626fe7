//! Sizes, rates, times and addresses, as people type them and as they read them.

pub mod human;
pub mod input;
