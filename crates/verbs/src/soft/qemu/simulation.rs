//! The pace against a model of QEMU's decision and of a link, on simulated time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::link_rate::LinkReading;
use super::pace::Pace;
use super::sample::{Changes, Wanted, stride_bytes};
use crate::QemuGauges;

/// Memory is modelled in pieces of this many bytes, and time in milliseconds.
const PIECE: u32 = 256 << 10;
const MIB: u32 = 4;
const GIB: u32 = 1024 * MIB;
/// What a round adds to the migration stream.
const ROUND_FRAMING_BYTES: u64 = 26;
/// How fast the processors find the differences in what is sent again.
const STAGES_BYTES_PER_MS: f64 = 1e6;

#[derive(Clone, Debug)]
struct Case {
    pieces: u32,
    /// These hold data that shrinks to `wire_share` of its size. All others are zeros.
    data: [Range<u32>; 2],
    wire_share: f64,
    /// At this millisecond, the guest writes random bytes to these pieces, and to this share of each.
    burst: (u32, Range<u32>, f64),
    /// In each millisecond it writes to so many pieces of its first data, and changes this share of each.
    churn: (u32, f64),
    link_bytes_per_ms: f64,
    /// What an idle link lets pass at once.
    bucket_bytes: f64,
    limit_ms: u32,
    has_gauges: bool,
    /// Without `rdma-pin-all`, QEMU does not count zeros as sent.
    counts_zeros: bool,
    /// QEMU looks at its clock only after so many pieces: every 64 of the host's pages.
    pieces_per_look: u32,
}

struct Guest {
    /// For each piece that the destination lacks, the share of it that the wire has to carry.
    lacking: BTreeMap<u32, f64>,
    /// The first piece that has never been posted.
    first_unsent: u32,
    /// One piece from each stride.
    sample: Vec<u32>,
    stride: u32,
}

impl Guest {
    fn scan(&self, wanted: Wanted) -> Option<Changes> {
        let stride_bytes = u64::from(self.stride * PIECE);
        let mut changes = Changes { stride_bytes, ..Changes::default() };
        for (&piece, share) in self.sample.iter().filter_map(|at| self.lacking.get_key_value(at)) {
            if piece < self.first_unsent {
                changes.pages += 1;
                changes.wire_bytes += whole(share * 4096.0) as usize;
            } else {
                changes.unsent_pages += u32::from(wanted.unsent);
            }
        }
        Some(changes)
    }
}

/// A posted piece.
struct Load {
    /// What the link could carry in the time that it has yet to take.
    time_bytes: f64,
    /// The part of that which it does carry. It is under 1 where the processors are the limit.
    use_of_link: f64,
    is_zero: bool,
}

struct Model {
    case: Case,
    pace: Pace,
    guest: Guest,
    random: fastrand::Rng,
    began: Instant,
    ms: u32,
    /// QEMU's bitmap, and what the guest has written since that was last brought up to date.
    pending: BTreeSet<u32>,
    dirty: BTreeSet<u32>,
    backlog: VecDeque<Load>,
    /// What the link's bucket holds.
    tokens: f64,
    reading: LinkReading,
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a count of bytes")]
fn whole(bytes: f64) -> u32 {
    bytes as u32
}

impl Model {
    fn new(case: &Case) -> Self {
        let (began, mut random) = (Instant::now(), fastrand::Rng::with_seed(case.burst.0.into()));
        let stride =
            u32::try_from(stride_bytes(u64::from(case.pieces) * u64::from(PIECE))).unwrap() / PIECE;
        let sample = (0..case.pieces / stride).map(|n| n * stride + random.u32(..stride)).collect();
        let lacking = case.data.iter().cloned().flatten().map(|at| (at, case.wire_share)).collect();
        Self {
            case: case.clone(),
            pace: Pace::new(began),
            guest: Guest { lacking, first_unsent: 0, sample, stride },
            random,
            began,
            ms: 0,
            pending: (0..case.pieces).collect(),
            dirty: BTreeSet::new(),
            backlog: VecDeque::new(),
            tokens: case.bucket_bytes,
            reading: LinkReading { sends_differences: true, ..LinkReading::default() },
        }
    }

    fn now(&self) -> Instant {
        self.began + Duration::from_millis(self.ms.into())
    }

    fn load(&self, piece: u32) -> Load {
        let share = self.guest.lacking.get(&piece).copied();
        let is_compared = piece < self.guest.first_unsent;
        let work =
            if is_compared { self.case.link_bytes_per_ms / STAGES_BYTES_PER_MS } else { 0.0 };
        let time = work.max(share.unwrap_or(0.0));
        let use_of_link = share.map_or(0.0, |share| share / time);
        let is_zero = share.is_none() && !is_compared;
        Load { time_bytes: time * f64::from(PIECE), use_of_link, is_zero }
    }

