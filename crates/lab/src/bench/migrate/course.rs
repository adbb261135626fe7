//! What every way is given, checked against this host before the first migration.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, ensure};
use pageferry_qemu::interrupt::Interrupt;
use pageferry_qemu::qmp::Version;
use pageferry_units::human;
use pageferry_units::input::UsageError;

use super::args::{Args, MIB, SMALLEST_GUEST, is_ram_size};
use crate::{Backing, Block, Content, Link, Machine, Qemu, Shape};

#[derive(Debug)]
pub(super) struct Course<'a> {
    pub args: &'a Args,
    pub machine: Machine,
    pub qemu_version: Version,
    pub content: Content,
    /// `None` for plain loopback.
    link: Option<Shape>,
    pub interrupt: Interrupt,
}

impl<'a> Course<'a> {
    pub(super) fn new(args: &'a Args) -> anyhow::Result<Self> {
        let link = (args.link_rate.is_some() || args.round_trip.is_some()).then(|| Shape {
            bytes_per_second: args.link_rate,
            round_trip: args.round_trip.unwrap_or_default(),
        });
        for way in &args.ways {
            let refuse = |options| {
                UsageError(format!("{way} does not work with {options}; name other ways"))
            };
            ensure!(link.is_none() || way.can_take_a_link(), refuse("--link-rate or --round-trip"));
            ensure!(args.saved.is_none() || way.has_qemu(), refuse("--saved"));
        }
        let find = |path: &Path| {
            path.canonicalize().with_context(|| format!("cannot read {}", path.display()))
        };
        let saved = args.saved.as_deref().map(find).transpose()?;
        let image = args.image.as_deref().map(open_image).transpose()?;
        let size = image.as_ref().map_or(args.size, |&(_, size)| size);
        let backing = backing(args.backing, size, 2 * u64::from(args.at_once))?;
        let (qemu, interrupt) = (crate::find_qemu(&args.qemu)?, Interrupt::catch()?);
        let smallest = Machine::new(qemu.clone(), Block::new(SMALLEST_GUEST, Backing::Thp));
        let sample = Qemu::source(&smallest, &[])?;
        Ok(Self {
            machine: Machine {
                preallocate: !args.cold,
                dirty_rate: args.dirty.unwrap_or(0).min(1 << 40).next_multiple_of(MIB),
                working_set: args.working_set,
                pattern: args.pattern,
                write_len: args.write_size,
                saved,
                ..Machine::new(qemu, Block::new(size, backing))
            },
            qemu_version: sample.monitor.version(),
            content: match image {
                Some((file, _)) => Content::Image(file),
                None => sample.ram.mixed(args.mix, 1)?,
            },
            link,
            args,
            interrupt,
        })
    }

    /// The simulated link to `destination`, if one was asked for.
    pub(super) fn link_to(&self, destination: SocketAddr) -> std::io::Result<Option<Link>> {
        self.link.map(|shape| Link::to(destination, shape)).transpose()
    }
}

/// A loopback address for one destination, so that no other takes its port. It is never the
/// sources' 127.0.0.1, by which `scripts/measure` tells the two directions apart.
pub(super) fn destination_host() -> IpAddr {
    Ipv4Addr::new(127, 1, fastrand::u8(..), fastrand::u8(..)).into()
}

fn open_image(path: &Path) -> anyhow::Result<(File, u64)> {
    let unreadable = || format!("cannot read {}", path.display());
    let size = path.metadata().with_context(unreadable)?.len();
    let misfit = format!(
        "{} has {size} bytes; a guest needs a whole number of MiB, at least 16",
        path.display()
    );
    ensure!(is_ram_size(&size), UsageError(misfit));
    Ok((File::open(path).with_context(unreadable)?, size))
}

/// The backing that was asked for, or the best to be had, once it is sure to hold all guests.
fn backing(wanted: Option<Backing>, size: u64, guests: u64) -> anyhow::Result<Backing> {
    let all = size.saturating_mul(guests);
    let huge = size.is_multiple_of(2 * MIB) && Backing::Huge2M.has_room_for(all);
    let backing = wanted.unwrap_or(if huge { Backing::Huge2M } else { Backing::Thp });
    let needed = human::size(all);
    if let Some(page) = backing.huge_page_size() {
        ensure!(
            size.is_multiple_of(page),
            UsageError(format!("the guest's size must be a whole number of {backing}"))
        );
        ensure!(
            backing.has_room_for(all),
            "{guests} guests need {} free {backing}; add them to /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages",
            all / page,
            page >> 10
        );
    } else if let Some(available) = crate::available_memory() {
        ensure!(
            all <= available,
            "{guests} guests need {needed} of memory, and {} is available",
            human::size(available)
        );
    }
    Ok(backing)
}
