//! The findings, as JSON and as people read them.

use std::fmt::{self, Display, Formatter};

use pageferry_units::human::{self, span, table};
use serde::Serialize;

use super::advice::size;
use super::host::{DeviceFacts, Host, Memlock};
use super::process::{Examined, Mapping};
use super::ways::Ways;

/// All that was found.
#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub(super) host: Host,
    #[serde(flatten)]
    pub(super) ways: Ways,
    pub(super) process: Option<Examined>,
    pub(super) advice: Vec<String>,
}

fn list(items: impl IntoIterator<Item = String>, joint: &str, if_none: &str) -> String {
    items.into_iter().reduce(|all, item| all + joint + &item).unwrap_or_else(|| if_none.into())
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.host.fmt(f)?;
        self.ways.fmt(f)?;
        if let Some(process) = &self.process {
            write!(f, "\n{process}")?;
        }
        f.write_str(if self.advice.is_empty() {
            "\nNothing to change."
        } else {
            "\nWhat to change:"
        })?;
        self.advice.iter().try_for_each(|advice| write!(f, "\n- {advice}"))
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.devices.iter().try_for_each(|device| device.fmt(f))?;
        if let Some(why) = &self.why_no_nic {
            writeln!(f, "NICs:        {why}")?;
        }
        writeln!(f, "Memlock:     {}", self.memlock)?;
        writeln!(f, "Base pages:  {}", size(self.base_page_bytes))?;
        let pools = self.pools.iter().map(|pool| {
            format!(
                "{} of {} pages of {} available",
                pool.available,
                pool.total,
                size(pool.page_bytes)
            )
        });
        writeln!(f, "Hugetlb:     {}", list(pools, "; ", "not in this kernel"))?;
        let transparent = self.transparent.iter().map(|pages| {
            let page = size(pages.page_bytes);
            format!("{page}; private memory: {}; shared memory: {}", pages.anonymous, pages.shared)
        });
        writeln!(f, "Transparent: {}", list(transparent, "", "not in this kernel"))
    }
}

impl Display for DeviceFacts {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Device:      {} ({}), ", self.name, self.transport)?;
        if !self.pins {
            return writeln!(f, "pins nothing and registers any size at once");
        }
        let link = if self.active { "up" } else { "down" };
        match self.max_region_bytes {
            u64::MAX => writeln!(f, "link {link}, states no limit for regions"),
            limit => writeln!(f, "link {link}, regions of up to {}", human::size(limit)),
        }?;
        writeln!(f, "  on demand: {}", list(self.on_demand.clone(), ", ", "nothing"))?;
        writeln!(f, "  hugetlb:   {}", self.plan_for_hugetlb.join("; else "))?;
        writeln!(f, "  other:     {}", self.plan_for_other.join("; else "))
    }
}

impl Display for Memlock {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let limit = self.limit_bytes.map_or("unlimited".into(), human::size);
        let lifted = if self.exempt { ", lifted by CAP_IPC_LOCK" } else { "" };
        write!(f, "{limit}{lifted}; {} pinned", human::size(self.pinned_bytes))
    }
}

impl Display for Examined {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Process:     {} ({})", self.pid, self.name.escape_debug())?;
        writeln!(f, "Its device:  {}", self.device.as_deref().unwrap_or("none from pageferry"))?;
        writeln!(f, "Its memlock: {}\n", self.memlock)?;
        if self.mappings.is_empty() {
            return writeln!(f, "It has no large writable mapping; --min-size shows smaller ones.");
        }
        let header = ["mapping", "size", "resident", "NIC entries", "pin", "release", "plan"];
        writeln!(f, "{}\n", table(&header, self.mappings.iter().map(row)))?;
        writeln!(
            f,
            "Pin and release are estimates for a NIC; the soft device pays neither. They scale these times for a GiB:"
        )?;
        for (kind, rates) in [("base", &self.costs.base_pages), ("huge", &self.costs.huge_pages)] {
            let [pin, untouched, release] =
                [rates.pin_ms_per_gib, rates.pin_untouched_ms_per_gib, rates.release_ms_per_gib]
                    .map(span);
            writeln!(
                f,
                "  {kind} pages: pin {pin} ({untouched} if untouched), release {release}, from {}",
                rates.basis
            )?;
        }
        Ok(())
    }
}

fn row(mapping: &Mapping) -> Vec<String> {
    let parts = mapping
        .pages
        .iter()
        .map(|part| format!("{} on {}", size(part.bytes), size(part.page_bytes)));
    vec![
        format!("{} {}", mapping.start, mapping.name.escape_debug()),
        size(mapping.bytes),
        list(parts, " + ", "nothing") + if mapping.hugetlb { " (hugetlb)" } else { "" },
        format!("{} x {}", mapping.entries, size(mapping.entry_bytes)),
        span(mapping.estimate.pin_ms),
        span(mapping.estimate.release_ms),
        mapping.plan.join("; else "),
    ]
}
