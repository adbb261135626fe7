//! `pageferry bench migrate`: moves the same guest in several ways and compares them.

mod args;
mod course;
mod engine;
mod heat;
mod hosts;
mod limits;
mod qemu;
mod relay;
mod standings;
mod ways;

use indicatif::{ProgressBar, ProgressStyle};

pub use args::Args;
use course::Course;
use heat::{Lap, Track};
use standings::Entry;
pub use standings::Standings;
use ways::{Contender, Way};

/// Runs the race; `None` if it was interrupted.
pub fn run(args: &Args) -> anyhow::Result<Option<Standings>> {
    let course = Course::new(args)?;
    let contenders = Contender::all(&args.ways, &args.channels);
    let style = ProgressStyle::with_template("{bar:30} migration {pos} of {len}")?;
    let bar = ProgressBar::new(u64::from(args.rounds) * contenders.len() as u64).with_style(style);
    let mut results: Vec<anyhow::Result<Vec<_>>> =
        contenders.iter().map(|_| Ok(Vec::new())).collect();
    for round in 0..args.rounds {
        let compare = round == 0 || !args.compare_once;
        for (contender, result) in contenders.iter().zip(&mut results) {
            bar.inc(1);
            if let Ok(laps) = result {
                match heat::run(args.at_once, compare, |track| run_once(*contender, &course, track))
                {
                    Ok(lap) => laps.push(lap),
                    Err(error) => *result = Err(error),
                }
            }
            if course.interrupt.happened() {
                return Ok(None);
            }
        }
    }
    bar.finish_and_clear();

    Ok(Some(Standings {
        qemu: course.qemu_version.to_string(),
        ram_bytes: course.machine.ram_size(),
        backing: course.machine.blocks[0].backing,
        cold: args.cold,
        mix: (args.image.is_none() && args.saved.is_none()).then_some(args.mix),
        saved: args.saved.is_some(),
        dirty_bytes_per_second: course.machine.dirty_rate,
        pattern: args.pattern,
        write_bytes: args.write_size,
        link_bytes_per_second: args.link_rate,
        round_trip_ms: args.round_trip.map(pageferry_units::human::milliseconds),
        at_once: args.at_once,
        encrypted: args.key.is_some(),
        rounds: args.rounds,
        ways: contenders
            .into_iter()
            .zip(results)
            .map(|(who, laps)| Entry::new(who, laps))
            .collect(),
    }))
}

fn run_once(contender: Contender, course: &Course, track: Track<'_>) -> anyhow::Result<Lap> {
    let channels = contender.channels.map_or(1, usize::from);
    match contender.way {
        Way::Engine => engine::run(course, track),
        Way::BareTcp => limits::tcp(course, channels, track),
        Way::Memcpy => limits::memcpy(course, channels, track),
        way => qemu::run(course, way, channels, track),
    }
}
