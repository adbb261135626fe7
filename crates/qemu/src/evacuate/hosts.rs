//! The two hosts and their guests, as they are when the evacuation begins.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::thread;

use anyhow::{Context, ensure};
use pageferry_units::input::{Address, UsageError};

use super::options::Options;
use crate::qmp::Version;
use crate::virsh::{Virsh, parse_list, parse_qemu_version, uri};

/// A guest in a host's list.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub uuid: String,
    pub name: String,
    pub is_active: bool,
}

pub(super) struct Host {
    pub virsh: Virsh,
    pub name: String,
    pub qemu: Option<Version>,
    pub guests: Vec<Entry>,
}

pub(super) struct Hosts {
    pub source: Host,
    pub destination: Host,
    /// Where the source reaches the destination. A number, so that checks and QEMU use the same.
    pub address: IpAddr,
    /// Whether this process runs on the source, and so sees its relay, its QEMUs and its files.
    pub is_on_source: bool,
    /// Set once QEMU could not connect by `rdma://`. Each such try stops a guest for up to 400 ms.
    pub direct_way_is_shut: AtomicBool,
}

/// A host's guests as they are now, by name.
pub(super) fn guests_of(virsh: &Virsh) -> anyhow::Result<Vec<Entry>> {
    let all = virsh.run(&["list", "--all", "--uuid", "--name"])?;
    let active = virsh.run(&["list", "--uuid"])?;
    let entry =
        |(uuid, name): (String, String)| Entry { is_active: active.contains(&uuid), uuid, name };
    let mut guests = Vec::from_iter(parse_list(&all).into_iter().map(entry));
    ensure!(guests.is_empty() == all.trim().is_empty(), "cannot read virsh's list of guests");
    guests.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(guests)
}

impl Host {
    fn survey(uri: &str) -> anyhow::Result<Self> {
        let virsh = Virsh::kept(uri);
        let cure = if uri::uses_ssh(uri) { " (ssh must log in without asking)" } else { "" };
        let name = virsh.run(&["hostname"]);
        let name = name.with_context(|| format!("cannot reach libvirt at {uri}{cure}"))?;
        let (qemu, guests) = (parse_qemu_version(&virsh.run(&["version"])?), guests_of(&virsh)?);
        Ok(Self { virsh, name: name.trim().into(), qemu, guests })
    }

    fn find(&self, word: &str) -> Option<&Entry> {
        let by_name = self.guests.iter().find(|guest| guest.name == word);
        by_name.or_else(|| self.guests.iter().find(|guest| guest.uuid.eq_ignore_ascii_case(word)))
    }
}

impl Hosts {
    pub(super) fn survey(options: &Options) -> anyhow::Result<Self> {
        ensure!(
            !uri::sockets(&options.connect).is_empty(),
            UsageError(format!(
                "{} is no Unix socket of this host; run this command on the host that the guests leave",
                options.connect
            ))
        );
        let (source, destination) = thread::scope(|scope| {
            let destination = scope.spawn(|| Host::survey(&options.to));
            (Host::survey(&options.connect), destination.join().expect("the survey has panicked"))
        });
        let (source, destination) = (source?, destination?);
        ensure!(
            source.name != destination.name,
            UsageError(format!(
                "source and destination are both called {}; give --to the other host's libvirt",
                source.name
            ))
        );
        let address = address(options, &destination.name)?;
        // libvirt adds the domain to a bare host name.
        let here = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let is_on_source = options.connect == Virsh::LOCAL
            || source.name == here
            || source.name.starts_with(&format!("{here}."));
        Ok(Self { source, destination, address, is_on_source, direct_way_is_shut: false.into() })
    }

    /// The guests that `words` name, once each, or else all that run. One that an earlier run has
    /// moved counts as no longer active.
    pub(super) fn choose(&self, words: &[String]) -> anyhow::Result<Vec<Entry>> {
        let mut chosen = Vec::new();
        for word in words {
            let moved = || self.destination.find(word).filter(|guest| guest.is_active);
            chosen.push(self.source.find(word).or_else(moved).ok_or_else(|| {
                UsageError(format!("there is no guest {word:?}; see `virsh list --all`"))
            })?);
        }
        if words.is_empty() {
            chosen.extend(self.source.guests.iter().filter(|guest| guest.is_active));
        }
        let mut seen = BTreeSet::new();
        chosen.retain(|guest| seen.insert(&guest.uuid));
        Ok(chosen.into_iter().cloned().collect())
    }
}

fn address(options: &Options, own_name: &str) -> anyhow::Result<IpAddr> {
    let resolve = |host: Address| crate::network::resolve(&host).ok().map(|it| it.ip());
    if let Some(given) = &options.address {
        return resolve(given.clone()).with_context(|| format!("cannot find the host {given}"));
    }
    // The URI may name a tunnel, or a host that only ssh knows.
    let candidates = uri::host(&options.to).into_iter().chain(own_name.parse().ok());
    candidates.filter_map(resolve).find(|address| !address.is_loopback()).with_context(|| {
        UsageError(format!("cannot find the address of {own_name}; give it with --address"))
    })
}
