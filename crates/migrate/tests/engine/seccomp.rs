//! The engine under a filter that allows only what it lists. The hook and the device's threads
//! belong to the whole process, so each test runs in a process of its own.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs, io, thread};

use pageferry_migrate::seccomp::{IOCTLS, SYSTEM_CALLS, set_thread_hook};
use pageferry_migrate::verbs::{Device, KeyFile, Security, SoftConfig};
use pageferry_migrate::vm_memory::{Bytes, FileOffset, GuestAddress};
use pageferry_migrate::{BitmapTracker, Deadline, DirtyTracker, Pinning};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::fixture::{
    GuestMemory, Hosts, MIB, Mount, Puppet, REGION, advised_shared_memory, assert_same,
    empty_memory, filled_memory, moved, shared_memory, stayed, userfault_tracker,
};
use crate::relay::Relay;

/// Whether this is the test's own process. If not, that has run and passed.
fn is_alone() -> bool {
    const MARK: &str = "PAGEFERRY_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = test.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let advice = "after SIGSYS, `strace -f` shows the call that is not listed";
    assert!(text.contains("1 passed"), "{}; {advice}\n{text}", output.status);
    false
}

/// Runs `work` on a thread that may make only the listed calls, as may the threads that it starts.
/// The engine's threads also apply the filter themselves.
fn confined(work: impl FnOnce() + Send) {
    let mut rules: BTreeMap<_, _> = SYSTEM_CALLS.iter().map(|&call| (call, Vec::new())).collect();
    let requests = IOCTLS.iter().map(|&request| {
        let is_it =
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, request.into());
        SeccompRule::new(vec![is_it.unwrap()]).unwrap()
    });
    *rules.get_mut(&libc::SYS_ioctl).unwrap() = requests.collect();
    let (refuse, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
    let filter = SeccompFilter::new(rules, refuse, allow, env::consts::ARCH.try_into().unwrap());
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let own = program.clone();
    set_thread_hook(move || seccompiler::apply_filter(&own).map_err(io::Error::other)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| seccompiler::apply_filter(&program).map(|()| work()).unwrap());
    });
}

fn hosts(security: Security) -> Hosts {
    let device = Device::soft(SoftConfig { security, ..SoftConfig::default() });
    Hosts::on(&device, Ipv4Addr::LOCALHOST.into())
}

fn huge_memory(mount: &Mount) -> GuestMemory {
    let file = tempfile::tempfile_in(&mount.0).unwrap();
    file.set_len(8 << 20).unwrap();
    let region = (GuestAddress(0), 8 * MIB, Some(FileOffset::new(file, 0)));
    GuestMemory::from_ranges_with_files([region]).unwrap()
}

#[test]
fn every_kind_of_migration_makes_only_the_listed_calls() {
    if !is_alone() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let key = KeyFile::generate(folder.path().join("key")).unwrap();
    let mut pairs =
        vec![[filled_memory(1), empty_memory()], [shared_memory(), advised_shared_memory()]];
    let huge = Mount::huge(16);
    pairs.extend(huge.as_ref().map(|mount| [huge_memory(mount), huge_memory(mount)]));
    let mut guests: Vec<_> = pairs[..2].iter().map(|[from, _]| Puppet::writing(from, 8)).collect();
    guests.push(Puppet::new());
    #[cfg(target_arch = "x86_64")]
    let machines = crate::kvm::machines();
    let (slow_address, relay) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    let relay_maker = thread::spawn(move || {
        let slow = Relay::to(slow_address.1.recv().unwrap(), 20_000_000);
        relay.0.send(slow.address).unwrap();
        slow
    });

    let pairs = &pairs;
    confined(move || {
        let keyed = || hosts(Security::Key(KeyFile::open(key.path()).unwrap()));
        for ([from, to], guest) in pairs.iter().zip(&mut guests) {
            from.write_slice(&vec![1; MIB], GuestAddress(0)).unwrap();
            let mut trackers: Vec<Box<dyn DirtyTracker>> = vec![Box::new(BitmapTracker::new(from))];
            trackers.extend(userfault_tracker(from).map(|tracker| Box::new(tracker) as _));
            for (mut tracker, hosts) in
                trackers.into_iter().zip([keyed(), hosts(Security::Insecure)])
            {
                let ram = pageferry_migrate::Ram::new(to).unwrap().assume_zeroed();
                moved(hosts.migrate_into(&mut *tracker, (from, guest), (&ram, &mut Puppet::new())));
                assert_same(from, to);
            }
        }
        #[cfg(target_arch = "x86_64")]
        if let Some([mut from, mut to]) = machines {
            crate::fixture::handed_over(keyed().hand_over(&mut from, &mut to));
        }

        // Compression, differences, chunks and an abort.
        let (from, to, mut slow) = (filled_memory(2), filled_memory(3), keyed());
        from.write_slice(&vec![1; REGION / 2], GuestAddress(0)).unwrap();
        slow_address.0.send(slow.address).unwrap();
        (slow.address, slow.source.pinning) = (relay.1.recv().unwrap(), Pinning::Within(16 << 20));
        let report = moved(slow.migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())));
        assert!(report.traffic.wire_bytes > 0);
        slow.source.deadline = Some(Deadline::Cancel(report.total / 8));
        let to = empty_memory();
        stayed(slow.migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())));
    });
    drop(relay_maker.join());
}

#[test]
fn the_hook_runs_on_every_thread_and_can_be_set_only_once() {
    if !is_alone() {
        return;
    }
    let hooked = Arc::new(Mutex::new(Vec::new()));
    let seen = hooked.clone();
    set_thread_hook(move || {
        seen.lock().unwrap().push(thread::current().name().unwrap().to_owned());
        Ok(())
    })
    .unwrap();
    let (from, to) = (filled_memory(1), empty_memory());
    moved(
        hosts(Security::Insecure).migrate((&from, &mut Puppet::new()), (&to, &mut Puppet::new())),
    );
    pageferry_migrate::verbs::memory::map_in_parallel(&[(); 2], 2, |()| ());

    let name = |task: io::Result<fs::DirEntry>| fs::read_to_string(task?.path().join("comm"));
    let alive = fs::read_dir("/proc/self/task").unwrap().flat_map(name);
    let device_threads = alive.filter(|name| name.starts_with("pageferry-"));
    let hooked = hooked.lock().unwrap();
    for name in device_threads.chain(["pageferry-0", "pf-lookup", "pf-walk"].map(Into::into)) {
        assert!(hooked.iter().any(|seen| seen == name.trim()), "{name} is not in {hooked:?}");
    }
    assert!(set_thread_hook(|| Ok(())).is_err());
}

#[test]
fn a_thread_whose_hook_fails_does_no_work() {
    if !is_alone() {
        return;
    }
    set_thread_hook(|| Err(io::Error::other("no filter"))).unwrap();
    let listened = Device::soft(SoftConfig::default()).listen((Ipv4Addr::LOCALHOST, 0).into());
    let error = listened.err().unwrap().to_string();
    assert!(error.contains("the thread hook failed: no filter"), "{error}");
    let workers = pageferry_migrate::verbs::memory::map_in_parallel(&[(); 8], 4, |()| {
        thread::sleep(std::time::Duration::from_millis(2));
        thread::current().id()
    });
    assert_eq!(workers, [thread::current().id(); 8]);
}

#[test]
fn a_hook_that_comes_after_the_first_thread_is_refused() {
    let _listening = hosts(Security::Insecure);
    assert!(set_thread_hook(|| Ok(())).unwrap_err().to_string().contains("before any other use"));
}
