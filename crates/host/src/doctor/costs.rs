//! What pinning and releasing a GiB costs on this host, from a small sample.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use pageferry_units::human;
use pageferry_verbs::memory::{Memory, Pages};
use pageferry_verbs::{Device, Policy, tuned};
use rustix::io_uring::{IoringRegisterOp, io_uring_register, io_uring_setup, iovec};
use serde::Serialize;

use super::host::GUEST_ACCESS;

/// The second fits the usual memlock limit of 8 MiB.
const SAMPLE_BYTES: [usize; 2] = [32 << 20, 4 << 20];
const ROUNDS: usize = 3;
const GIB: f64 = (1 << 30) as f64;

/// For hosts that allow no measurement: what io_uring took on a two-core x86-64 virtual machine.
const USUAL_BASE: [f64; 3] = [245.0, 7.2, 4.8];
const USUAL_HUGE: [f64; 3] = [20.0, 0.4, 0.02];

#[derive(Debug, Serialize)]
pub(super) struct Costs {
    pub base_pages: Rates,
    pub huge_pages: Rates,
}

#[derive(Debug, Serialize)]
pub(super) struct Rates {
    /// For memory that has no pages yet, which pinning must allocate and clear.
    pub pin_untouched_ms_per_gib: f64,
    pub pin_ms_per_gib: f64,
    pub release_ms_per_gib: f64,
    pub measured: bool,
    pub basis: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, derive_more::Add)]
pub(super) struct Estimate {
    pub pin_ms: f64,
    pub release_ms: f64,
}

impl Costs {
    pub(super) fn measure(nic: Option<&Device>) -> Self {
        Self {
            base_pages: Rates::measure(nic, Pages::Plain, USUAL_BASE),
            huge_pages: Rates::measure(nic, Pages::Transparent, USUAL_HUGE),
        }
    }
}

impl Rates {
    pub(super) fn estimate(&self, resident_bytes: usize, untouched_bytes: usize) -> Estimate {
        let [resident, untouched] = [resident_bytes, untouched_bytes].map(|len| len as f64 / GIB);
        Estimate {
            pin_ms: resident * self.pin_ms_per_gib + untouched * self.pin_untouched_ms_per_gib,
            release_ms: (resident + untouched) * self.release_ms_per_gib,
        }
    }

    fn measure(nic: Option<&Device>, pages: Pages, usual: [f64; 3]) -> Self {
        let attempt = |len| sample(nic, pages, len).map(|rates| (rates, human::size(len as u64)));
        let found = attempt(SAMPLE_BYTES[0]).or_else(|_| attempt(SAMPLE_BYTES[1]));
        let basis = match (&found, nic) {
            (Ok((_, size)), Some(nic)) => {
                format!("{size} registered on {} just now", nic.attributes().name)
            }
            (Ok((_, size)), None) => {
                format!("{size} pinned through io_uring just now; a NIC adds its own work")
            }
            (Err(why), _) => format!("another host's figures, as measuring failed: {why}"),
        };
        let measured = found.is_ok();
        let [pin_untouched_ms_per_gib, pin_ms_per_gib, release_ms_per_gib] =
            found.map_or(usual, |(rates, _)| rates);
        Self { pin_untouched_ms_per_gib, pin_ms_per_gib, release_ms_per_gib, measured, basis }
    }
}

/// Milliseconds a GiB to pin untouched memory, to pin it again and to release it: the best of a few.
fn sample(nic: Option<&Device>, pages: Pages, len: usize) -> anyhow::Result<[f64; 3]> {
    let mut best = [Duration::MAX; 3];
    for _ in 0..ROUNDS {
        let memory = Arc::new(Memory::allocate(len, pages)?);
        let (untouched, _) = pin_and_release(nic, &memory)?;
        if pages == Pages::Transparent {
            let layout = memory.layout();
            ensure!(layout.page_size_now() > layout.page_size(), "got no transparent huge pages");
        }
        let (pin, release) = pin_and_release(nic, &memory)?;
        best = [best[0].min(untouched), best[1].min(pin), best[2].min(release)];
    }
    Ok(best.map(|time| time.as_secs_f64() * 1e3 * GIB / len as f64))
}

#[allow(unsafe_code)]
fn pin_and_release(
    nic: Option<&Device>,
    memory: &Arc<Memory>,
) -> anyhow::Result<(Duration, Duration)> {
    fn timed<T, E>(step: impl FnOnce() -> Result<T, E>) -> Result<(T, Duration), E> {
        let start = Instant::now();
        step().map(|result| (result, start.elapsed()))
    }
    let Some(nic) = nic else {
        // The kernel pins an io_uring's buffers as it pins a region.
        let buffer = iovec { iov_base: memory.start().0 as *mut _, iov_len: memory.len() };
        let (add, remove) =
            (IoringRegisterOp::RegisterBuffers, IoringRegisterOp::UnregisterBuffers);
        // SAFETY: the list has one entry, and with no request the kernel touches no buffer.
        return unsafe {
            let ring = io_uring_setup(1, &mut Default::default())?;
            let (_, pin) = timed(|| io_uring_register(&ring, add, (&raw const buffer).cast(), 1))?;
            Ok((pin, timed(|| io_uring_register(&ring, remove, std::ptr::null(), 0))?.1))
        };
    };
    let domain = nic.domain()?.with_policy(Policy::Pinned);
    let (region, pin) = timed(|| domain.register(memory.clone(), GUEST_ACCESS))?;
    let (_, release) = timed(|| {
        drop(region);
        tuned::wait_for_releases()
    })?;
    Ok((pin, release))
}
