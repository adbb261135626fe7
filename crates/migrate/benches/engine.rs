//! The engine with a KVM guest: blackout, growth with size, and a sparse terabyte.
//!
//! `cargo bench -p pageferry-migrate -- [blackout] [scaling] [sparse]`. Both hosts are threads of
//! this process, and talk over loopback TCP.

#[cfg(target_arch = "x86_64")]
#[path = "../examples/vmm/machine.rs"]
mod machine;

use pageferry_migrate::HookResult;

fn main() -> HookResult {
    #[cfg(target_arch = "x86_64")]
    {
        let chosen: Vec<String> = std::env::args().skip(1).filter(|a| a != "--bench").collect();
        let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|word| word == name);
        wanted("blackout").then(kvm::blackout).transpose()?;
        wanted("scaling").then(kvm::scaling).transpose()?;
        wanted("sparse").then(kvm::sparse).transpose()?;
    }
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "madvise")]
mod kvm {
    use std::time::Duration;

    use pageferry_migrate::verbs::{Device, SoftConfig};
    use pageferry_migrate::vm_memory::{Bytes, GuestMemoryBackend, MemoryRegionAddress};
    use pageferry_migrate::{Handover, HookResult, Migration, Report};

    use crate::machine::{GuestMemory, Machine, guest_memory};

    const MIB: usize = 1 << 20;
    const GIB: usize = 1 << 30;
    const DIRTY_RATE: u64 = 200 << 20;
    const WORKING_SET: u64 = 256 << 20;

    pub(crate) fn blackout() -> HookResult {
        let reports = shuttle(2 * GIB, 100)?;
        let blackouts = sorted(&reports, |report| report.blackout);
        let (median, tail, worst) = (blackouts[49], blackouts[98], blackouts[99]);
        println!(
            "2 GiB, 100 runs: blackout {median:.2?} median, {tail:.2?} p99, {worst:.2?} worst"
        );
        Ok(())
    }

    pub(crate) fn scaling() -> HookResult {
        for bytes in [512 * MIB, 2 * GIB, 8 * GIB] {
            let reports = shuttle(bytes, 5)?;
            let total = sorted(&reports, |report| report.total)[2];
            let blackout = sorted(&reports, |report| report.blackout)[2];
            println!("{} MiB, median of 5: {total:.2?}, blackout {blackout:.2?}", bytes / MIB);
        }
        Ok(())
    }

    pub(crate) fn sparse() -> HookResult {
        let mut machines = [0, 1].map(|_| Machine::new(guest_memory(1024 * GIB)?, DIRTY_RATE));
        let [Ok(from), Ok(to)] = &mut machines else { return Err("no room for 1 TiB".into()) };
        fill(&from.memory, MIB, GIB)?;
        from.boot(4 << 20)?;
        let before = status_mib("VmRSS:")?;
        // Resets the peak.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let Report { total, blackout, .. } = migrate(from, to)?;
        to.run_a_lap()?;
        let grown = status_mib("VmHWM:")? - before;
        println!("1 TiB, 1 GiB touched: {total:.2?}, blackout {blackout:.2?}; grew by {grown} MiB");
        Ok(())
    }

    /// Moves a guest to and fro. A third of its memory is untouched. After a first run that does
    /// not count, the destination holds an old copy, so it takes no page faults.
    fn shuttle(bytes: usize, runs: usize) -> HookResult<Vec<Report>> {
        let (mut from, mut to) = (machine_on_huge_pages(bytes)?, machine_on_huge_pages(bytes)?);
        fill(&from.memory, 4 * MIB, 6 * MIB)?;
        from.boot(WORKING_SET)?;
        migrate(&mut from, &mut to)?;
        std::mem::swap(&mut from, &mut to);
        let before = status_mib("VmRSS:")?;
        std::fs::write("/proc/self/clear_refs", "5")?;
        let mut reports = Vec::new();
        for _ in 0..runs {
            reports.push(migrate(&mut from, &mut to)?);
            std::mem::swap(&mut from, &mut to);
        }
        from.run_a_lap()?;
        let throttled = reports.iter().filter(|report| report.throttle_percent > 0).count();
        let own = status_mib("VmHWM:")? - before;
        println!("  ({throttled} throttled; both ends' own memory peaked at {own} MiB)");
        Ok(reports)
    }

    fn machine_on_huge_pages(bytes: usize) -> HookResult<Machine> {
        let memory = guest_memory(bytes)?;
        for region in memory.iter() {
            // SAFETY: the region is mapped, and the advice changes no byte.
            unsafe { libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE) };
        }
        Machine::new(memory, DIRTY_RATE)
    }

    /// Writes `len` bytes of noise at every `step`.
    fn fill(memory: &GuestMemory, len: usize, step: usize) -> HookResult {
        let mut noise = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for region in memory.iter() {
            for offset in (0..region.size() - len).step_by(step) {
                region.write_slice(&noise, MemoryRegionAddress(offset as u64))?;
            }
        }
        Ok(())
    }

    fn migrate(from: &mut Machine, to: &mut Machine) -> HookResult<Report> {
        let [here, there] = [0, 1].map(|_| Device::soft(SoftConfig::default()));
        let listener = there.listen("127.0.0.1:0".parse()?)?;
        std::thread::scope(|scope| {
            scope.spawn(|| Migration::new(&there).accept(&listener).map(|guest| guest.arrive(to)));
            match Migration::new(&here).depart(listener.local_addr(), from)? {
                Handover::Moved(report) => Ok(report),
                Handover::InDoubt(cause, _) => Err(cause.into()),
            }
        })
    }

    fn sorted(reports: &[Report], figure: fn(&Report) -> Duration) -> Vec<Duration> {
        let mut figures: Vec<_> = reports.iter().map(figure).collect();
        figures.sort();
        figures
    }

    fn status_mib(key: &str) -> HookResult<i64> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let line = status.lines().find_map(|line| line.strip_prefix(key)).ok_or("no such line")?;
        Ok(line.trim_end_matches("kB").trim().parse::<i64>()? >> 10)
    }
}
