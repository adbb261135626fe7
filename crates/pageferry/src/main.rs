//! The `pageferry` command.

fn main() -> std::process::ExitCode {
    pageferry::cli::main().into()
}
