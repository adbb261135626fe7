//! The little that we read from libvirt's XML, and the two things that we change in it.

use std::ops::Range;

use anyhow::Context;
use roxmltree::{Document, Node};

/// Our `hard_limit`, 1 PiB. libvirt refuses `rdma://` without one, but the kernel kills a QEMU that
/// reaches it, and it caps what devices may lock. So it has to be out of reach.
pub const UNREACHABLE_LIMIT_KIB: u64 = 1 << 40;

/// A guest's definition, as `virsh dumpxml` prints it.
#[derive(Debug)]
pub struct Definition {
    /// The guest's name.
    pub name: String,
    /// The program that libvirt starts.
    pub emulator: String,
    /// Its processor's architecture.
    pub arch: Option<String>,
    /// Its RAM.
    pub memory_kib: u64,
    /// Whether that is on hugetlb pages.
    pub has_huge_pages: bool,
    /// The limit without which libvirt refuses `rdma://`.
    pub hard_limit_kib: Option<u64>,
    /// The files, block devices and volumes that only this guest writes to.
    pub writable_disks: Vec<Disk>,
    /// False with virtio-mem, which has to discard memory. QEMU then refuses `rdma:`.
    pub suits_rdma: bool,
    has_swap_limit: bool,
    xml: String,
    emulator_element: Range<usize>,
    /// The `<hard_limit>`; or else what a new one replaces, and whether that needs a `<memtune>`.
    limit_place: (Range<usize>, bool),
}

/// One of a guest's disks.
#[derive(Debug, PartialEq, Eq)]
pub struct Disk {
    /// Such as `vda`.
    pub target: String,
    /// Where its content is.
    pub storage: Storage,
}

/// Where a disk's content is.
#[derive(Debug, PartialEq, Eq)]
pub enum Storage {
    /// In a file or on a block device.
    Path(String),
    /// In one of libvirt's pools.
    Volume {
        /// The pool's name.
        pool: String,
        /// Its name in the pool.
        name: String,
    },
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

fn writable_disk(disk: Node) -> Option<Disk> {
    if ["readonly", "shareable"].iter().any(|flag| find(disk, flag).is_some()) {
        return None;
    }
    let source = |name| Some(find(disk, "source")?.attribute(name)?.to_owned());
    let storage = match disk.attribute("type")? {
        "file" => Storage::Path(source("file")?),
        "block" => Storage::Path(source("dev")?),
        "volume" => Storage::Volume { pool: source("pool")?, name: source("volume")? },
        _ => return None,
    };
    Some(Disk { target: find(disk, "target")?.attribute("dev")?.into(), storage })
}

fn limit_place(domain: Node, devices: Node) -> (Range<usize>, bool) {
    let before = |node: Node| node.range().start..node.range().start;
    let Some(memtune) = find(domain, "memtune") else { return (before(devices), true) };
    match (find(memtune, "hard_limit"), memtune.first_element_child()) {
        (Some(limit), _) => (limit.range(), false),
        (None, Some(first)) => (before(first), false),
        (None, None) => (memtune.range(), true),
    }
}

impl Definition {
    /// Parses a `<domain>`.
    pub fn parse(xml: &str) -> anyhow::Result<Self> {
        let document = Document::parse(xml)?;
        let domain = document.root_element();
        let devices = find(domain, "devices").context("it has no <devices>")?;
        let emulator = find(devices, "emulator").context("it has no <emulator>")?;
        let all = |name| devices.children().filter(move |device| device.has_tag_name(name));
        // libvirt prints every size in KiB.
        let size = |path| text(domain, path)?.parse().ok();
        let hard_limit = find(domain, "memtune/hard_limit").map(|_| size("memtune/hard_limit"));
        Ok(Self {
            name: text(domain, "name").context("it has no <name>")?.into(),
            emulator: emulator.text().unwrap_or_default().into(),
            arch: find(domain, "os/type").and_then(|kind| kind.attribute("arch")).map(Into::into),
            memory_kib: size("memory").context("it has no <memory>")?,
            has_huge_pages: find(domain, "memoryBacking/hugepages").is_some(),
            hard_limit_kib: hard_limit
                .map(|it| it.context("its <hard_limit> is no size"))
                .transpose()?,
            writable_disks: all("disk").filter_map(writable_disk).collect(),
            suits_rdma: all("memory").all(|it| it.attribute("model") != Some("virtio-mem")),
            has_swap_limit: find(domain, "memtune/swap_hard_limit").is_some(),
            xml: xml.into(),
            emulator_element: emulator.range(),
            limit_place: limit_place(domain, devices),
        })
    }

    /// The text that it was parsed from.
    pub fn xml(&self) -> &str {
        &self.xml
    }

    /// False if it has a `hard_limit`, or a limit on memory and swap, which ours would exceed.
    pub fn takes_our_hard_limit(&self) -> bool {
        self.hard_limit_kib.is_none() && !self.has_swap_limit
    }

    /// The same XML, byte for byte, but for its emulator, and with or without our `hard_limit`.
    /// The operator's own limit stays.
    pub fn rewritten(&self, emulator: &str, has_our_limit: bool) -> String {
        let escapes = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\r", "&#13;")];
        let escaped =
            escapes.iter().fold(emulator.to_owned(), |text, (from, to)| text.replace(from, to));
        let mut edits =
            vec![(self.emulator_element.clone(), format!("<emulator>{escaped}</emulator>"))];
        let (place, needs_memtune) = self.limit_place.clone();
        if has_our_limit && self.takes_our_hard_limit() {
            let limit = format!("<hard_limit unit='KiB'>{UNREACHABLE_LIMIT_KIB}</hard_limit>");
            edits.push((
                place,
                if needs_memtune { format!("<memtune>{limit}</memtune>") } else { limit },
            ));
        } else if !has_our_limit && self.has_our_hard_limit() {
            edits.push((place, String::new()));
        }
        edits.sort_by_key(|(range, _)| range.start);
        let mut xml = self.xml.clone();
        edits.into_iter().rev().for_each(|(range, text)| xml.replace_range(range, &text));
        xml
    }

    /// Whether its `hard_limit` is [`UNREACHABLE_LIMIT_KIB`].
    pub fn has_our_hard_limit(&self) -> bool {
        self.hard_limit_kib == Some(UNREACHABLE_LIMIT_KIB)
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
