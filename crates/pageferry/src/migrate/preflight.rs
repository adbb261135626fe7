//! Finds, before anything is changed, what would make the migration fail later.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::side::{MigrationInfo, Role, Side};
use crate::output::human;
use crate::qmp::{self, Monitor};

/// The source has been, or is being, migrated by somebody else, so the guest may be about to run elsewhere.
#[derive(Debug, thiserror::Error)]
#[error("the source {0}")]
pub(super) struct EarlierMigration(&'static str);

/// One of QEMU's RAM blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RamBlock {
    used: u64,
    capacity: u64,
}

/// Reads the table that the monitor's `info ramblock` prints.
pub fn parse_ram_blocks(table: &str) -> BTreeMap<String, RamBlock> {
    let hexadecimal = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, _page, _unit, offset, used, capacity, ..] if hexadecimal(offset).is_some() => {
            let block = RamBlock { used: hexadecimal(used)?, capacity: hexadecimal(capacity)? };
            // A backend that nothing uses has no name, and does not migrate.
            name.parse::<f64>().is_err().then(|| (name.to_owned(), block))
        }
        _ => None,
    };
    table.lines().filter_map(row).collect()
}

/// What must be the same on both sides.
#[derive(Clone, Debug)]
struct Shape {
    machine: String,
    ram_bytes: u64,
    processors: usize,
    blocks: BTreeMap<String, RamBlock>,
}

impl Shape {
    fn of(monitor: &mut Monitor) -> Result<Self, qmp::Error> {
        let machine = monitor.call("qom-get", json!({"path": "/machine", "property": "type"}))?;
        Ok(Self {
            machine: machine.as_str().unwrap_or_default().trim_end_matches("-machine").to_owned(),
            ram_bytes: monitor.run("query-memory-size-summary")?["base-memory"]
                .as_u64()
                .unwrap_or(0),
            processors: monitor.run("query-cpus-fast")?.as_array().map_or(0, Vec::len),
            // Builds without the human monitor leave this check to the migration itself.
            blocks: monitor
                .human("info ramblock")
                .map(|table| parse_ram_blocks(&table))
                .unwrap_or_default(),
        })
    }

    fn differences(&self, other: &Self) -> Vec<String> {
        let exact = |bytes: u64| match bytes % (1 << 20) {
            0 => format!("{} MiB", bytes >> 20),
            _ => format!("{bytes} bytes"),
        };
        let mut found = Vec::new();
        let mut compare = |what: &str, ours: String, theirs: String| {
            if ours != theirs {
                found.push(format!(
                    "{what} is {ours} on the source and {theirs} on the destination"
                ));
            }
        };
        compare("the machine type", self.machine.clone(), other.machine.clone());
        compare("the RAM size", exact(self.ram_bytes), exact(other.ram_bytes));
        compare(
            "the number of processors",
            self.processors.to_string(),
            other.processors.to_string(),
        );
        if self.ram_bytes == other.ram_bytes && !self.blocks.is_empty() && !other.blocks.is_empty()
        {
            let extra = other.blocks.keys().filter(|name| !self.blocks.contains_key(*name));
            for name in self.blocks.keys().chain(extra) {
                let [ours, theirs] = [self, other].map(|shape| shape.blocks.get(name));
                // QEMU grows and shrinks the blocks of firmware tables as it loads them.
                if ![ours, theirs].iter().flatten().any(|block| block.used < block.capacity)
                    || ours.xor(theirs).is_some()
                {
                    let size = |block: Option<&RamBlock>| {
                        block.map_or("missing".to_owned(), |block| exact(block.used))
                    };
                    compare(&format!("RAM block {name}"), size(ours), size(theirs));
                }
            }
        }
        found
    }
}

/// Checks that the source can send, and returns its run state.
pub(super) fn check_source(source: &mut Side) -> anyhow::Result<String> {
    let (state, migration) = states(source)?;
    match (state.as_str(), migration.status.as_str()) {
        ("inmigrate", _) => {
            bail!("the source is waiting for a guest itself; are --from and --to swapped?")
        }
        ("postmigrate", _) => bail!(EarlierMigration("has already sent its guest")),
        (_, "" | "none" | "completed" | "failed" | "cancelled") => {}
        _ => bail!(EarlierMigration("is already migrating")),
    }
    ensure!(
        migration.blocked_reasons.is_empty(),
        "the source cannot migrate: {}",
        migration.blocked_reasons.join("; ")
    );
    Ok(state)
}

/// Whether an earlier migration has ended as it should: the source has sent its guest, and the destination has
/// received one just like it and runs it.
pub(super) fn has_moved(source: &mut Side, destination: &mut Side) -> anyhow::Result<bool> {
    let identity = |side: &mut Side| -> Result<_, qmp::Error> {
        Ok([side.monitor.run("query-uuid")?, side.monitor.run("query-name")?])
    };
    let ((left, sent), (arrived, received)) = (states(source)?, states(destination)?);
    Ok([left, sent.status] == ["postmigrate", "completed"]
        && [arrived, received.status] == ["running", "completed"]
        // Only a QEMU that has sent a guest reports on its RAM.
        && received.ram.total == 0
        && identity(source)? == identity(destination)?
        && Shape::of(&mut source.monitor)?.differences(&Shape::of(&mut destination.monitor)?).is_empty())
}

