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

use self::attempt::Context;
pub use self::guard::serve as serve_as_guard;
use self::hosts::{Entry, Hosts};
pub use self::options::{Options, Sharing};
pub use self::report::{GuestReport, Report, Way, printable};
use self::route::{PortPool, Route};
use crate::interrupt::Interrupt;
use crate::migrate::Watcher;

/// Moves the guests. An error means that none was touched.
///
/// `watch` gives the watcher for the guest of that name, which is dropped when its move ends.
/// `ended` hears of each guest that has been dealt with.
pub fn evacuate<W: Watcher>(
    options: &Options,
    interrupt: &Interrupt,
    watch: impl Fn(&str) -> W + Sync,
    ended: impl Fn(&GuestReport) + Sync,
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

    let (hosts, ports) = (&hosts, &PortPool::new());
    let move_one = |entry: &Entry| {
        let guest = {
            let watcher = &watch(&entry.name);
            guest::evacuate(entry, &Context { hosts, options, interrupt, ports, watcher })
        };
        ended(&guest);
        guest
    };
    while !chosen.is_empty() {
        report.guests.extend(side_by_side(&chosen, options.at_once.get(), move_one));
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

/// Does `work` on each of `entries`, on `threads` threads.
fn side_by_side<T: Send>(
    entries: &[Entry],
    threads: u8,
    work: impl Fn(&Entry) -> T + Sync,
) -> Vec<T> {
    let queue = Mutex::new(entries.iter());
    let next = || queue.lock().expect("taking an entry cannot panic").next();
    let work = || Vec::from_iter(std::iter::from_fn(next).map(&work));
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(|it| it.join().expect("a worker has panicked")).collect()
    })
}
