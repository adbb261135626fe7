//! The ways in which a guest can be sent, best first, and what it is when it arrives.

use std::sync::atomic::Ordering;

use super::hosts::Hosts;
use super::route::Route;
use crate::wrapper;
use crate::xml::Definition;

/// What a guest is on the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    /// Under the wrapper, with the `hard_limit` without which libvirt refuses `rdma://`.
    Ready,
    /// Under the wrapper, on a host whose libvirt cannot apply our `hard_limit`.
    Wrapped,
    /// With its own emulator.
    Unwrapped,
}

/// One way to send a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    /// Over `rdma://`, not `tcp://`.
    pub is_direct: bool,
    pub arrival: Arrival,
}

fn own_emulator(guest: &Definition) -> &str {
    wrapper::wrapped(&guest.emulator).unwrap_or(&guest.emulator)
}

impl Arrival {
    /// The XML that `guest` gets, unless that is the one that it has. `live` is what it runs with.
    pub(super) fn rewrite(self, guest: &Definition, live: &Definition) -> Option<String> {
        let emulator = own_emulator(guest);
        // The destination has only been asked for the wrapper of the emulator that runs.
        let wraps = self != Self::Unwrapped && emulator == own_emulator(live) && guest.suits_rdma;
        let folder = if wraps { wrapper::FOLDER } else { "" };
        let xml = guest.rewritten(&format!("{folder}{emulator}"), wraps && self == Self::Ready);
        (xml != guest.xml()).then_some(xml)
    }
}

/// The steps to try, in order. Each but the first is for when the one before it has failed.
pub(super) fn steps(uuid: &str, guest: &Definition, hosts: &Hosts, route: &Route) -> Vec<Step> {
    let wrapper = format!("{}{}", wrapper::FOLDER, own_emulator(guest));
    let is_wrapped = guest.emulator == wrapper;
    let wanted = if is_wrapped { wrapper } else { wrapper::invitation(&wrapper) };
    let mut steps = Vec::new();
    let mut add = |is_direct, arrival| steps.push(Step { is_direct, arrival });
    if guest.suits_rdma && hosts.destination.virsh.can_run(&wanted, guest.arch.as_deref()) {
        if is_wrapped && can_go_direct(uuid, guest, hosts, route) {
            add(true, Arrival::Ready);
        }
        add(false, Arrival::Ready);
        if guest.rewritten("", true) != guest.rewritten("", false) {
            add(false, Arrival::Wrapped);
        }
    }
    add(false, Arrival::Unwrapped);
    steps
}

fn can_go_direct(uuid: &str, guest: &Definition, hosts: &Hosts, route: &Route) -> bool {
    let (Some(source), Some(destination)) = (hosts.source.qemu, hosts.destination.qemu) else {
        return false;
    };
    // libvirt always asks for a return path.
    source.min(destination).has_return_path_over_rdma()
        && !hosts.direct_way_is_shut.load(Ordering::Relaxed)
        && destination.can_listen_on_rdma()
        && (guest.hard_limit_kib.is_some() || guest.takes_our_hard_limit())
        // A QEMU that was started before the key was set may have a NIC, which the relay does not cover.
        && (!route.is_encrypted || wrapper::has_key(uuid))
}
