//! What this host offers for RDMA, and what a process's memory costs to register.

mod advice;
mod costs;
mod host;
mod process;
mod report;
mod summary;
mod ways;

use pageferry_verbs::Device;

use self::host::Host;
use self::process::Examined;
pub use self::report::Report;
pub use self::summary::Summary;
use self::ways::Ways;

/// Examines this host, and the mappings of the process `pid` from `min_size` bytes on.
pub fn examine(pid: Option<u32>, min_size: u64) -> anyhow::Result<Report> {
    let nics = Device::nics();
    let host = Host::examine(&nics)?;
    let nic = nics.iter().flatten().find(|nic| nic.attributes().active);
    let process = pid.map(|pid| Examined::of(pid, min_size, nic)).transpose()?;
    let ways = Ways::examine();
    let advice = ways.advice().into_iter().chain(advice::advise(&host, process.as_ref())).collect();
    Ok(Report { host, ways, process, advice })
}
