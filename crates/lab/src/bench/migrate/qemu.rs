//! The ways between two QEMUs. Each is timed until the guest runs on the destination.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::course::{self, Course};
use super::heat::{Lap, Track};
use super::relay::Relays;
use super::ways::Way;
use crate::{Link, Qemu, Timing, Transfer, Unfinished, free_port};

/// The quickest cipher that GnuTLS has.
const TLS_PRIORITY: &str = "NORMAL:-CIPHER-ALL:+AES-128-GCM";
/// The default of `pageferry migrate --max-downtime`.
const COMMAND_DOWNTIME: Duration = Duration::from_millis(30);

pub(super) fn run(
    course: &Course,
    way: Way,
    channels: usize,
    track: Track<'_>,
) -> anyhow::Result<Lap> {
    let wrapper = if way.is_rdma() { soft_device(course)? } else { Vec::new() };
    let address = free_port(course::destination_host())?;
    let relays = way.is_relayed().then(|| Relays::to(address, course)).transpose()?;
    let link = course.link_to(address)?;
    let entrance =
        relays.as_ref().map(|relays| relays.entrance).or(link.as_ref().map(Link::address));
    let mut pair = Pair {
        source: Qemu::source(&course.machine, &wrapper)?,
        destination: Qemu::destination(&course.machine, &wrapper)?,
        address,
        entrance: entrance.unwrap_or(address),
        course,
    };
    let (ram, is_saved) = (&pair.source.ram, course.machine.saved.is_some());
    if !is_saved {
        course.content.pour(course.machine.ram_size(), |offset, bytes| ram.write(offset, bytes))?;
    }
    if way.is_tls() {
        pair.share_a_tls_key()?;
    }

    let (compare, arrives_paused) = (track.compare, !matches!(way, Way::Command | Way::Postcopy));
    let mut lap = track.run(|| {
        let before = pair.processor_time()?;
        let mut timing =
            if way == Way::Command { pair.by_command()? } else { pair.by_qmp(way, channels)? };
        if arrives_paused && !is_saved {
            pair.resume(&mut timing)?;
        }
        let processor_time = pair.processor_time()? - before;
        anyhow::Ok(Lap { timing, processor_time, ..Lap::default() })
    })?;

    let Pair { source, destination, .. } = &mut pair;
    lap.qemu_peak_bytes = source.peak_memory().max(destination.peak_memory());
    let unlike = if !is_saved {
        destination.wait_for_a_tick()?;
        destination.monitor.run("stop")?;
        compare.then(|| source.ram.pages_unlike_successor(&destination.ram))
    } else if arrives_paused {
        // Nobody knows what a saved guest writes, so it is compared before it runs, with the clock stopped.
        let unlike = compare.then(|| source.ram.pages_unlike(&destination.ram));
        pair.resume(&mut lap.timing)?;
        unlike
    } else {
        None
    };
    Ok(Lap { ram_identical: unlike.transpose()?.map(|pages| pages.is_empty()), ..lap })
}

fn soft_device(course: &Course) -> io::Result<Vec<OsString>> {
    let mut words = vec![std::env::current_exe()?.into(), "run".into(), "--device=soft".into()];
    if let Some(key) = &course.args.key {
        words.extend(["--key".into(), std::path::absolute(key)?.into()]);
    }
    words.push("--".into());
    Ok(words)
}

struct Pair<'a> {
    source: Qemu,
    destination: Qemu,
    /// Where the destination listens.
    address: SocketAddr,
    /// Where the source connects.
    entrance: SocketAddr,
    course: &'a Course<'a>,
}

impl Pair<'_> {
    fn processor_time(&self) -> io::Result<Duration> {
        Ok(self.source.processor_time()? + self.destination.processor_time()?)
    }

    fn by_qmp(&mut self, way: Way, channels: usize) -> anyhow::Result<Timing> {
        let Self { source, destination, address, entrance, course } = self;
        let scheme = if way.is_rdma() { "rdma" } else { "tcp" };
        let mut transfer = Transfer::new(format!("{scheme}:{address}"), &[]);
        transfer.via = Some(format!("{scheme}:{entrance}"));
        transfer.parameters["downtime-limit"] = json!(course.args.max_downtime.as_millis());
        if way.is_multifd() {
            transfer.capabilities.push("multifd");
            transfer.parameters["multifd-channels"] = json!(channels);
        }
        match way {
            Way::RdmaPinAll => transfer.capabilities.push("rdma-pin-all"),
            Way::MultifdZstd => transfer.parameters["multifd-compression"] = json!("zstd"),
            Way::Xbzrle => {
                transfer.capabilities.push("xbzrle");
                transfer.parameters["xbzrle-cache-size"] =
                    json!(course.machine.ram_size().next_power_of_two());
            }
            Way::Postcopy => {
                transfer.capabilities.push("postcopy-ram");
                transfer.postcopy = true;
            }
            way if way.is_tls() => transfer.parameters["tls-creds"] = json!("tls"),
            _ => {}
        }
        transfer.run(source, destination, course.args.timeout, &course.interrupt)
    }

    /// Lets the guest run on the destination, and adds the time for that to `timing`.
    fn resume(&mut self, timing: &mut Timing) -> anyhow::Result<()> {
        let began = Instant::now();
        self.destination.monitor.run("cont")?;
        let resuming = began.elapsed();
        timing.total += resuming;
        timing.blackout += resuming;
        Ok(())
    }

    fn by_command(&self) -> anyhow::Result<Timing> {
        let (began, downtime) =
            (Instant::now(), self.course.args.max_downtime.max(COMMAND_DOWNTIME));
        let output = Command::new(std::env::current_exe()?)
            .args(["migrate", "--json", "--progress=none", "--no-throttle"])
            .args(["--from".into(), self.source.spare_monitor()])
            .args(["--to".into(), self.destination.spare_monitor()])
            .args([format!("--address={}", self.entrance), format!("--listen={}", self.address)])
            .arg(format!("--max-downtime={}ms", downtime.as_millis()))
            .arg(format!("--timeout={}ms", self.course.args.timeout.as_millis()))
            .output()?;
        let report: Value = serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        // It gives up before the timeout when more passes would not help.
        let gave_up = began.elapsed() >= self.course.args.timeout
            || report["reason"].as_str().is_some_and(|why| why.contains("does not converge"));
        ensure!(!(gave_up && report["outcome"] == "stayed"), Unfinished(began.elapsed()));
        let time = |name: &str| {
            let milliseconds = report[name].as_f64().filter(|_| output.status.success());
            let milliseconds =
                milliseconds.with_context(|| format!("the guest did not move: {report}"))?;
            anyhow::Ok(Duration::from_secs_f64(milliseconds / 1e3))
        };
        Ok(Timing { total: time("total_ms")?, blackout: time("downtime_ms")? })
    }

    fn share_a_tls_key(&mut self) -> anyhow::Result<()> {
        // It protects a throwaway guest on loopback, so it need not be unguessable.
        let key = format!("qemu:{:032x}\n", fastrand::u128(..));
        for (qemu, endpoint) in [(&mut self.source, "client"), (&mut self.destination, "server")] {
            std::fs::write(qemu.folder().join("keys.psk"), &key)?;
            let object = json!({"qom-type": "tls-creds-psk", "id": "tls", "dir": ".", "endpoint": endpoint, "priority": TLS_PRIORITY});
            qemu.monitor.call("object-add", object)?;
        }
        Ok(())
    }
}
