//! The pace against a model of QEMU's decision and of a link, on simulated time.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::link_rate::LinkReading;
use super::pace::Pace;
use super::sample::Changes;
use crate::QemuGauges;

/// Memory is modelled in pieces of this many bytes, and time in milliseconds.
const PIECE: u32 = 256 << 10;
const MIB: u32 = 4;
const GIB: u32 = 1024 * MIB;

#[derive(Clone)]
struct Case {
    pieces: u32,
    /// These hold data that shrinks to `wire_share` of its size. All others are zeros.
    data: Range<u32>,
    wire_share: f64,
    /// At this millisecond, the guest writes random bytes to these pieces.
    burst: (u32, Range<u32>),
    link_bytes_per_ms: f64,
    limit_ms: u32,
    has_gauges: bool,
    /// QEMU looks at its clock only after so many pieces: every 64 of the host's pages.
    pieces_per_look: u32,
}

struct Model {
    case: Case,
    pace: Pace,
    began: Instant,
    ms: u32,
    /// QEMU's bitmap, and what the guest has written since that was last brought up to date.
    pending: BTreeSet<u32>,
    dirty: BTreeSet<u32>,
    /// The pieces that differ from what was last posted for them.
    changed: BTreeSet<u32>,
    /// Those that have never been posted.
    unsent: BTreeSet<u32>,
    /// What each posted piece has yet to take on the wire.
    backlog: VecDeque<f64>,
    acked_bytes: f64,
}

impl Model {
    fn now(&self) -> Instant {
        self.began + Duration::from_millis(self.ms.into())
    }

    fn wire_bytes(&self, piece: u32) -> f64 {
        // Differences leave out a piece that was dirtied before it was posted.
        if !self.unsent.contains(&piece) && !self.changed.contains(&piece) {
            return 0.0;
        }
        let is_random = self.ms >= self.case.burst.0 && self.case.burst.1.contains(&piece);
        let share = if self.case.data.contains(&piece) { self.case.wire_share } else { 0.0 };
        f64::from(PIECE) * if is_random { 1.0 } else { share }
    }

    fn pass_a_millisecond(&mut self) {
        self.ms += 1;
        assert!(self.ms < 200_000, "it never ends");
        if self.ms == self.case.burst.0 {
            self.dirty.extend(self.case.burst.1.clone());
            self.changed
                .extend(self.case.burst.1.clone().filter(|piece| !self.unsent.contains(piece)));
        }
        let mut room = self.case.link_bytes_per_ms;
        while let Some(left) = self.backlog.pop_front() {
            if left > room {
                self.backlog.push_front(left - room);
                room = 0.0;
                break;
            }
            room -= left;
        }
        self.acked_bytes += self.case.link_bytes_per_ms - room;
        #[allow(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "a count of bytes"
        )]
        let (acked_bytes, is_full) = (self.acked_bytes as u64, room == 0.0);
        let reading =
            LinkReading { acked_bytes, is_full, sends_differences: true, ..LinkReading::default() };
        self.pace.link.update(self.now(), reading);
    }

    fn scan(&self) -> impl FnMut(bool) -> Option<Changes> + use<> {
        let stride = (self.case.pieces / 512).clamp(MIB, 4 * MIB).max(self.case.pieces / 2048);
        let pages = self.changed.iter().filter(|&piece| piece % stride == stride - 1).count();
        let (stride_bytes, wire_bytes) = (u64::from(stride) * u64::from(PIECE), pages * 4096);
        let sampled = (1..=self.case.data.end / stride).map(|number| number * stride - 1);
        let unsent = sampled
            .filter(|piece| self.case.data.contains(piece) && self.unsent.contains(piece))
            .count();
        let [pages, unsent_pages] = [pages, unsent].map(|count| count.try_into().unwrap());
        move |_| Some(Changes { pages, stride_bytes, wire_bytes, unsent_pages })
    }

    fn pending_bytes(&self) -> u64 {
        self.pending.len() as u64 * u64::from(PIECE)
    }

    fn tell_gauges(&mut self) {
        let downtime_limit = Duration::from_millis(self.case.limit_ms.into());
        let gauges = QemuGauges {
            downtime_limit,
            remaining_bytes: self.pending_bytes(),
            switchover_rate: 0,
        };
        self.pace.set_gauges(self.case.has_gauges.then_some(gauges));
    }

    fn run_a_round(&mut self) {
        self.tell_gauges();
        self.pace.begin_round(self.now());
        let (began_ms, mut posted) = (self.ms, 0);
        let is_over = |model: &Self, posted: u32| {
            model.pending.is_empty()
                || model.ms - began_ms > 50 && posted.is_multiple_of(model.case.pieces_per_look)
        };
        while !is_over(self, posted) {
            let has_lead = self.backlog.iter().filter(|&&bytes| bytes > 0.0).count() as f64
                * f64::from(PIECE)
                <= (self.pace.link.measured_rate() * 3.0).max(4e6);
            // QEMU posts about 16 MiB a millisecond.
            for _ in 0..if has_lead { 16 * MIB } else { 0 } {
                if is_over(self, posted)
                    || !self.pace.admit(self.now(), PIECE.into(), true, self.scan())
                {
                    break;
                }
                let piece = self.pending.pop_first().unwrap();
                posted += 1;
                self.backlog.push_back(self.wire_bytes(piece));
                self.changed.remove(&piece);
                self.unsent.remove(&piece);
                self.pace.counted_bytes += u64::from(PIECE);
            }
            self.pass_a_millisecond();
        }
        self.tell_gauges();
        while !self.pace.may_end_round(
            self.now(),
            self.backlog.len() as u64 * u64::from(PIECE),
            self.scan(),
        ) {
            self.pass_a_millisecond();
        }
        self.pace.end_round(self.now());
    }
}

