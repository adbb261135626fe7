//! Guests without processors, and two hosts to move them between.

use std::fmt::Display;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pageferry_migrate::verbs::{Device, Listener, SoftConfig};
use pageferry_migrate::vm_memory::bitmap::AtomicBitmap;
use pageferry_migrate::vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
};
use pageferry_migrate::{
    Arrival, BitmapTracker, DestinationVm, DirtyTracker, Failure, Handover, HookResult, Migration,
    Pinning, Ram, Report, SourceVm, Stayed, UserfaultTracker, Vm,
};
use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::TempDir;

pub(crate) type GuestMemory = GuestMemoryMmap<AtomicBitmap>;

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const HIGH: u64 = 4 << 30;
/// Of each of the two regions.
pub(crate) const REGION: usize = 16 * MIB;

/// Skips a test that lacks `what`, unless CI is set.
pub(crate) fn need<T>(what: &str, found: Result<T, impl Display>) -> Option<T> {
    let lacking = |error| {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}: {error}");
        eprintln!("skipped: this test needs {what}: {error}");
    };
    found.map_err(lacking).ok()
}

/// A file system of our own.
pub(crate) struct Mount(pub(crate) TempDir);

impl Mount {
    pub(crate) fn new(kind: &str, options: &str) -> Option<Self> {
        let folder = TempDir::new().unwrap();
        let mut mount = Command::new("mount");
        let output =
            mount.args(["-t", kind, "-o", options, "none"]).arg(folder.path()).output().unwrap();
        let mounted = output.status.success().then_some(());
        let what = format!("to mount {kind} with {options}");
        need(&what, mounted.ok_or(String::from_utf8_lossy(&output.stderr)))?;
        Some(Self(folder))
    }

    /// Sets this many MiB of the 2 MiB pool aside, whatever other tests take from it.
    pub(crate) fn huge(mebibytes: usize) -> Option<Self> {
        Self::new("hugetlbfs", &format!("pagesize=2M,size={mebibytes}M,min_size={mebibytes}M"))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.0.path()).status();
    }
}

/// The device under test, and its address.
pub(crate) fn site() -> (Device, IpAddr) {
    let Ok(name) = std::env::var("PAGEFERRY_TEST_DEVICE") else {
        return (Device::soft(SoftConfig::default()), Ipv4Addr::LOCALHOST.into());
    };
    let ip = std::env::var("PAGEFERRY_TEST_ADDR").ok().and_then(|text| text.trim().parse().ok());
    (
        Device::nic(Some(name.trim())).unwrap(),
        ip.expect("set PAGEFERRY_TEST_ADDR to the NIC's IP address"),
    )
}

pub(crate) fn empty_memory() -> GuestMemory {
    GuestMemory::from_ranges(&[(GuestAddress(0), REGION), (GuestAddress(HIGH), REGION)]).unwrap()
}

pub(crate) fn userfault_tracker(memory: &GuestMemory) -> Option<UserfaultTracker> {
    let tracker = |memory: &GuestMemory| UserfaultTracker::new(&Ram::new(memory).unwrap());
    need("asynchronous userfaultfd", tracker(&empty_memory()).start())?;
    Some(tracker(memory))
}

pub(crate) fn shared_memory() -> GuestMemory {
    let regions = [0, HIGH].map(|start| {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(REGION as u64).unwrap();
        (GuestAddress(start), REGION, Some(FileOffset::new(file, 0)))
    });
    GuestMemory::from_ranges_with_files(regions).unwrap()
}

/// Shared memory for which huge pages are asked, as Cloud Hypervisor and QEMU do.
#[allow(unsafe_code)]
pub(crate) fn advised_shared_memory() -> GuestMemory {
    let memory = shared_memory();
    for region in memory.iter() {
        // SAFETY: the region is mapped, and this advice changes no byte.
        unsafe { libc::madvise(region.as_ptr().cast(), REGION, libc::MADV_HUGEPAGE) };
    }
    memory
}