    fn write(&mut self, piece: u32, share: f64) {
        let lacking = self.guest.lacking.entry(piece).or_default();
        *lacking = share.max(*lacking);
        self.dirty.insert(piece);
    }

    fn pass_a_millisecond(&mut self) {
        self.ms += 1;
        assert!(self.ms < 200_000, "it never ends: {:?}", self.case);
        if self.ms == self.case.burst.0 {
            self.case.burst.1.clone().for_each(|piece| self.write(piece, self.case.burst.2));
        }
        for _ in 0..self.case.churn.0 {
            let piece = self.random.u32(self.case.data[0].clone());
            self.write(piece, self.case.churn.1);
        }
        let (mut room, reading) = (self.case.link_bytes_per_ms + self.tokens, &mut self.reading);
        while let Some(load) = self.backlog.front_mut() {
            let taken = room.min(load.time_bytes);
            (room, load.time_bytes) = (room - taken, load.time_bytes - taken);
            reading.acked_bytes += u64::from(whole(taken * load.use_of_link));
            if load.time_bytes > 0.0 {
                break;
            }
            reading.traffic.payload_bytes += u64::from(if load.is_zero { 0 } else { PIECE });
            self.backlog.pop_front();
        }
        self.tokens = room.min(self.case.bucket_bytes);
        reading.traffic.wire_bytes = reading.acked_bytes;
        reading.is_full = self.backlog.front().is_some_and(|load| load.use_of_link == 1.0);
        self.pace.link.update(self.now(), self.reading);
    }

    fn pending_bytes(&self) -> u64 {
        self.pending.len() as u64 * u64::from(PIECE)
    }

    fn tell_gauges(&mut self) {
        let gauges = QemuGauges {
            downtime_limit: Duration::from_millis(self.case.limit_ms.into()),
            remaining_bytes: self.pending_bytes(),
            switchover_rate: 0,
        };
        self.pace.set_gauges(self.case.has_gauges.then_some(gauges));
    }

    /// Posts QEMU's next piece, if the pace lets it.
    fn post(&mut self) -> bool {
        let piece = *self.pending.first().unwrap();
        let (now, load) = (self.now(), self.load(piece));
        // The firmware comes last.
        let is_counted = self.case.counts_zeros || !load.is_zero || piece + 1 == self.case.pieces;
        if !self.pace.admit(now, PIECE.into(), is_counted, |wanted| self.guest.scan(wanted)) {
            return false;
        }
        self.pending.remove(&piece);
        self.backlog.push_back(load);
        self.guest.lacking.remove(&piece);
        self.guest.first_unsent = self.guest.first_unsent.max(piece + 1);
        self.pace.counted_bytes += u64::from(if is_counted { PIECE } else { 0 });
        true
    }

    fn run_a_round(&mut self) {
        self.tell_gauges();
        self.pace.begin_round(self.now());
        self.pace.counted_bytes += ROUND_FRAMING_BYTES;
        let (began_ms, mut posted) = (self.ms, 0);
        let is_over = |model: &Self, posted: u32| {
            model.pending.is_empty()
                || model.ms - began_ms > 50 && posted.is_multiple_of(model.case.pieces_per_look)
        };
        while !is_over(self, posted) {
            let lead_bytes = self.backlog.iter().filter(|load| !load.is_zero).count() as f64;
            let has_lead =
                lead_bytes * f64::from(PIECE) <= (self.pace.link.measured_rate() * 3.0).max(4e6);
            // QEMU posts about 16 MiB a millisecond.
            for _ in 0..if has_lead { 16 * MIB } else { 0 } {
                if is_over(self, posted) || !self.post() {
                    break;
                }
                posted += 1;
            }
            self.pass_a_millisecond();
        }
        self.tell_gauges();
        while !self.may_end_round() {
            self.pass_a_millisecond();
        }
        self.pace.end_round(self.now());
    }

    fn may_end_round(&mut self) -> bool {
        let backlog_bytes = self.backlog.len() as u64 * u64::from(PIECE);
        self.pace.may_end_round(self.now(), backlog_bytes, |wanted| self.guest.scan(wanted))
    }
}

/// The milliseconds until QEMU pauses the guest, and those that the rest then takes.
fn migrate(case: &Case) -> (u32, f64) {
    let mut model = Model::new(case);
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
                ((model.ms, model.pace.counted_bytes), (rate * f64::from(case.limit_ms)).floor());
        }
    }
    let rest = model.pending.union(&model.dirty).map(|&piece| model.load(piece).time_bytes);
    let bytes: f64 = rest.chain(model.backlog.iter().map(|load| load.time_bytes)).sum();
    (model.ms, (bytes - model.tokens).max(0.0) / case.link_bytes_per_ms)
}

