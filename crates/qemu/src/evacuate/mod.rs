//! Moves libvirt's guests to another host, a few at a time, and says where each is afterwards.
//!
//! For each guest, `route` checks the relays, `plan` lists the ways to try, `attempt` runs one
//! `virsh migrate` behind a `guard`, and `verdict` finds the guest. `guest` goes through these steps.

mod attempt;
mod disks;
mod guard;
mod guest;
mod hosts;
mod options;
mod plan;
mod report;
mod route;
mod verdict;

use std::sync::Mutex;
use std::thread;

use pageferry_relay::Depth;

pub use self::guard::serve as serve_as_guard;
use self::hosts::{Entry, Hosts};
pub use self::options::{Options, Sharing};
pub use self::report::{GuestReport, Report, Way, printable};
use self::route::{PortPool, Route};
use crate::interrupt::Interrupt;
use crate::migrate::Watcher;

/// Hears of an evacuation while it is under way, from several threads.
pub trait Observer: Sync {
    /// The move of the guest `name` begins. The result is dropped when it ends.
    fn begin(&self, name: &str) -> impl Watcher;
    /// A guest has been dealt with.
    fn ended(&self, guest: &GuestReport);
}

/// Moves the guests. An error means that none was touched.
pub fn evacuate(
    options: &Options,
    interrupt: &Interrupt,
    observer: &impl Observer,
) -> anyhow::Result<Report> {
    let hosts = Hosts::survey(options)?;
    let mut chosen = hosts.choose(&options.guests)?;
    let mut report = Report::new(options, &hosts);
    if options.dry_run {
        let route = Route::check(&hosts, options, Depth::Rate);
        let foresee = |entry| guest::foresee(entry, &hosts, options, route.as_ref());
        report.guests = chosen.iter().map(foresee).collect();
        return Ok(report);
    }

    while !chosen.is_empty() {
        report.guests.extend(move_all(&chosen, &hosts, options, interrupt, observer));
        chosen.clear();
        if options.guests.is_empty() {
            // A guest that has started or arrived meanwhile would be left on a host that seems empty.
            chosen = hosts::guests_of(&hosts.source.virsh).unwrap_or_default();
            chosen.retain(|entry| entry.is_active && report.admit(entry));
        }
    }
    report.guests.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(report)
}

fn move_all(
    entries: &[Entry],
    hosts: &Hosts,
    options: &Options,
    interrupt: &Interrupt,
    observer: &impl Observer,
) -> Vec<GuestReport> {
    let (queue, ports) = (Mutex::new(entries.iter()), &PortPool::new());
    let next = || queue.lock().expect("taking an entry cannot panic").next();
    let move_one = |entry: &Entry| {
        let watcher = &observer.begin(&entry.name);
        guest::evacuate(entry, &attempt::Context { hosts, options, interrupt, ports, watcher })
    };
    let work =
        || Vec::from_iter(std::iter::from_fn(next).map(move_one).inspect(|it| observer.ended(it)));
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..options.at_once.get()).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(|it| it.join().expect("a worker has panicked")).collect()
    })
}
