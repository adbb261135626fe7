//! The arguments and output of the `pageferry` command, as a library for its own tests. Not a stable API.
//!
//! Each subcommand is a module with an `Args` type and a `run` function, listed in [`cli`].

pub mod bench;
mod check;
pub mod cli;
mod doctor;
mod evacuate;
pub mod exit;
mod keygen;
mod manual;
pub mod migrate;
pub mod output;
pub mod relay;
mod run;
pub mod security;
pub mod setup;
mod transfer;
