//! The soft device's frames, read by an implementation that is not ours.

use std::process::Command;

use crate::support::*;

fn in_own_network() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net"]);
    command
}

#[test]
fn tshark_decodes_every_kind_of_frame_of_an_rping() {
    let works = in_own_network().args(["dumpcap", "-v"]).output();
    let present = works.is_ok_and(|output| output.status.success());
    if lacks("tshark, and user namespaces", present) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let script = ["bash", "-c", include_str!("capture.sh"), "capture.sh", PAGEFERRY];
    let output = in_own_network().args(script).current_dir(&folder).output().unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success());

    let decoded = String::from_utf8_lossy(&output.stdout);
    let count = |words: &str| decoded.matches(words).count();
    // Each of the 3 pings of the 2 runs has four Sends, a Read and a Write.
    let opcodes = ["Send (0x3)", "Read Request (0x1)", "Read Response (0x2)", "Write (0x0)"];
    assert_eq!(opcodes.map(|name| count(&format!("OpCode: {name}"))), [24, 6, 6, 6]);
    assert!(count("OpCode: Unknown (0xf)") >= 4, "Hello and Welcome are missing");
    assert!(count("Good CRC32") > 21);
    assert_eq!((count("Bad CRC32"), count("Malformed")), (0, 0));
}
