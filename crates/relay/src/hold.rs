//! A second copy of the rule, which flushing the firewall does not remove.
//!
//! The kernel spares a table that has the flag `owner`, and removes it when the process that loaded
//! it ends. Here that is an interactive `nft`, which ends with its input. The relay must not keep
//! that input, or it could still change the firewall after giving up privilege. So a `cat` has it as
//! its standard error, and ends when the relay's pipe to it closes.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};

use crate::rule::nft_command;
use crate::{Rule, StartError};

/// Keeps a [`Rule`] in force through `nft flush ruleset`, until it is dropped or the process ends.
pub struct Hold {
    _keeper: Child,
    /// Some builds of `nft` print a prompt, and a closed pipe would end them.
    _replies: PipeReader,
}

impl Hold {
    /// It needs Linux 5.12 and nftables 1.0.
    pub fn new(rule: &Rule) -> Result<Self, StartError> {
        // The table of a relay that has just died may still be there.
        let table = format!("{}_held_{}", Rule::TABLE, process::id());
        let text = rule.as_table(&table, true);
        let statements = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
        let command = statements.collect::<Vec<_>>().join("; ");

        let ((input, mut commands), (replies, output)) = (io::pipe()?, io::pipe()?);
        // In groups of their own, as Ctrl-C only asks the relay to finish its migrations.
        let _nft = (nft_command().arg("--interactive").process_group(0))
            // It would save its commands in the home folder.
            .env("HOME", "/dev/null")
            .stdin(input)
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .map_err(StartError::NoNft)?;
        writeln!(commands, "{command}\nlist table {table}")?;
        let mut lines = BufReader::new(&replies).lines().map_while(Result::ok);
        match lines.find(|line| line.trim() == "flags owner" || line.contains("Error")) {
            Some(line) if !line.contains("Error") => {}
            complaint => return Err(StartError::NotHeld(complaint.unwrap_or("it ended".into()))),
        }
        drop(lines);
        let mut cat = Command::new("cat");
        cat.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(commands);
        Ok(Self { _keeper: cat.spawn()?, _replies: replies })
    }
}
