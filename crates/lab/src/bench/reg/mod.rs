//! `pageferry bench reg`: what registering and releasing memory costs, beside the plain library.

mod measure;
mod plain;
mod report;

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, bail};
use pageferry_units::human;
use pageferry_units::input::UsageError;
use pageferry_verbs::memory::Pages;
use pageferry_verbs::{OnDemand, Policy, SoftConfig};

use self::measure::{Bench, Source, Way};
pub use self::report::Report;

/// The arguments of `bench reg`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// auto, soft, nic, or a NIC's name
    #[arg(long, default_value = "auto")]
    device: String,
    /// Sizes of region
    #[arg(long, value_delimiter = ',', default_value = "4K,1M,64M,768M", value_parser = region_size)]
    sizes: Vec<usize>,
    /// Kinds of page: plain, thp, 2M, 1G [default: all that this host has]
    #[arg(long, value_delimiter = ',')]
    pages: Vec<Pages>,
    /// Policies to compare [default: auto, and on-demand if the device has it]
    #[arg(long, value_delimiter = ',')]
    registration: Vec<Policy>,
    /// An IP address of the device, to connect and disconnect before each release
    #[arg(long)]
    address: Option<IpAddr>,
    /// Measurements behind each median; small regions get more
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// Also draw the times into this SVG file
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

fn region_size(text: &str) -> Result<usize, UsageError> {
    let bytes =
        usize::try_from(pageferry_units::input::size(text)?).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| UsageError("a region needs at least one byte".into()))
}

/// Measures every size on every kind of page, and returns the medians.
pub fn run(args: Args) -> anyhow::Result<Report> {
    check_room(&args.sizes)?;
    let device = super::device::open(&args.device, SoftConfig::default())?;
    let attributes = device.attributes();
    let mut policies = args.registration;
    if policies.is_empty() {
        policies.push(Policy::Auto);
        policies.extend((attributes.on_demand != OnDemand::empty()).then_some(Policy::OnDemand));
    }
    let plain = attributes.pins().then_some(Way::Plain);
    let ways: Vec<_> = plain.into_iter().chain(policies.into_iter().map(Way::Planned)).collect();
    let every_kind = [Pages::Plain, Pages::Transparent, Pages::Huge2M, Pages::Huge1G];
    let kinds = if args.pages.is_empty() { &every_kind[..] } else { &args.pages };
    let sources = kinds.iter().flat_map(|&pages| [Source::Cold(pages), Source::Warm(pages)]);

    let bench = Bench::new(&device, args.address)?;
    let mut rows = Vec::new();
    for source in sources.chain([Source::Allocated]) {
        for &size in args.sizes.iter().filter(|&&size| source.suits(size)) {
            match source.check(size) {
                Ok(()) => rows.extend(bench.compare(source, size, &ways, args.rounds)),
                Err(error) if !args.pages.is_empty() => return Err(error.into()),
                Err(_) if matches!(source, Source::Warm(_)) => {}
                Err(error) => tracing::warn!("skipping {}: {error}", human::size(size as u64)),
            }
        }
    }
    Ok(Report {
        device: attributes.name.clone(),
        transport: attributes.transport.to_string(),
        rows,
    })
}

/// Every byte gets touched, so a size that does not fit would wake the out-of-memory killer.
fn check_room(sizes: &[usize]) -> anyhow::Result<()> {
    let host = rustix::system::sysinfo();
    let half = host.totalram.checked_mul(host.mem_unit.into()).context("too much memory")? / 2;
    if let Some(size) = sizes.iter().map(|&size| size as u64).find(|&size| size > half) {
        let (size, half) = (human::size(size), human::size(half));
        bail!(UsageError(format!(
            "{size} is over half of this host's memory; give --sizes up to {half}"
        )));
    }
    Ok(())
}