/// The milliseconds until QEMU pauses the guest, and those that the rest then takes.
fn migrate(case: &Case) -> (u32, f64) {
    let (began, pending) = (Instant::now(), (0..case.pieces).collect::<BTreeSet<_>>());
    let unsent = pending.clone();
    let (dirty, changed, backlog) = Default::default();
    let (case, pace) = (case.clone(), Pace::new(began));
    let mut model = Model {
        case,
        pace,
        began,
        ms: 0,
        pending,
        dirty,
        changed,
        unsent,
        backlog,
        acked_bytes: 0.0,
    };
    model.pace.set_guest_size(model.pending_bytes());
    let (mut window, mut threshold) = ((0, 0), 0.0);
    loop {
        if (model.pending_bytes() as f64) < threshold {
            model.pending.append(&mut model.dirty);
        }
        if model.pending.is_empty() || (model.pending_bytes() as f64) < threshold {
            break;
        }
        model.run_a_round();
        if model.ms >= window.0 + 100 {
            let rate =
                (model.pace.counted_bytes - window.1) as f64 / f64::from(model.ms - window.0);
            (window, threshold) =
                ((model.ms, model.pace.counted_bytes), rate * f64::from(model.case.limit_ms));
        }
    }
    let rest: f64 = model.pending.union(&model.dirty).map(|&piece| model.wire_bytes(piece)).sum();
    (model.ms, (rest + model.backlog.iter().sum::<f64>()) / model.case.link_bytes_per_ms)
}

const MOSTLY_ZEROS: Case = Case {
    pieces: GIB,
    data: 16 * MIB..40 * MIB,
    wire_share: 1.0,
    burst: (0, 0..0),
    link_bytes_per_ms: 12.5e3,
    limit_ms: 300,
    has_gauges: true,
    pieces_per_look: 1,
};

#[test]
fn the_pause_fits_the_limit_whatever_the_mix_of_zeros_and_data() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let pieces = [GIB / 4, GIB, 4 * GIB][random.usize(..3)];
        let link_bytes_per_ms = [12.5e3, 125e3, 1.25e6][random.usize(..3)];
        let mut stretch = |most: u32| {
            let len = random.u32(4 * MIB..most);
            let start = random.u32(..pieces - len);
            start..start + len
        };
        let (data, written) = (stretch(128 * MIB), stretch(64 * MIB));
        let case = Case {
            pieces,
            data,
            wire_share: [1.0, 0.2][random.usize(..2)],
            burst: (random.u32(1..1500), written),
            link_bytes_per_ms,
            limit_ms: [30, 100, 300, 1000][random.usize(..4)],
            has_gauges: random.u8(..4) > 0,
            pieces_per_look: [1, 128 * MIB][round % 2],
        };
        let pause_ms = migrate(&case).1;
        assert!(
            pause_ms <= 1.5 * f64::from(case.limit_ms),
            "case {round}: {pause_ms} ms for {}",
            case.limit_ms
        );
    }
}

#[test]
fn the_pace_leaves_the_link_little_idle_time() {
    let compressible = Case {
        data: 0..700 * MIB,
        wire_share: 0.25,
        link_bytes_per_ms: 62.5e3,
        limit_ms: 30,
        ..MOSTLY_ZEROS
    };
    let rewritten = Case { burst: (1000, 16 * MIB..28 * MIB), ..MOSTLY_ZEROS };
    let on_huge_pages =
        Case { link_bytes_per_ms: 125e3, pieces_per_look: 128 * MIB, ..compressible.clone() };
    for (case, wire_mib) in [(compressible, 175.0), (on_huge_pages, 175.0), (rewritten, 36.0)] {
        let (total_ms, pause_ms) = migrate(&case);
        let ideal_ms = wire_mib * f64::from(1 << 20) / case.link_bytes_per_ms;
        assert!(f64::from(total_ms) + pause_ms < 1.25 * ideal_ms, "{total_ms} ms, not {ideal_ms}");
    }
}

#[test]
fn an_idle_guest_of_mostly_zeros_is_not_held_back_on_a_fast_link() {
    for (pieces, limit_ms) in [(GIB / 16, 2), (GIB / 2, 2), (4 * GIB, 30)] {
        let (data, link_bytes_per_ms) = (0..32 * MIB, 2.5e6);
        let case = Case { pieces, data, link_bytes_per_ms, limit_ms, ..MOSTLY_ZEROS };
        let (total_ms, ideal_ms) = (migrate(&case).0, pieces / (16 * MIB) + 14);
        assert!(total_ms < ideal_ms * 3 / 2, "{total_ms} ms, not {ideal_ms}");
    }
}
