//! Stock QEMU behind a token bucket, where the device saves bytes and has to pace it.

use std::ffi::OsString;

use pageferry_lab::{Backing, Block, Machine, Mix, Qemu, Transfer};
use serde_json::json;

use crate::support::*;

const RANDOM: Mix = Mix { zero: 0, files: 0, random: 1 };

/// A source and a destination in a network of their own, which carries `mbit` megabits a second.
fn behind_a_bucket(
    machine: &Machine,
    mbit: u64,
    wrappers: [Vec<OsString>; 2],
) -> Option<(Qemu, Qemu)> {
    let bucket = format!("tc qdisc add dev lo root tbf rate {mbit}mbit burst 64k latency 10ms");
    let network = in_own_network(&format!("ip link set lo mtu 9000 && {bucket}"))?;
    let [sender, receiver] = wrappers;
    let source = Qemu::source(machine, &[network, sender].concat()).unwrap();
    let destination = destination(machine, &[beside(&source), receiver].concat());
    Some((source, destination))
}

/// The line that the migration has left in the log of `qemu`.
fn summary(qemu: &Qemu) -> String {
    let find = || qemu.log().lines().find(|line| line.contains("the limit was")).map(str::to_owned);
    wait_until("QEMU disconnects", || find().is_some());
    find().unwrap()
}

#[test]
fn zeros_do_not_make_qemu_pause_the_guest_with_too_much_left() {
    const MBIT: u64 = 100;
    const LIMIT_MS: u64 = 100;
    for_all([PIN_ALL, DYNAMIC], |mode| {
        // At QEMU's default bandwidth too, the zeros pass at ten times the link's rate.
        let machine = Machine { blocks: vec![Block::new(128 * MIB, Backing::Thp)], ..machine() };
        let Some((mut source, mut destination)) =
            behind_a_bucket(&machine, MBIT, [soft(&[]), soft(&[])])
        else {
            return;
        };
        // One page in each MiB keeps QEMU from finding the zeros by itself.
        (8..120).for_each(|mib| source.ram.write(mib * MIB + 8192, &[1]).unwrap());
        let mut data = vec![0; 8 << 20];
        fastrand::Rng::with_seed(1).fill(&mut data);
        source.ram.write(120 * MIB, &data).unwrap();

        let transfer =
            Transfer { parameters: json!({"downtime-limit": LIMIT_MS}), ..transfer(mode) };
        transfer.listen(&mut destination).unwrap();
        transfer.start(&mut source).unwrap();
        wait_for_event(&mut source, "STOP");
        let before_the_pause = bytes_on_the_link(&source);
        wait_for_both(&mut source, &mut destination);
        let in_the_pause = bytes_on_the_link(&source) - before_the_pause;
        assert!(in_the_pause <= MBIT * 125 * LIMIT_MS * 3 / 2, "{in_the_pause} bytes");
        assert_same_ram(&source, &destination);
        assert_says(summary(&source), "zeros saved 11");
    });
}

/// Moves a writing guest to a destination that holds a part of it, and returns both log lines.
fn move_back(seed: u64, binaries: [&str; 2]) -> Option<[String; 2]> {
    let folder = tempfile::tempdir().unwrap();
    let key = format!("--key={}", keygen(folder.path(), "key"));
    let options = if seed & 1 == 0 { ["--lanes=8", "--insecure"] } else { ["--lanes=2", &key] };
    let wrappers = binaries.map(|binary| [&[binary.into()], &soft(&options)[1..]].concat());
    let machine = Machine { dirty_rate: 8 * MIB, ..machine() };
    let (mut source, mut destination) = behind_a_bucket(&machine, 200, wrappers)?;
    source.ram.fill(RANDOM, seed).unwrap();
    destination.ram.fill(RANDOM, seed).unwrap();
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..300 {
        let bytes = vec![random.u8(..2); [1, 300, 4096, 40_000][random.usize(..4)]];
        let ram = if random.bool() { &source.ram } else { &destination.ram };
        ram.write(random.u64(4 * MIB..31 * MIB), &bytes).unwrap();
    }
    migrate(
        &transfer(if seed & 2 == 0 { PIN_ALL } else { DYNAMIC }),
        &mut source,
        &mut destination,
    );
    Some(
        [(&source, binaries[0]), (&destination, binaries[1])]
            .map(|(qemu, binary)| if binary == PAGEFERRY { summary(qemu) } else { String::new() }),
    )
}

/// `PAGEFERRY_SOAK` migrations, with and without a key and `rdma-pin-all`.
#[test]
fn only_what_the_destination_lacks_is_sent_and_both_ends_say_so() {
    let count = std::env::var("PAGEFERRY_SOAK").map_or(4, |text| text.trim().parse().unwrap());
    for_all(0..2, |first| {
        for seed in (first..count).step_by(2) {
            for line in move_back(seed, [PAGEFERRY; 2]).into_iter().flatten() {
                let saved =
                    line.split("differences ").nth(1).and_then(|rest| rest.split(' ').next());
                assert!(saved.unwrap().parse::<f64>().unwrap() > 4.0, "{line}");
                assert_says(&line, if seed & 1 == 0 { ", not encrypted:" } else { ", encrypted:" });
            }
        }
    });
}

#[test]
#[ignore = "it needs a build of the last release, which scripts/check-released makes"]
fn guests_move_to_and_from_the_released_library() {
    let released =
        std::env::var("PAGEFERRY_RELEASED").expect("PAGEFERRY_RELEASED names that build");
    for_all([[&released, PAGEFERRY], [PAGEFERRY, &released]], |binaries| {
        for seed in 0..4 {
            assert_says(move_back(seed, binaries).unwrap().concat(), "differences 0.0 MiB");
        }
    });
}