/// Checks the promise of 1.5 times the limit, and returns the whole time in milliseconds.
fn assert_fits(case: &Case) -> f64 {
    let (running_ms, pause_ms) = migrate(case);
    assert!(pause_ms <= 1.5 * f64::from(case.limit_ms), "{pause_ms} ms in {case:?}");
    f64::from(running_ms) + pause_ms
}

const MOSTLY_ZEROS: Case = Case {
    pieces: GIB,
    data: [16 * MIB..40 * MIB, 0..0],
    wire_share: 1.0,
    burst: (0, 0..0, 1.0),
    churn: (0, 0.0),
    link_bytes_per_ms: 12.5e3,
    bucket_bytes: 0.0,
    limit_ms: 300,
    has_gauges: true,
    counts_zeros: true,
    pieces_per_look: 1,
};

fn random_case(seed: u64) -> Case {
    let mut random = fastrand::Rng::with_seed(seed);
    let pieces = [GIB / 4, GIB, 4 * GIB][random.usize(..3)];
    let link_bytes_per_ms = [12.5e3, 125e3, 312.5e3, 1.25e6][random.usize(..4)];
    let mut stretch = |most: u32| {
        let len = random.u32(4 * MIB..most);
        let start = random.u32(..pieces - len);
        start..start + len
    };
    let (first, second, written) = (stretch(128 * MIB), stretch(32 * MIB), stretch(64 * MIB));
    let limit_ms = [30, 100, 300, 1000][random.usize(..4)];
    // A guest that keeps writing, but whose changes the link can catch up with.
    let churn_share = 0.02;
    let churn_bytes = first.len() as f64 * f64::from(PIECE);
    let churn_ms =
        (churn_bytes * churn_share / link_bytes_per_ms).max(churn_bytes / STAGES_BYTES_PER_MS);
    let churns = random.bool() && churn_ms < f64::from(limit_ms) / 2.0;
    Case {
        pieces,
        data: [
            first,
            [0..0, pieces - (second.end - second.start)..pieces, second][random.usize(..3)].clone(),
        ],
        wire_share: [1.0, 0.2][random.usize(..2)],
        burst: (random.u32(1..1500), written, 1.0),
        churn: (churns.into(), churn_share),
        link_bytes_per_ms,
        bucket_bytes: [0.0, 1e6][random.usize(..2)],
        limit_ms,
        has_gauges: random.u8(..4) > 0,
        counts_zeros: random.u8(..4) > 0,
        pieces_per_look: [1, 128 * MIB][random.usize(..2)],
    }
}

#[test]
fn the_pause_fits_the_limit_whatever_the_mix_of_zeros_and_data() {
    (0..300).for_each(|seed| _ = assert_fits(&random_case(seed)));
}

#[test]
fn the_pace_leaves_the_link_little_idle_time() {
    let compressible = Case {
        data: [0..700 * MIB, 0..0],
        wire_share: 0.25,
        link_bytes_per_ms: 62.5e3,
        limit_ms: 30,
        ..MOSTLY_ZEROS
    };
    let rewritten = Case { burst: (1000, 16 * MIB..28 * MIB, 1.0), ..MOSTLY_ZEROS };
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
        let (data, link_bytes_per_ms) = ([0..32 * MIB, 0..0], 2.5e6);
        let case = Case { pieces, data, link_bytes_per_ms, limit_ms, ..MOSTLY_ZEROS };
        let (total_ms, ideal_ms) = (migrate(&case).0, pieces / (16 * MIB) + 14);
        assert!(total_ms < ideal_ms * 3 / 2, "{total_ms} ms, not {ideal_ms}");
    }
}

#[test]
fn data_behind_many_zeros_fits_the_pause_on_a_link_that_has_not_been_tried() {
    for (mib, last_mib) in [(256, 8), (256, 24), (1024, 8), (1024, 24)] {
        assert_fits(&idle(mib, [0, last_mib], 100, 300));
    }
}

/// A guest of `mib` with data at its start and at its end, on a link of `mbit` a second.
fn idle(mib: u32, [first_mib, last_mib]: [u32; 2], mbit: u32, limit_ms: u32) -> Case {
    let data = [0..first_mib * MIB, (mib - last_mib) * MIB..mib * MIB];
    let link_bytes_per_ms = f64::from(mbit) * 125.0;
    Case { pieces: mib * MIB, data, link_bytes_per_ms, limit_ms, ..MOSTLY_ZEROS }
}

