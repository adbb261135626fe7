//! The parts of the `pageferry` command, as a library for its own tests and fuzzers. Not a stable API.
//!
//! Each subcommand is a module with an `Args` type and a `run` function, listed in [`cli`].

pub mod bench;
pub mod cli;
pub mod demo;
mod doctor;
pub mod exit;
pub mod input;
pub mod interrupt;
mod keygen;
pub mod lab;
mod manual;
pub mod migrate;
pub mod output;
pub mod qmp;
pub mod relay;
mod run;
pub mod security;
pub mod setup;
mod transfer;
