//! What was changed, and what is left to do.

use std::fmt;

use anyhow::Context;
use pageferry_qemu::virsh::Virsh;
use pageferry_qemu::xml::Definition;
use serde::Serialize;

/// What was changed, and what is left to do.
#[derive(Debug, Serialize)]
pub struct Report {
    pub(super) dry_run: bool,
    pub(super) changes: Vec<Change>,
    pub(super) left_to_do: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Change {
    /// `create`, `update`, `remove`, `redefine`, `start` or `stop`.
    pub action: &'static str,
    /// A path, or the name of a guest, a service or a table.
    pub subject: String,
    pub detail: String,
}

impl Report {
    /// An empty one.
    pub fn new(dry_run: bool) -> Self {
        Self { dry_run, changes: Vec::new(), left_to_do: Vec::new() }
    }

    /// Whether it lists a change.
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Makes a change, unless this is a dry run, and records it.
    pub(super) fn change(
        &mut self,
        action: &'static str,
        subject: impl fmt::Display,
        detail: &str,
        make: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if !self.dry_run {
            make().with_context(|| format!("cannot {action} {subject}"))?;
        }
        self.changes.push(Change { action, subject: subject.to_string(), detail: detail.into() });
        Ok(())
    }

    /// Makes the next start of `guest` use `emulator`. Our `hard_limit` goes with the wrapper.
    pub(super) fn set_emulator(
        &mut self,
        guest: &Definition,
        emulator: &str,
    ) -> anyhow::Result<()> {
        let detail = format!("<emulator> {} becomes {emulator}", guest.emulator);
        self.change("redefine", &guest.name, &detail, || {
            Virsh::local().define(&guest.rewritten(emulator, false))
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.changes.is_empty(), self.dry_run) {
            (true, _) => "Nothing to change.\n",
            (false, true) => "Without --dry-run, this would:\n",
            (false, false) => "Changes:\n",
        })?;
        for Change { action, subject, detail } in &self.changes {
            let joint = if detail.is_empty() { "" } else { ": " };
            writeln!(f, "  {action:8} {subject}{joint}{detail}")?;
        }
        if !self.left_to_do.is_empty() {
            f.write_str("\nLeft to do:\n")?;
        }
        self.left_to_do
            .iter()
            .try_for_each(|step| writeln!(f, "- {}", step.replace('\n', "\n    ")))
    }
}
