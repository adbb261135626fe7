//! What must be the same in both QEMUs: machine type, memory, processors and RAM blocks.

use std::collections::BTreeMap;

use serde_json::json;

use crate::qmp::{self, Monitor};

const SAME_ARGUMENTS: &str = "start the destination with the source's arguments";

/// One of QEMU's RAM blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RamBlock {
    used_bytes: u64,
    has_gigantic_pages: bool,
}

/// Reads the table that the monitor's `info ramblock` prints.
pub fn parse_ram_blocks(table: &str) -> BTreeMap<String, RamBlock> {
    let hexadecimal = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, _page, unit, offset, used, _capacity, ..] if hexadecimal(offset).is_some() => {
            let block =
                RamBlock { used_bytes: hexadecimal(used)?, has_gigantic_pages: unit == "GiB" };
            // A backend that nothing uses has no name, and does not migrate.
            name.parse::<f64>().is_err().then(|| (name.to_owned(), block))
        }
        _ => None,
    };
    table.lines().filter_map(row).collect()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    machine: String,
    ram_bytes: u64,
    processors: usize,
    blocks: BTreeMap<String, RamBlock>,
}

impl Shape {
    pub(super) fn of(monitor: &mut Monitor) -> Result<Self, qmp::Error> {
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

    pub(super) fn has_gigantic_pages(&self) -> bool {
        self.blocks.values().any(|block| block.has_gigantic_pages)
    }

    /// Whether the `destination` would have to resize firmware tables as it loads them.
    pub(super) fn tables_differ(&self, destination: &Self) -> bool {
        self.blocks.iter().filter(|(name, _)| is_table(name)).any(|(name, ours)| {
            destination.blocks.get(name).is_some_and(|theirs| theirs.used_bytes != ours.used_bytes)
        })
    }

    /// What differs on the `destination`, and the cure; `None` if some transport can bring it this guest.
    pub(super) fn mismatch(&self, destination: &Self) -> Option<String> {
        let exact = |bytes: u64| match bytes % (1 << 20) {
            0 => format!("{} MiB", bytes >> 20),
            _ => format!("{bytes} bytes"),
        };
        let (mut found, mut cures) = (Vec::new(), Vec::new());
        let mut compare = |what: &str, cure, describe: &dyn Fn(&Self) -> String| {
            let (ours, theirs) = (describe(self), describe(destination));
            if ours != theirs {
                found.push(format!(
                    "{what} is {ours} on the source and {theirs} on the destination"
                ));
                cures.push(cure);
            }
        };
        compare("the machine type", SAME_ARGUMENTS, &|shape| shape.machine.clone());
        compare("the RAM size", SAME_ARGUMENTS, &|shape| exact(shape.ram_bytes));
        compare("the number of processors", SAME_ARGUMENTS, &|shape| shape.processors.to_string());
        let listed = !self.blocks.is_empty() && !destination.blocks.is_empty();
        if listed && self.ram_bytes == destination.ram_bytes {
            let extra = destination.blocks.keys().filter(|name| !self.blocks.contains_key(*name));
            for name in self.blocks.keys().chain(extra) {
                let in_both =
                    [self, destination].iter().all(|shape| shape.blocks.contains_key(name));
                if in_both && is_table(name) {
                    continue;
                }
                let cure = if in_both { cure_for_another_size(name) } else { SAME_ARGUMENTS };
                compare(&format!("RAM block {name}"), cure, &|shape| {
                    shape.blocks.get(name).map_or("missing".into(), |block| exact(block.used_bytes))
                });
            }
        }
        // The first difference tends to cause the others.
        Some(format!("{}; {}", found.join(", "), cures.first()?))
    }
}

fn is_table(block: &str) -> bool {
    block.starts_with("/rom@etc/")
}

fn cure_for_another_size(block: &str) -> &'static str {
    if [".rom", "bios", "flash", "/rom@"].iter().any(|part| block.contains(part)) {
        "the two hosts have different firmware files, so copy the source's to the destination and name it \
         there with -bios, -L or the device's romfile="
    } else {
        SAME_ARGUMENTS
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
        assert!(shape(&TABLE.replace("2 MiB", "1 GiB")).has_gigantic_pages());
        assert_eq!(blocks["pc.ram"], RamBlock { used_bytes: 128 << 20, has_gigantic_pages: false });
    }

    #[test]
    fn each_kind_of_block_has_its_own_cure() {
        let cure = |old, new| shape(TABLE).mismatch(&shape(&TABLE.replace(old, new))).unwrap();
        assert_eq!(shape(TABLE).mismatch(&shape(TABLE)), None);
        let larger_tables = shape(&TABLE.replace("0020000 0x", "0030000 0x"));
        assert!(
            shape(TABLE).tables_differ(&larger_tables)
                && shape(TABLE).mismatch(&larger_tables).is_none()
        );
        assert!(cure("0040000", "0100000").contains("different firmware files"));
        assert!(cure("pc.ram", "mem0").ends_with(SAME_ARGUMENTS));
    }
}
