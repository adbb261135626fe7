//! What to tell an operator whose guest is in doubt.

use pageferry_units::input::{QmpAddress, SshAddress};

use super::handover::Doubt;

pub(super) fn reason(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::SourceUnknown => {
            "the source did not confirm that it has either kept or given up the guest"
        }
        Doubt::SourceDied => {
            "the source's QEMU ended before the destination could take the guest over"
        }
        Doubt::SourceNotResumed => {
            "the handover failed, and the source did not confirm that it has resumed"
        }
        Doubt::DestinationUnconfirmed => {
            "the destination was told to resume the guest and did not confirm it"
        }
        Doubt::WentElsewhere => {
            "the source has sent the guest, but the destination reported no connection"
        }
        Doubt::ResumedByAnother => {
            "the destination has run the guest, and the source has not given it up"
        }
        Doubt::RanTwice => {
            "another client resumed one side during the handover, so the guest ran on both; the source was told to stop"
        }
        Doubt::ShutDown => {
            "the guest shut down during the copy, and the source's QEMU ended with it"
        }
        Doubt::OtherMigration => {
            "the source is in a migration that is not this command's, or has sent its guest in one"
        }
        Doubt::Unseen => "the guest was not seen on the source",
    }
}

/// The steps that resolve `doubt`, with commands to paste into a shell.
pub(super) fn advice(doubt: Doubt, source: &QmpAddress, destination: &QmpAddress) -> Vec<String> {
    let step = |text: &str, commands: &[(&str, &QmpAddress)]| -> Vec<String> {
        [text.to_owned()]
            .into_iter()
            .chain(commands.iter().map(|(name, monitor)| shell_command(name, monitor)))
            .collect()
    };
    let ask = step(
        "Ask both sides for their status:",
        &[("query-status", source), ("query-status", destination)],
    );
    let take_back = |text| step(text, &[("cont", source)]);
    let hand_over = step(
        "If the source is postmigrate or its QEMU has ended, and the destination is paused, resume the destination:",
        &[("cont", destination)],
    );
    let running =
        step("If the guest runs on one side, end the other QEMU and do nothing more.", &[]);
    match doubt {
        Doubt::SourceDied => [
            hand_over,
            step("Otherwise the guest's memory is lost, and it has to be booted again.", &[]),
        ]
        .concat(),
        Doubt::ShutDown => step("End the destination, and boot the guest where you want it.", &[]),
        Doubt::Unseen => step("This command has not touched the guest.", &[]),
        Doubt::RanTwice => {
            [step("End the source's QEMU, and check the guest's disks.", &[]), ask].concat()
        }
        Doubt::SourceUnknown | Doubt::OtherMigration => {
            let back = take_back(
                "If the source is postmigrate and no destination has the guest, resume the source:",
            );
            let wait =
                step("If another command is migrating this guest, leave it to that one.", &[]);
            [wait, ask, running, hand_over, back].concat()
        }
        Doubt::SourceNotResumed => {
            [ask, running, take_back("Otherwise end the destination's QEMU and resume the source:")]
                .concat()
        }
        Doubt::DestinationUnconfirmed => {
            let back = take_back(
                "If the destination's QEMU has ended, the guest may have written to its disks there: boot it again, or, \
                 if you know that it has not, resume the source:",
            );
            [ask, running, hand_over, back].concat()
        }
        Doubt::WentElsewhere => take_back(
            "Another QEMU listening on --address may be running the guest. If none is, resume the source:",
        ),
        Doubt::ResumedByAnother => [
            step(
                "The guest runs on the destination. Stop the source at once:",
                &[("stop", source)],
            ),
            ask,
        ]
        .concat(),
    }
}

fn shell_command(name: &str, monitor: &QmpAddress) -> String {
    let socket = match monitor {
        QmpAddress::Tcp(address) => format!("TCP:{address}"),
        QmpAddress::Unix(path) | QmpAddress::Ssh(SshAddress { path, .. }) => {
            // socat gives most punctuation a meaning.
            let escape = |c: char| {
                if c.is_alphanumeric() || "/._-".contains(c) {
                    c.to_string()
                } else {
                    format!("\\{c}")
                }
            };
            format!(
                "UNIX-CONNECT:{}",
                path.to_string_lossy().chars().map(escape).collect::<String>()
            )
        }
    };
    let socket = format!("{socket},shut-none");
    let mut socat = format!("socat -t 2 - {}", shlex::try_quote(&socket).unwrap_or_default());
    if let QmpAddress::Ssh(address) = monitor {
        socat = format!(
            "ssh {} {}",
            address.login().join(" "),
            shlex::try_quote(&socat).unwrap_or_default()
        );
    }
    format!(r#"  echo '{{"execute":"qmp_capabilities"}} {{"execute":"{name}"}}' | {socat}"#)
}
