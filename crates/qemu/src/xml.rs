//! The little that we read from libvirt's XML, and the one thing that we change in it.

use std::ops::Range;

use anyhow::Context;
use roxmltree::{Document, Node};

/// A guest's definition, as `virsh dumpxml` prints it.
#[derive(Debug)]
pub struct Definition {
    /// The guest's name.
    pub name: String,
    /// The program that libvirt starts.
    pub emulator: String,
    /// The most RAM that it can have.
    pub memory_kib: u64,
    /// Whether it has the limit without which libvirt refuses `rdma://`.
    pub has_hard_limit: bool,
    /// How many times its whole memory counts against the memlock limit.
    pub locked_copies: u64,
    xml: String,
    emulator_element: Range<usize>,
}

/// How libvirt confines QEMU, from `virsh capabilities`.
#[derive(Debug, PartialEq, Eq)]
pub struct Confinement {
    /// The group under which QEMU runs.
    pub group: Option<u32>,
    /// Such as `apparmor` or `selinux`.
    pub models: Vec<String>,
}

fn find<'a>(node: Node<'a, 'a>, path: &str) -> Option<Node<'a, 'a>> {
    path.split('/')
        .try_fold(node, |node, name| node.children().find(|child| child.has_tag_name(name)))
}

fn text<'a>(node: Node<'a, 'a>, path: &str) -> Option<&'a str> {
    find(node, path)?.text()
}

/// Counts as libvirt's `qemuDomainGetMemLockLimitBytes` does: a copy for each vDPA device and NVMe
/// disk, and one for all VFIO devices, or one for each behind a virtual IOMMU. `<locked/>` adds one.
fn locked_copies(domain: Node) -> u64 {
    let (mut own, mut vfio) = (0, 0);
    for device in find(domain, "devices").iter().flat_map(Node::children) {
        let is_nvme = |layer: Node| layer.attribute("type") == Some("nvme");
        match (device.tag_name().name(), device.attribute("type").unwrap_or_default()) {
            ("hostdev", "pci" | "mdev") | ("interface", "hostdev") => vfio += 1,
            ("interface", "vdpa") | ("disk", "vhostvdpa") => own += 1,
            ("disk", _) if device.descendants().any(is_nvme) => own += 1,
            _ => {}
        }
    }
    let vfio = if find(domain, "devices/iommu").is_some() { vfio } else { vfio.min(1) };
    own + vfio + u64::from(find(domain, "memoryBacking/locked").is_some())
}

impl Definition {
    /// Parses a `<domain>`.
    pub fn parse(xml: &str) -> anyhow::Result<Self> {
        let document = Document::parse(xml)?;
        let domain = document.root_element();
        let emulator = find(domain, "devices/emulator").context("it has no <emulator>")?;
        // libvirt prints every size in KiB.
        let sizes = ["memory", "maxMemory"].map(|name| text(domain, name)?.parse().ok());
        Ok(Self {
            name: text(domain, "name").context("it has no <name>")?.into(),
            emulator: emulator.text().unwrap_or_default().into(),
            memory_kib: sizes.into_iter().flatten().max().context("it has no <memory>")?,
            has_hard_limit: find(domain, "memtune/hard_limit").is_some(),
            locked_copies: locked_copies(domain),
            xml: xml.into(),
            emulator_element: emulator.range(),
        })
    }

    /// The same XML, byte for byte, but for its emulator.
    pub fn with_emulator(&self, emulator: &str) -> String {
        let escapes = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\r", "&#13;")];
        let escaped =
            escapes.iter().fold(emulator.to_owned(), |text, (from, to)| text.replace(from, to));
        let mut xml = self.xml.clone();
        xml.replace_range(
            self.emulator_element.clone(),
            &format!("<emulator>{escaped}</emulator>"),
        );
        xml
    }
}

impl Confinement {
    /// Parses `<capabilities>`.
    pub fn parse(xml: &str) -> anyhow::Result<Self> {
        let document = Document::parse(xml)?;
        let host = find(document.root_element(), "host").context("it has no <host>")?;
        let drivers = || host.children().filter(|child| child.has_tag_name("secmodel"));
        let ownership = drivers().find(|&driver| text(driver, "model") == Some("dac"));
        Ok(Self {
            // The label is `+USER:+GROUP`.
            group: ownership
                .and_then(|driver| text(driver, "baselabel")?.split_once(':')?.1.parse().ok()),
            models: drivers()
                .filter_map(|driver| text(driver, "model"))
                .map(str::to_owned)
                .collect(),
        })
    }
}
