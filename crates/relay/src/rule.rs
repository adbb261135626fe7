//! The nftables rule that turns this host's migration connections to the relay.

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use ipnet::IpNet;
use pageferry_verbs::Security;

use crate::intake::RULE_WITNESS;
use crate::{INTAKE_PORT, Peers, Ports, StartError};

/// What the rule catches. Its text is a script for `nft -f`, which replaces any earlier rule at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The ports of the connections.
    pub ports: Ports,
    /// The hosts to which they go.
    pub peers: Peers,
    /// The relay has a key, so only those connections of a soft device pass that have one too.
    pub keyed: bool,
}

impl Rule {
    /// The nftables table that holds it.
    pub const TABLE: &str = "inet pageferry";

    /// Puts it in force in this network namespace, where it outlives the process.
    pub fn load(&self) -> Result<(), StartError> {
        nft(&[], &self.to_string())
    }

    /// Has the kernel check it, and changes nothing.
    pub fn check(&self) -> Result<(), StartError> {
        nft(&["--check"], &self.to_string())
    }

    /// Takes it out of force, if it is in force.
    pub fn unload() -> Result<(), StartError> {
        nft(&[], &removal())
    }

    /// The rule as the table `table`. One that `is_owned` by its loader comes first, so that it is
    /// the one that remembers the connections.
    pub(crate) fn as_table(&self, table: &str, is_owned: bool) -> String {
        format!(
            include_str!("rule.nft.in"),
            table = table,
            flags = if is_owned { "\tflags owner\n" } else { "" },
            nat_priority = if is_owned { -199 } else { -198 },
            ports = self.ports,
            witness = RULE_WITNESS,
            intake_port = INTAKE_PORT,
            carry_openings = self.lines("goto carry"),
            reject_openings = self.lines("reject with tcp reset"),
        )
    }

    /// One rule for each of the peers' networks, ending in `action`.
    fn lines(&self, action: &str) -> String {
        let hosts = match &self.peers {
            Peers::All => vec![String::new()],
            Peers::Only(networks) => Vec::from_iter(networks.iter().map(|network| match network {
                IpNet::V4(network) => format!("ip daddr {network} "),
                IpNet::V6(network) => format!("ip6 daddr {network} "),
            })),
        };
        let passed =
            [Some(Security::KEYED_PRIORITY), (!self.keyed).then_some(Security::CLEAR_PRIORITY)];
        let passed: Vec<_> = passed.iter().flatten().map(|class| format!("0:{class}")).collect();
        // Only a first packet: an older connection, or an answer to a client that happens to have
        // such a port, is not ours.
        let opening = format!("tcp dport {} tcp flags & (syn | ack) == syn", self.ports);
        let foreign =
            format!("meta priority != {{ {} }} fib daddr type != local", passed.join(", "));
        hosts.iter().map(|host| format!("\t\t{host}{opening} {foreign} {action}\n")).collect()
    }
}

/// Declaring the table first lets deleting it succeed.
fn removal() -> String {
    format!("table {0}\ndelete table {0}\n", Rule::TABLE)
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", removal(), self.as_table(Self::TABLE, false))
    }
}

pub(crate) fn nft_command() -> Command {
    // A root that came by `su` or cron may not have it on the path.
    Command::new(Some("/usr/sbin/nft").filter(|path| Path::new(path).exists()).unwrap_or("nft"))
}

fn nft(options: &[&str], script: &str) -> Result<(), StartError> {
    let mut child = nft_command()
        .args(options)
        .args(["--file", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(StartError::NoNft)?;
    let written = child.stdin.take().map_or(Ok(()), |mut input| input.write_all(script.as_bytes()));
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(written?);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(StartError::Nft(complaint.lines().next().unwrap_or("it gave no reason").into()))
}