/// Checks that the destination can take this source's guest.
pub(super) fn check_pair(source: &mut Side, destination: &mut Side) -> anyhow::Result<()> {
    let (state, migration) = states(destination)?;
    ensure!(
        state == "inmigrate",
        "the destination is not waiting for a guest, it is {state}; start it with -incoming defer"
    );
    match migration.status.as_str() {
        "" | "none" | "setup" => {}
        "failed" => bail!("the destination has already failed to load a guest; start it again"),
        _ => bail!("the destination is already receiving a guest"),
    }

    let shape = |side: &mut Side| {
        Shape::of(&mut side.monitor).with_context(|| format!("cannot inspect the {}", side.role))
    };
    let ours = shape(source)?;
    let differences = ours.differences(&shape(destination)?);
    ensure!(
        differences.is_empty(),
        "{}; start the destination with the source's arguments",
        differences.join(", ")
    );
    tracing::info!("both sides are {} with {}", ours.machine, human::size(ours.ram_bytes));

    for side in [source, destination] {
        ensure!(
            !side.local.as_ref().is_some_and(|local| local.lacks_a_device()),
            without_device(side.role)
        );
    }
    Ok(())
}

fn states(side: &mut Side) -> anyhow::Result<(String, MigrationInfo)> {
    let failed = || format!("cannot inspect the {}", side.role);
    let status = side.monitor.run("query-status").with_context(failed)?;
    let migration = side.monitor.query("query-migrate").with_context(failed)?;
    Ok((status["status"].as_str().unwrap_or_default().to_owned(), migration))
}

fn without_device(role: Role) -> String {
    format!("the {role} has no RDMA device; start its QEMU with `pageferry run`")
}

/// Names the cause behind QEMU's refusal to listen on, or connect to, `uri`.
pub(super) fn explain_refusal(side: &mut Side, uri: &str) -> String {
    let (role, device_error) =
        (side.role, side.device_status().and_then(|status| status.last_error));
    let says = |words: &str| side.error.as_ref().is_some_and(|refusal| refusal.contains(words));
    let (action, suspects) = match role {
        Role::Source => {
            ("connect to", "the address, the firewall, and --key or --insecure on both sides")
        }
        Role::Destination => (
            "listen on",
            "that the port is free, that the address is its own, and --key or --insecure",
        ),
    };
    if says("migration protocol") {
        format!("the {role}'s QEMU was built without RDMA support")
    } else if device_error.is_some() {
        // The report gives the device's own words.
        format!("the {role} cannot {action} {uri}")
    } else if says("event channel") || says("CM channel") {
        without_device(role)
    } else {
        format!("the {role} cannot {action} {uri}; check {suspects}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "              Block Name    PSize              Offset               Used              Total                HVA  RO\r
                  pc.ram    2 MiB  0x0000000000000000 0x0000000008000000 0x0000000008000000 0x00007f6943e00000  rw\r
                            4 KiB  0x0000000009000000 0x0000000001000000 0x0000000001000000 0x00007f6953e00000  rw\r
    /rom@etc/acpi/tables    4 KiB  0x0000000008080000 0x0000000000020000 0x0000000000200000\r
                 pc.bios    4 KiB  0x0000000008000000 0x0000000000040000 0x0000000000040000\r\n";

    fn shape(table: &str) -> Shape {
        Shape {
            machine: "pc".into(),
            ram_bytes: 128 << 20,
            processors: 1,
            blocks: parse_ram_blocks(table),
        }
    }

    #[test]
    fn only_named_blocks_are_listed() {
        let blocks = parse_ram_blocks(TABLE);
        assert_eq!(
            blocks.keys().collect::<Vec<_>>(),
            ["/rom@etc/acpi/tables", "pc.bios", "pc.ram"]
        );
        assert_eq!(blocks["pc.ram"], RamBlock { used: 128 << 20, capacity: 128 << 20 });
    }

    #[test]
    fn resizable_blocks_may_differ_in_size_and_others_may_not() {
        assert!(
            shape(TABLE).differences(&shape(&TABLE.replace("0020000 0x", "0030000 0x"))).is_empty()
        );
        assert_eq!(
            shape(TABLE).differences(&shape(&TABLE.replace("0040000", "0100000"))),
            ["RAM block pc.bios is 262144 bytes on the source and 1 MiB on the destination"]
        );
        assert_eq!(shape(TABLE).differences(&shape(&TABLE.replace("pc.ram", "mem0"))).len(), 2);
    }
}