/// Runs of noise and of untouched pages.
pub(crate) fn filled_memory(seed: u64) -> GuestMemory {
    let (memory, mut dice) = (empty_memory(), fastrand::Rng::with_seed(seed));
    let mut noise = vec![0; 2 * MIB];
    dice.fill(&mut noise);
    for start in [0, HIGH] {
        for _ in 0..12 {
            let (len, offset) = (dice.usize(1..2 * MIB), dice.usize(..REGION - 2 * MIB));
            memory.write_slice(&noise[..len], GuestAddress(start + offset as u64)).unwrap();
        }
    }
    memory
}

#[track_caller]
pub(crate) fn assert_same(one: &GuestMemory, other: &GuestMemory) {
    let mut pieces = [vec![0; MIB], vec![0; MIB]];
    for region in one.iter() {
        for offset in (0..region.len()).step_by(MIB) {
            let at = GuestAddress(region.start_addr().0 + offset);
            let lens =
                [one.read(&mut pieces[0], at).unwrap(), other.read(&mut pieces[1], at).unwrap()];
            assert!(lens[0] == lens[1] && pieces[0] == pieces[1], "the MiB at {:#x} differs", at.0);
        }
    }
}

type Script = Box<dyn FnMut(&'static str) -> HookResult + Send>;

/// A machine that notes its hooks, and runs a script in each.
pub(crate) struct Puppet {
    pub(crate) calls: Vec<&'static str>,
    pub(crate) state: Vec<u8>,
    pub(crate) throttle: Arc<AtomicU8>,
    scribbler: Option<Scribbler>,
    script: Script,
}

impl Puppet {
    pub(crate) fn new() -> Self {
        Self::scripted(|_| Ok(()))
    }

    pub(crate) fn scripted(
        script: impl FnMut(&'static str) -> HookResult + Send + 'static,
    ) -> Self {
        let (calls, state, throttle) = Default::default();
        Self { calls, state, throttle, scribbler: None, script: Box::new(script) }
    }

    pub(crate) fn failing_in(hook: &'static str) -> Self {
        Self::scripted(move |called| if called == hook { Err("no luck".into()) } else { Ok(()) })
    }

    /// With a thread that writes `pages` pages of `memory` each millisecond.
    pub(crate) fn writing(memory: &GuestMemory, pages: usize) -> Self {
        Self { scribbler: Some(Scribbler::start(memory.clone(), pages)), ..Self::new() }
    }

    fn call(&mut self, hook: &'static str) -> HookResult {
        self.calls.push(hook);
        (self.script)(hook)
    }

    fn set_running(&self, running: bool) {
        self.scribbler.iter().for_each(|writer| *writer.shared.running.lock().unwrap() = running);
    }
}

impl Vm for Puppet {
    fn pause(&mut self) -> HookResult {
        self.set_running(false);
        self.call("pause")
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        self.call("save").map(|()| self.state.clone())
    }

    fn load(&mut self, state: &[u8]) -> HookResult {
        self.state = state.to_vec();
        self.call("load")
    }

    fn resume(&mut self) -> HookResult {
        self.set_running(true);
        self.call("resume")
    }

    fn throttle(&mut self, percent: u8) {
        self.throttle.store(percent, Ordering::Relaxed);
    }
}

/// An emulated device that writes all over the guest's memory, zeros too.
struct Scribbler {
    shared: Arc<Controls>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Controls {
    running: Mutex<bool>,
    done: AtomicBool,
}

impl Scribbler {
    fn start(memory: GuestMemory, pages: usize) -> Self {
        let shared = Arc::new(Controls { running: Mutex::new(true), ..Controls::default() });
        let (controls, mut dice) = (shared.clone(), fastrand::Rng::with_seed(7));
        let thread = thread::spawn(move || {
            while !controls.done.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(1));
                let running = controls.running.lock().unwrap();
                for _ in 0..if *running { pages } else { 0 } {
                    let at = dice.u64(0..2) * HIGH + dice.u64(..REGION as u64 - 4096);
                    let mut bytes = [0; 4096];
                    if dice.u8(0..4) > 0 {
                        dice.fill(&mut bytes);
                    }
                    memory
                        .write_slice(&bytes[..dice.usize(2048..=4096)], GuestAddress(at))
                        .unwrap();
                }
            }
        });
        Self { shared, thread: Some(thread) }
    }
}

impl Drop for Scribbler {
    fn drop(&mut self) {
        self.shared.done.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

/// The settings of both ends, and where the source calls.
pub(crate) struct Hosts {
    pub(crate) source: Migration,
    pub(crate) destination: Migration,
    pub(crate) listener: Listener,
    pub(crate) address: SocketAddr,
}

pub(crate) type Outcomes = (Result<Report, Failure>, Result<Arrival, Failure>);
type Ending<T> = Result<Handover<T>, Stayed<T>>;
type Handovers = (Ending<Report>, Ending<Arrival>);

impl Hosts {
    pub(crate) fn new() -> Self {
        let (device, ip) = site();
        Self::on(&device, ip)
    }

    /// A device that pins gets a budget of a quarter of the usual guest.
    pub(crate) fn on(device: &Device, ip: IpAddr) -> Self {
        let listener = device.listen((ip, 0).into()).unwrap();
        let mut source = Migration::new(device);
        if device.attributes().pins() {
            source.pinning = Pinning::Within(2 * REGION as u64 / 4);
        }
        // A loaded machine must not make a test throttle or give up.
        source.max_downtime = Duration::from_secs(60);
        Self { destination: source.clone(), source, address: listener.local_addr(), listener }
    }

    pub(crate) fn hand_over(
        &self,
        leaving: &mut dyn SourceVm,
        arriving: &mut (dyn DestinationVm + Send),
    ) -> Handovers {
        thread::scope(|scope| {
            let accept = || self.destination.accept(&self.listener).unwrap();
            let arrival = scope.spawn(move || accept().arrive(arriving));
            (self.source.depart(self.address, leaving), arrival.join().unwrap())
        })
    }

    pub(crate) fn migrate(
        &self,
        (from, leaving): (&GuestMemory, &mut dyn Vm),
        to: (&GuestMemory, &mut (dyn Vm + Send)),
    ) -> Outcomes {
        self.migrate_with(&mut BitmapTracker::new(from), (from, leaving), to)
    }

    pub(crate) fn migrate_with(
        &self,
        tracker: &mut dyn DirtyTracker,
        from: (&GuestMemory, &mut dyn Vm),
        (to, arriving): (&GuestMemory, &mut (dyn Vm + Send)),
    ) -> Outcomes {
        self.migrate_into(tracker, from, (&Ram::new(to).unwrap(), arriving))
    }

    pub(crate) fn migrate_into(
        &self,
        tracker: &mut dyn DirtyTracker,
        (from, leaving): (&GuestMemory, &mut dyn Vm),
        (to, arriving): (&Ram, &mut (dyn Vm + Send)),
    ) -> Outcomes {
        let from = Ram::new(from).unwrap();
        thread::scope(|scope| {
            let arrival = scope.spawn(|| self.destination.receive(&self.listener, to, arriving));
            let report = self.source.send(self.address, &from, tracker, leaving);
            if let Err(failure) = &report {
                eprintln!("the source says: {failure}");
            }
            (report, arrival.join().unwrap())
        })
    }
}

#[track_caller]
pub(crate) fn moved((report, arrival): Outcomes) -> Report {
    arrival.unwrap();
    report.unwrap()
}

#[track_caller]
pub(crate) fn handed_over(handovers: Handovers) -> (Report, Arrival) {
    match handovers {
        (Ok(Handover::Moved(report)), Ok(Handover::Moved(arrival))) => (report, arrival),
        other => panic!("it did not move: {other:?}"),
    }
}

/// The two causes.
#[track_caller]
pub(crate) fn stayed(outcomes: Outcomes) -> [String; 2] {
    match outcomes {
        (Err(Failure::Stayed(one)), Err(Failure::Stayed(other))) => {
            [one, other].map(|cause| cause.to_string())
        }
        other => panic!("it did not stay: {other:?}"),
    }
}
