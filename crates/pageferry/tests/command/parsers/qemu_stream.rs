//! QEMU's migration stream, as the relay follows it.

use pageferry_relay::qemu::{Reader, has_switchover_ack};

fn sights(bytes: &[u8], piece_len: usize) -> Vec<String> {
    let (mut reader, mut seen) = (Reader::default(), Vec::new());
    for piece in bytes.chunks(piece_len) {
        let wanted = &piece[reader.skip(piece.len())..];
        reader.read(wanted, |sight| seen.push(format!("{sight:?}")));
    }
    seen
}

/// It is accepted if it is followed up to the switchover, or to the last page of the seeds.
pub(super) fn check(bytes: &[u8]) -> Option<()> {
    let seen = sights(bytes, usize::MAX);
    for piece_len in [1, 7, 256] {
        assert_eq!(sights(bytes, piece_len), seen);
    }
    assert!(!has_switchover_ack(bytes) || bytes.contains(&7));
    let is_whole = seen.iter().any(|sight| sight == "Page(8192)");
    (is_whole && seen.last()? != "Lost").then_some(())
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let word = u64::to_be_bytes;
    let (end, footer) = (&word(0x10), b"\x7e\0\0\0\x02");
    let main: &[&[u8]] = &[
        b"QEVM\0\0\0\x03\x07\0\0\0\x02pc\x08\0\x03\0\0",
        b"\x01\0\0\0\x02\x03ram\0\0\0\0\0\0\0\x04",
        &[&word(0x4004)[..], b"\x01a", &word(0x3000), &word(2 << 20), b"\x01b", &word(0x1000)]
            .concat(),
        &[end, &footer[..], b"\x02\0\0\0\x09other state\x7e\0\0\0\x09\x02\0\0\0\x02"].concat(),
        &[&word(0x02)[..], b"\x01a\0", &word(0x1060), b"\x01\0\x02xy", &word(0x200)].concat(),
        &[&word(0x2022)[..], b"\0", end, footer, b"\x08\0\x0b\0\0"].concat(),
    ];
    let head = [0x1122_3344, 1, 0, 128, 1, 3, 0, 0, 1].map(u32::to_be_bytes);
    let packet: &[&[u8]] =
        &[head.as_flattened(), &[0; 28], b"a", &[0; 255], &word(0x2000), &[0; 8 * 127], b"xyz"];
    let channel = [&head[0][..], &[0; 60], &packet.concat(), &packet.concat()];
    vec![main.concat(), channel.concat()]
}
