//! A model of QEMU's pre-copy on simulated time, through a guard and a slow link.
#![allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small counts")]

use std::time::{Duration, Instant};

use pageferry_verbs::Compression;

use super::guard::{Bytes, Cursor, Guard};
use super::reader::{PAGE, Sight};

/// The model's memory comes in pieces of this length.
const PIECE: f64 = 65536.0;
const PIECES_IN_MIB: usize = 16;
/// Seconds for QEMU to find a piece to be zeros.
const SCAN: f64 = PIECE / 8e9;

#[derive(Clone, Debug)]
struct Case {
    /// In bytes a second.
    link: f64,
    /// In seconds.
    limit: f64,
    has_ack: bool,
    /// Stretches of memory: their MiB, how well they compress (0 for zeros), and whether they are
    /// dirty at each look.
    memory: Vec<(usize, f64, bool)>,
}

/// Seconds.
#[derive(Debug)]
struct Outcome {
    total: f64,
    pause: f64,
}

/// `None` if it does not converge.
fn migrate(case: &Case, is_guarded: bool) -> Option<Outcome> {
    let pieces = case.memory.iter().flat_map(|&(mib, ratio, is_busy)| {
        std::iter::repeat_n((ratio, is_busy), mib * PIECES_IN_MIB)
    });
    let pieces = Vec::from_iter(pieces);
    let busy = Vec::from_iter((0..pieces.len()).filter(|&index| pieces[index].1));
    let (origin, mut guard, mut cursor) = (Instant::now(), Guard::default(), Cursor::default());
    let at = |seconds: f64| origin + Duration::from_secs_f64(seconds);
    let len = pieces.len() as u64 * 16 * PAGE;
    for sight in [Sight::Listed { name: b"ram", len }, Sight::Block(b"ram")] {
        guard.handle_sight(origin, &mut cursor, sight);
    }
    if case.has_ack {
        guard.handle_ack();
    }
    let mut dirty = std::collections::BTreeSet::from_iter(0..pieces.len());
    let (mut now, mut next, mut threshold, mut period) = (0.0, 0, 0.0, (0.0, 0.0));
    let mut resent = 0;
    while resent < 6 * busy.len() + (case.link / PIECE) as usize {
        if dirty.len() as f64 * PIECE <= threshold {
            dirty.extend(&busy);
            let may_pause = !(is_guarded && case.has_ack) || guard.is_open(at(now));
            if may_pause && dirty.len() as f64 * PIECE <= threshold {
                let data = dirty.iter().map(|&index| pieces[index].0).filter(|&ratio| ratio > 0.0);
                let pause = data.map(|ratio| PIECE / ratio / case.link).sum::<f64>();
                return Some(Outcome { total: now + pause, pause });
            }
        }
        let iteration_end = now + 0.05;
        guard.handle_sight(at(now), &mut cursor, Sight::Iteration);
        now += 0.001;
        while now < iteration_end
            && let Some(&index) = dirty.range(next..).next().or(dirty.first())
        {
            dirty.remove(&index);
            next = index + 1;
            resent += usize::from(pieces[index].1);
            guard.handle_sight(at(now), &mut cursor, Sight::Page((next as u64 * 16 - 1) * PAGE));
            let compression =
                if is_guarded { guard.compression(at(now)) } else { Compression::Eager };
            let bytes = match pieces[index].0 {
                0.0 => Bytes { taken: 144.0, sent: 144.0 },
                _ if compression == Compression::Off => Bytes { taken: PIECE, sent: PIECE },
                ratio => Bytes { taken: PIECE, sent: PIECE / ratio },
            };
            guard.handle_sent(at(now), bytes, compression);
            (now, period.1) = (now + SCAN.max(bytes.sent / case.link), period.1 + bytes.taken);
        }
        if now - period.0 >= 0.1 {
            (threshold, period) = (period.1 / (now - period.0) * case.limit, (now, 0.0));
        }
    }
    None
}

/// Compressible memory, with busy pages that do not compress and would take 1 to 4 limits.
fn case(dice: &mut fastrand::Rng, has_ack: bool) -> Case {
    let (link, ratio) = ([12e6, 60e6, 120e6][dice.usize(..3)], f64::from(dice.u8(2..12)));
    let limit = [0.03, 0.1, 0.3, 1.0][dice.usize(..if has_ack { 4 } else { 3 })];
    let busy_mib = (link * limit * (0.5 + 3.5 * dice.f64()) / 1e6) as usize;
    let mut memory = vec![(busy_mib, 1.0, true), (dice.usize(100..400), ratio, false)];
    match dice.u8(..4) {
        // Busy pages that do compress come last in each pass.
        0 => memory.push((dice.usize(..=4 * busy_mib), ratio, true)),
        // The rest of the first pass does not compress.
        1 => memory.push((dice.usize(..100), 1.0, false)),
        2 => memory.push((dice.usize(..if has_ack { 1000 } else { 16 }), 0.0, false)),
        _ if has_ack => memory.insert(0, (dice.usize(..=4 * busy_mib), ratio, true)),
        _ => {}
    }
    Case { link, limit, has_ack, memory }
}

#[test]
fn a_busy_guest_pauses_within_its_limit() {
    let (mut dice, mut moved, mut harmed_without) = (fastrand::Rng::with_seed(1), 0, 0);
    for index in 0..120 {
        let case = case(&mut dice, index % 2 == 0);
        let is_too_long = |outcome: &Outcome| outcome.pause > 1.5 * case.limit;
        harmed_without += migrate(&case, false).iter().filter(|it| is_too_long(it)).count();
        if let Some(outcome) = migrate(&case, true) {
            assert!(!is_too_long(&outcome), "{case:?}: {outcome:?}");
            moved += 1;
        }
    }
    assert!(moved > 25 && harmed_without > 25, "{moved} moved, {harmed_without} harmed without");
}

#[test]
fn a_guest_whose_busy_pages_compress_keeps_the_gain() {
    // Uncompressed, the busy pages would take twice the limit, and a first pass 17 s.
    let memory = vec![(36, 5.0, true), (988, 5.0, false)];
    for (has_ack, most_lost) in [(true, 0.3), (false, 1.2)] {
        let case = Case { link: 60e6, limit: 0.3, has_ack, memory: memory.clone() };
        let [guarded, plain] = [true, false].map(|is_guarded| migrate(&case, is_guarded).unwrap());
        assert!(guarded.total < plain.total + most_lost, "{guarded:?} against {plain:?}");
    }
}

#[test]
fn only_pages_that_can_end_a_pass_keep_the_ack_held() {
    for (block, is_held) in [(b"listed", true), (b"others", false)] {
        let (origin, mut guard, mut cursor) = (Instant::now(), Guard::default(), Cursor::default());
        guard.handle_sight(origin, &mut cursor, Sight::Listed { name: b"listed", len: 1 << 30 });
        guard.handle_ack();
        let at = |second| origin + Duration::from_secs(second);
        for second in 0..10 {
            guard.handle_sight(at(second), &mut cursor, Sight::Block(block));
            guard.handle_sight(at(second), &mut cursor, Sight::Page(second * PAGE));
        }
        assert_eq!(guard.is_open(at(10)), !is_held);
    }
}

#[test]
fn an_idle_guest_hardly_waits_for_its_ack() {
    let case = Case { link: 60e6, limit: 0.03, has_ack: true, memory: vec![(256, 5.0, false)] };
    let [guarded, plain] = [true, false].map(|is_guarded| migrate(&case, is_guarded).unwrap());
    assert!(guarded.total < plain.total + 0.01, "{guarded:?} against {plain:?}");
}
