//! Times one registration and its release, in each way in turn.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use pageferry_verbs::memory::{Memory, MemoryError, PageSize, Pages};
use pageferry_verbs::{
    Access, Device, Domain, Policy, QueuePair, QueuePairConfig, RegionReport, tuned,
};

use super::plain;
use super::report::{Figures, Row};

const ACCESS: Access = Access::all_remote();
const PATIENCE: Duration = Duration::from_secs(10);
/// Small regions are timed in batches of up to this many bytes, and this many regions.
const BATCH: (usize, usize) = (4 << 20, 32);

/// Where the memory comes from.
#[derive(Clone, Copy, strum::Display)]
pub(super) enum Source {
    /// Mapped beforehand, and never touched.
    #[strum(to_string = "{0}, cold")]
    Cold(Pages),
    /// Mapped and faulted in beforehand.
    #[strum(to_string = "{0}, warm")]
    Warm(Pages),
    /// Allocated and freed within the time: by malloc, or on the largest pages to be had.
    #[strum(to_string = "allocated")]
    Allocated,
}

/// Who registers it.
#[derive(Clone, Copy, strum::Display)]
pub(super) enum Way {
    #[strum(to_string = "ibv_reg_mr")]
    Plain,
    #[strum(to_string = "{0}")]
    Planned(Policy),
}

impl Source {
    /// Whether `size` fills at least one page.
    pub(super) fn suits(self, size: usize) -> bool {
        match self {
            Self::Cold(pages) | Self::Warm(pages) => match pages {
                Pages::Huge1G => size >= PageSize::HUGE_1G.bytes(),
                Pages::Huge2M | Pages::Transparent => size >= PageSize::HUGE_2M.bytes(),
                Pages::Best | Pages::Plain => true,
            },
            Self::Allocated => true,
        }
    }

    /// Whether this host has such memory now.
    pub(super) fn check(self, size: usize) -> Result<(), MemoryError> {
        match self {
            Self::Cold(pages) | Self::Warm(pages) => Memory::allocate(size, pages).map(drop),
            Self::Allocated => Ok(()),
        }
    }

    fn prepare(self, size: usize) -> Result<Option<Arc<Memory>>, MemoryError> {
        let (Self::Cold(pages) | Self::Warm(pages)) = self else { return Ok(None) };
        let memory = Memory::allocate(size, pages)?;
        if matches!(self, Self::Warm(_)) {
            memory.prefault()?;
        }
        Ok(Some(Arc::new(memory)))
    }
}

fn batch_len(size: usize) -> usize {
    (BATCH.0 / size).clamp(1, BATCH.1)
}

/// The times for one region.
struct Sample {
    register: Duration,
    release: Duration,
    /// Until the pages were really given back.
    unpin: Duration,
}

pub(super) struct Bench {
    domain: Domain,
    plain: Option<plain::Domain>,
    address: Option<IpAddr>,
}

impl Bench {
    pub(super) fn new(device: &Device, address: Option<IpAddr>) -> anyhow::Result<Self> {
        let attributes = device.attributes();
        let plain = attributes.pins().then(|| plain::Domain::open(&attributes.name)).transpose()?;
        let bench = Self { domain: device.domain()?, plain, address };
        bench.ended_connection().context("cannot connect the device to itself")?;
        Ok(bench)
    }

    /// One row for each way. They take turns, so that a busy host slows all alike.
    pub(super) fn compare(
        &self,
        source: Source,
        size: usize,
        ways: &[Way],
        rounds: u16,
    ) -> Vec<Row> {
        let repeats = usize::from(rounds) * batch_len(size);
        let mut results: Vec<anyhow::Result<Vec<Sample>>> =
            ways.iter().map(|_| Ok(Vec::new())).collect();
        let mut reports = vec![None; ways.len()];
        for turn in
            (0..repeats).flat_map(|round| (0..ways.len()).map(move |n| (n + round) % ways.len()))
        {
            let Ok(samples) = &mut results[turn] else { continue };
            match self.sample(source, size, ways[turn], &mut reports[turn]) {
                Ok(sample) => samples.push(sample),
                Err(error) => results[turn] = Err(error),
            }
        }
        let row = |((way, samples), report): ((&Way, anyhow::Result<Vec<Sample>>), _)| Row {
            memory: source.to_string(),
            size_bytes: size as u64,
            way: way.to_string(),
            figures: samples.as_ref().ok().map(|samples| figures(samples, report)),
            error: samples.err().map(|error| format!("{error:#}")),
        };
        ways.iter().zip(results).zip(reports).map(row).collect()
    }

