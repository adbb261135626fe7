//! The `pageferry` command: its arguments and its output. [`cli`] lists the subcommands.

mod bench;
mod check;
mod cli;
mod evacuate;
mod exit;
mod manual;
mod migrate;
mod output;
mod relay;
mod run;
mod security;
mod setup;
mod transfer;

fn main() -> std::process::ExitCode {
    (cli::main() as u8).into()
}
