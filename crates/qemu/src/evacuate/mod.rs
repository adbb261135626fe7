//! Moves libvirt's guests to another host, a few at a time, and says where each is afterwards.
//!
//! For each guest, `route` checks the relays, `plan` lists the ways to try, `attempt` runs one
//! `virsh migrate`, and `verdict` finds the guest. `guest` goes through these steps.

mod attempt;
mod disks;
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

use self::hosts::Hosts;
pub use self::hosts::host_in_uri;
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
    let chosen = hosts.choose(&options.guests)?;
    let mut report = Report::new(options, &hosts);
    if options.dry_run {
        let route = Route::check(&hosts, options, Depth::Rate);
        let foresee = |entry| guest::foresee(entry, &hosts, options, route.as_ref());
        report.guests = chosen.into_iter().map(foresee).collect();
        return Ok(report);
    }

    let (queue, ports) = (Mutex::new(chosen.into_iter()), PortPool::new());
    let next = || queue.lock().expect("taking an entry cannot panic").next();
    let move_one = |entry: &hosts::Entry| {
        let watcher = observer.begin(&entry.name);
        let context = attempt::Context {
            hosts: &hosts,
            options,
            interrupt,
            ports: &ports,
            watcher: &watcher,
        };
        guest::evacuate(entry, &context)
    };
    let work =
        || Vec::from_iter(std::iter::from_fn(next).map(move_one).inspect(|it| observer.ended(it)));
    report.guests = thread::scope(|scope| {
        let workers = Vec::from_iter((0..options.at_once.get()).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(|it| it.join().expect("a worker has panicked")).collect()
    });
    report.guests.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(report)
}
