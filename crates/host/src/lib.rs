//! What `setup`, `run` and `doctor` do to a host. It parses no arguments and prints nothing.

#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod config;
pub mod doctor;
pub mod run;
pub mod setup;