    fn sample(
        &self,
        source: Source,
        size: usize,
        way: Way,
        report: &mut Option<RegionReport>,
    ) -> anyhow::Result<Sample> {
        // These handles stay, so that a release does not include unmapping.
        let batch: Vec<_> =
            (0..batch_len(size)).map(|_| source.prepare(size)).collect::<Result<_, _>>()?;
        match way {
            Way::Plain => {
                let domain = self.plain.as_ref().context("the soft device has no plain library")?;
                self.time(&batch, |_| {}, |memory| Ok(domain.register(memory, size, ACCESS)?))
            }
            Way::Planned(policy) => {
                let domain = self.domain.clone().with_policy(policy);
                let inspect = |region: &pageferry_verbs::Region| {
                    report.get_or_insert_with(|| region.report());
                };
                self.time(&batch, inspect, |memory| match memory {
                    Some(memory) => Ok(domain.register(memory.clone(), ACCESS)?),
                    None => Ok(domain.allocate(size, ACCESS)?),
                })
            }
        }
    }

    fn time<R>(
        &self,
        batch: &[Option<Arc<Memory>>],
        inspect: impl FnOnce(&R),
        register: impl Fn(Option<&Arc<Memory>>) -> anyhow::Result<R>,
    ) -> anyhow::Result<Sample> {
        let (count, mut regions) = (u32::try_from(batch.len())?, Vec::with_capacity(batch.len()));
        let began = Instant::now();
        for memory in batch {
            regions.push(register(memory.as_ref())?);
        }
        let register = began.elapsed() / count;
        inspect(&regions[0]);
        let _queue_pairs = self.ended_connection()?;
        let began = Instant::now();
        regions.clear();
        let release = began.elapsed() / count;
        tuned::wait_for_releases()?;
        Ok(Sample { register, release, unpin: began.elapsed() / count })
    }

    /// What a domain holds when a migration has just ended. Without an address, a queue pair is
    /// simply put in the state in which a disconnect leaves it.
    fn ended_connection(&self) -> pageferry_verbs::Result<Vec<QueuePair>> {
        let device = self.domain.device();
        let config = QueuePairConfig::new(&device.completion_queue(4)?);
        let near = self.domain.queue_pair(config.clone())?;
        let Some(ip) = self.address else { return near.fail().map(|()| vec![near]) };
        let (far, listener) = (self.domain.queue_pair(config)?, device.listen((ip, 0).into())?);
        let dialled = device.connect(&near, listener.local_addr(), b"")?;
        let accepted = listener.next(PATIENCE)?.accept(&far, b"")?;
        dialled.wait_established()?;
        accepted.wait_established()?;
        dialled.disconnect();
        accepted.wait_ended(PATIENCE)?;
        dialled.wait_ended(PATIENCE)?;
        Ok(vec![near, far])
    }
}

fn figures(samples: &[Sample], report: Option<RegionReport>) -> Figures {
    let median = |of: fn(&Sample) -> Duration| {
        let mut times: Vec<_> = samples.iter().map(of).collect();
        times.sort();
        times[times.len() / 2].as_secs_f64()
    };
    Figures {
        register_seconds: median(|sample| sample.register),
        release_seconds: median(|sample| sample.release),
        unpin_seconds: median(|sample| sample.unpin),
        strategy: report.as_ref().map(|report| report.registration.strategy.to_string()),
        page_bytes: report.as_ref().map(|report| report.page_size.bytes() as u64),
        entries: report.map(|report| report.entries),
    }
}
