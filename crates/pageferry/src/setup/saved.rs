//! Reading the options that a settings file stands for.

use std::ffi::OsString;

use anyhow::anyhow;

/// `words` as the arguments of `pageferry SUBCOMMAND`. An error has no advice for a command line.
pub(super) fn parse<T: clap::Args>(
    subcommand: &'static str,
    words: impl IntoIterator<Item: Into<OsString> + Clone>,
) -> anyhow::Result<T> {
    let command = clap::Command::new(subcommand).no_binary_name(true).disable_help_flag(true);
    let matches = T::augment_args(command).try_get_matches_from(words);
    matches.and_then(|it| T::from_arg_matches(&it)).map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
        anyhow!("{cause}; its settings are the options in `pageferry {subcommand} --help`")
    })
}
