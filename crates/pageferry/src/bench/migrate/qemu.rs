//! The ways between two QEMUs. Each is timed until the guest runs on the destination.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::{Value, json};

use super::course::{self, Course};
use super::heat::{Lap, Track};
use super::relay::Relays;
use super::ways::Way;
use crate::lab::{Qemu, Timing, Transfer, free_port};

/// The quickest cipher that GnuTLS has.
const TLS_PRIORITY: &str = "NORMAL:-CIPHER-ALL:+AES-128-GCM";

pub(super) fn run(
    course: &Course,
    way: Way,
    channels: usize,
    track: Track<'_>,
) -> anyhow::Result<Lap> {
    let wrapper = if way.is_rdma() { soft_device(course)? } else { Vec::new() };
    let mut pair = Pair {
        source: Qemu::source(&course.machine, &wrapper)?,
        destination: Qemu::destination(&course.machine, &wrapper)?,
        address: free_port(course::destination_host())?,
        course,
    };
    let relays = way.is_relayed().then(|| Relays::to(pair.address, course)).transpose()?;
    let ram = &pair.source.ram;
    course.content.pour(course.machine.ram_size(), |offset, bytes| ram.write(offset, bytes))?;
    if way.is_tls() {
        pair.share_a_tls_key()?;
    }

    let compare = track.compare;
    let lap = track.run(|| {
        let before = pair.processor_time()?;
        let timing = if way == Way::Command {
            pair.by_command()?
        } else {
            pair.by_qmp(way, channels, relays.as_ref())?
        };
        anyhow::Ok(Lap { processor_time: pair.processor_time()? - before, ..Lap::new(timing) })
    })?;

    let Pair { source, destination, .. } = &mut pair;
    destination.wait_for_a_tick()?;
    destination.monitor.run("stop")?;
    Ok(Lap {
        qemu_peak_bytes: source.peak_memory().max(destination.peak_memory()),
        ram_identical: !compare || source.ram.pages_unlike_successor(&destination.ram)?.is_empty(),
        ..lap
    })
}

fn soft_device(course: &Course) -> io::Result<Vec<OsString>> {
    let mut words = vec![std::env::current_exe()?.into(), "run".into(), "--device=soft".into()];
    if let Some(key) = &course.key {
        words.extend(["--key".into(), std::path::absolute(key)?.into()]);
    }
    words.push("--".into());
    Ok(words)
}

struct Pair<'a> {
    source: Qemu,
    destination: Qemu,
    address: SocketAddr,
    course: &'a Course,
}

impl Pair<'_> {
    fn processor_time(&self) -> io::Result<Duration> {
        Ok(self.source.processor_time()? + self.destination.processor_time()?)
    }

    fn by_qmp(
        &mut self,
        way: Way,
        channels: usize,
        relays: Option<&Relays>,
    ) -> anyhow::Result<Timing> {
        let Self { source, destination, address, course } = self;
        let scheme = if way.is_rdma() { "rdma" } else { "tcp" };
        let mut transfer = Transfer::new(format!("{scheme}:{address}"), &[]);
        transfer.via = relays.map(|relays| format!("tcp:{}", relays.entrance));
        transfer.parameters["downtime-limit"] = json!(course.max_downtime.as_millis());
        if way.is_multifd() {
            transfer.capabilities.push("multifd");
            transfer.parameters["multifd-channels"] = json!(channels);
        }
        match way {
            Way::RdmaPinAll => transfer.capabilities.push("rdma-pin-all"),
            Way::MultifdZstd => transfer.parameters["multifd-compression"] = json!("zstd"),
            way if way.is_tls() => transfer.parameters["tls-creds"] = json!("tls"),
            _ => {}
        }
        let copy = transfer.run(source, destination, course.timeout, &course.interrupt)?;
        let began = Instant::now();
        destination.monitor.run("cont")?;
        let resuming = began.elapsed();
        Ok(Timing { total: copy.total + resuming, blackout: copy.blackout + resuming })
    }

    fn by_command(&self) -> anyhow::Result<Timing> {
        let output = Command::new(std::env::current_exe()?)
            .args(["migrate", "--json", "--progress=none"])
            .args(["--from".into(), self.source.spare_monitor()])
            .args(["--to".into(), self.destination.spare_monitor()])
            .arg(format!("--address={}", self.address))
            .arg(format!("--timeout={}ms", self.course.timeout.as_millis()))
            .output()?;
        let report: Value = serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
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
