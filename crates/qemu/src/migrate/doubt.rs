//! What to tell an operator whose guest is in doubt.

use pageferry_units::input::{QmpAddress, SshAddress};

use super::handover::Doubt;

/// The steps that resolve `doubt`, with commands to paste into a shell.
pub(super) fn advice(doubt: Doubt, source: &QmpAddress, destination: &QmpAddress) -> Vec<String> {
    let [ask_source, ask_destination] =
        [source, destination].map(|it| shell_command("query-status", it));
    let [resume_source, resume_destination] =
        [source, destination].map(|it| shell_command("cont", it));
    let ask: &[&str] = &["Ask both sides for their status:", &ask_source, &ask_destination];
    let running = &["If the guest runs on one side, end the other QEMU and do nothing more."];
    let hand_over = &[
        "If the source is postmigrate or its QEMU has ended, and the destination is paused, resume the destination:",
        &resume_destination,
    ];
    let steps: &[&[&str]] = match doubt {
        Doubt::SourceDied => {
            &[hand_over, &["Otherwise the guest's memory is lost, and it has to be booted again."]]
        }
        Doubt::ShutDown => &[&["End the destination, and boot the guest where you want it."]],
        Doubt::Unseen => &[&["This command has not touched the guest."]],
        Doubt::RanTwice => &[&["End the source's QEMU, and check the guest's disks."], ask],
        Doubt::SourceUnknown | Doubt::OtherMigration => &[
            &["If another command is migrating this guest, leave it to that one."],
            ask,
            running,
            hand_over,
            &["If the source is postmigrate and no destination has the guest, resume the source:"],
            &[&resume_source],
        ],
        Doubt::SourceNotResumed => &[
            ask,
            running,
            &["Otherwise end the destination's QEMU and resume the source:", &resume_source],
        ],
        Doubt::DestinationUnconfirmed => &[
            ask,
            running,
            hand_over,
            &[
                "If the destination's QEMU has ended, the guest may have written to its disks there: boot it again, or, \
                 if you know that it has not, resume the source:",
                &resume_source,
            ],
        ],
        Doubt::WentElsewhere => &[&[
            "Another QEMU listening on --address may be running the guest. If none is, resume the source:",
            &resume_source,
        ]],
        Doubt::ResumedByAnother => &[
            &["The guest runs on the destination. Stop the source at once:"],
            &[&shell_command("stop", source)],
            ask,
        ],
    };
    steps.concat().into_iter().map(str::to_owned).collect()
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