#[test]
fn a_token_bucket_is_not_taken_for_a_fast_link() {
    let (bucket_bytes, churn) = (2e6, (1, 0.02));
    assert_fits(&Case { bucket_bytes, churn, has_gauges: false, ..idle(4096, [2, 24], 100, 30) });
}

#[test]
fn a_qemu_that_does_not_tell_its_limit_keeps_any_usual_one() {
    assert_fits(&Case { has_gauges: false, ..idle(1024, [0, 8], 100, 300) });
    let burst = (50, 0..16 * MIB, 1.0);
    assert_fits(&Case { has_gauges: false, burst, ..idle(4096, [24, 8], 1000, 10) });
}

#[test]
fn small_changes_to_much_memory_take_the_processors_time() {
    for at_ms in (300..600).step_by(50) {
        assert_fits(&Case {
            burst: (at_ms, 0..128 * MIB, 0.001),
            ..idle(4096, [128, 0], 2500, 60)
        });
    }
}

#[test]
fn unsent_data_gets_no_headroom() {
    let pause_ms = migrate(&idle(4096, [48, 48], 10_000, 2)).1;
    assert!(pause_ms <= 10.0, "{pause_ms} ms");
}

#[test]
fn a_guest_that_keeps_making_small_changes_converges_on_a_slow_link() {
    let total_ms = assert_fits(&Case { churn: (1, 0.02), ..idle(1024, [80, 0], 100, 300) });
    assert!(total_ms < 10_000.0, "{total_ms} ms");
}

#[test]
fn the_pace_adds_little_where_the_pause_is_safe() {
    let burst = (50, 0..24 * MIB, 1.0);
    let on_huge_pages = |case| Case { pieces_per_look: 128 * MIB, ..case };
    for (what, case, most_ms) in [
        ("a limit that the sample is too coarse for", idle(256, [8, 0], 2500, 2), 80.0),
        ("a link with headroom", idle(256, [8, 0], 2500, 10), 80.0),
        ("a link that is full for a moment", idle(1024, [24, 8], 2500, 10), 250.0),
        ("a link that was never tried", idle(256, [0, 0], 1000, 30), 600.0),
        (
            "a last round that is a little longer",
            on_huge_pages(Case { wire_share: 0.25, ..idle(513, [341, 0], 1000, 30) }),
            1000.0,
        ),
        ("data behind an idle stretch", on_huge_pages(idle(1024, [8, 0], 2500, 100)), 300.0),
        (
            "a guest that wakes",
            on_huge_pages(Case { burst, bucket_bytes: 2e6, ..idle(1024, [24, 0], 2500, 30) }),
            1000.0,
        ),
    ] {
        let total_ms = migrate(&case).0;
        assert!(f64::from(total_ms) < most_ms, "{what}: {total_ms} ms");
    }
}

/// A model whose first pass of 1 GiB has taken 105 ms, in which the link has carried `wire_share` of it.
fn after_a_fast_pass(limit_ms: u32, wire_share: f64) -> Model {
    let mut model = Model::new(&Case { limit_ms, ..MOSTLY_ZEROS });
    (model.ms, model.pace.counted_bytes) = (105, 1 << 30);
    model.reading.acked_bytes = whole(f64::from(1 << 30) * wire_share).into();
    model.pace.link.update(model.now(), model.reading);
    model.pending.clear();
    model.tell_gauges();
    model
}

fn dirty_mib(pages: u32) -> impl FnMut(Wanted) -> Option<Changes> {
    let wire_bytes = pages as usize * 4096;
    move |_| Some(Changes { pages, wire_bytes, stride_bytes: 1 << 20, unsent_pages: 0 })
}

#[test]
fn no_round_is_held_for_less_than_qemu_adds_to_any_pause() {
    for (limit_ms, may_end) in [(1, true), (10, false)] {
        let mut model = after_a_fast_pass(limit_ms, 0.7);
        // So much is dirty that QEMU may or may not pause the guest.
        let scan = dirty_mib(limit_ms * 11);
        assert_eq!(model.pace.may_end_round(model.now(), 0, scan), may_end, "{limit_ms} ms");
    }
}

#[test]
fn pages_that_have_been_sent_again_no_longer_count_as_dirty() {
    let mut model = after_a_fast_pass(10, 0.1);
    assert!(model.pace.may_end_round(model.now(), 0, dirty_mib(300)), "QEMU will go on");
    assert!(model.pace.admit(model.now(), 300 << 20, true, |_| None));
    model.ms += 3;
    assert!(!model.pace.may_end_round(model.now(), 0, dirty_mib(80)), "QEMU would pause");
}
