//! The parts of the `pageferry` command, as a library for its own tests and fuzzers. Not a stable API.
//!
//! Each subcommand is a module with an `Args` type and a `run` function, listed in [`cli`].

pub mod bench;
pub mod cli;
pub mod demo;
pub mod doctor;
pub mod exit;
pub mod input;
pub mod interrupt;
pub mod keygen;
pub mod lab;
pub mod manual;
pub mod migrate;
pub mod output;
pub mod qmp;
pub mod run;
pub mod security;
pub mod setup;
pub mod transfer;
