//! Hosts, ports and QMP sockets.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use super::error::UsageError;

/// A host with an optional port: `host`, `host:4444`, `::1`, `[::1]:4444`, `rdma://host`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The port, if one was typed.
    pub port: Option<u16>,
}

impl Address {
    /// This address, with `port` unless it has its own.
    pub fn or_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port: self.port.or(Some(port)) }
    }

    /// Looks the host up. A missing port becomes 0.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), self.port.unwrap_or(0)).to_socket_addrs()?.collect())
    }
}

impl FromStr for Address {
    type Err = UsageError;

    fn from_str(text: &str) -> Result<Self, UsageError> {
        let refuse = |why| {
            UsageError(format!("{text:?} {why}; write it like host, host:4444 or [::1]:4444"))
        };
        let bare = without_scheme(text.trim()).trim_end_matches('/');
        let (host, port) = match bare.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, "")) => (host, None),
            Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or("missing colon"))),
            None if is_ipv6(bare) => (bare, None),
            None => bare.rsplit_once(':').map_or((bare, None), |(host, port)| (host, Some(port))),
        };
        // A lone number is a port, which the resolver would take for an IPv4 address.
        let is_name =
            host.chars().all(is_name_character) && !host.chars().all(|c| c.is_ascii_digit());
        if !is_name && !is_ipv6(host) {
            return Err(refuse("names no host"));
        }
        let port = port
            .map(str::parse)
            .transpose()
            .map_err(|_| refuse("has no port between 0 and 65535"))?;
        Ok(Self { host: host.to_owned(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(out, "[{}]", self.host)
        } else {
            out.write_str(&self.host)
        }?;
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}

fn without_scheme(text: &str) -> &str {
    let Some((scheme, rest)) = text.split_once(':') else { return text };
    let known = ["rdma", "tcp"].iter().any(|name| scheme.eq_ignore_ascii_case(name));
    // `rdma:4444` is a host called rdma.
    if known && rest.parse::<u16>().is_err() { rest.trim_start_matches("//") } else { text }
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-._".contains(character)
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<Ipv6Addr>().is_ok() && zone.chars().all(is_name_character)
}

/// Where a QEMU's monitor listens: `/path`, `unix:/path`, `host:port`, `tcp:host:port` or `ssh://host/path`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum QmpAddress {
    /// A Unix socket.
    #[display("{}", _0.display())]
    Unix(PathBuf),
    /// A TCP port.
    Tcp(Address),
    /// A Unix socket on another host.
    Ssh(SshAddress),
}

/// A path on a host that ssh reaches: `ssh://[user@]host[:port]/path`.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("ssh://{}{host}{}", user.as_ref().map_or(String::new(), |user| format!("{user}@")), path.display())]
pub struct SshAddress {
    /// The user, unless ssh is to choose.
    pub user: Option<String>,
    /// The host, or ssh's alias for it, and the port of its sshd.
    pub host: Address,
    /// An absolute path.
    pub path: PathBuf,
}

impl SshAddress {
    /// Reads what follows `ssh://`.
    fn parse(text: &str) -> Option<Self> {
        let (login, path) = text.split_at(text.find('/')?);
        let (user, host) =
            login.rsplit_once('@').map_or((None, login), |(user, host)| (Some(user), host));
        // ssh would read a dash as an option, and may hand both to a shell in a `ProxyCommand`.
        let is_plain = |name: &str| !name.is_empty() && !name.starts_with('-');
        let is_user =
            |name: &str| is_plain(name) && name.chars().all(|c| is_name_character(c) || c == '@');
        // As in scp's `host:/path`.
        let host: Address = host.strip_suffix(':').unwrap_or(host).parse().ok()?;
        (user.is_none_or(is_user) && is_plain(&host.host) && path != "/").then(|| Self {
            user: user.map(str::to_owned),
            host,
            path: path.into(),
        })
    }

    /// The arguments with which ssh logs in there.
    pub fn login(&self) -> Vec<String> {
        let port = self.host.port.map(|port| format!("-p{port}"));
        let user = self.user.as_ref().map(|user| format!("-l{user}"));
        port.into_iter().chain(user).chain([self.host.host.clone()]).collect()
    }
}

impl FromStr for QmpAddress {
    type Err = UsageError;

    fn from_str(text: &str) -> Result<Self, UsageError> {
        let refuse = || {
            UsageError(format!(
                "{text:?} is not a QMP socket; give its path, HOST:PORT or ssh://[USER@]HOST/PATH"
            ))
        };
        // What follows a comma in QEMU's own `-qmp` argument is for the listening side.
        let pasted = text.trim().split(",server").next().unwrap_or_default();
        if let Some((_, rest)) =
            pasted.split_once("://").filter(|(it, _)| it.eq_ignore_ascii_case("ssh"))
        {
            return SshAddress::parse(rest).map(Self::Ssh).ok_or_else(refuse);
        }
        let path = pasted.strip_prefix("unix://").or(pasted.strip_prefix("unix:"));
        match (path, pasted.parse::<Address>()) {
            (Some(""), _) => Err(refuse()),
            (Some(path), _) => Ok(Self::Unix(path.into())),
            (None, Ok(address)) if address.port.is_some() => Ok(Self::Tcp(address)),
            _ if pasted.is_empty() || pasted.contains(':') && !pasted.contains('/') => {
                Err(refuse())
            }
            _ => Ok(Self::Unix(pasted.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (typed, clean) in [
            ("host", "host"),
            (" host.example:4444\r\n", "host.example:4444"),
            ("rdma://host", "host"),
            ("rdma://host:1/", "host:1"),
            ("rdma:10.0.0.2:4444", "10.0.0.2:4444"),
            ("rdma:4444", "rdma:4444"),
            ("::1", "[::1]"),
            ("[::1]:4444", "[::1]:4444"),
            ("rdma://[fe80::1%eth0]", "[fe80::1%eth0]"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn an_address_cannot_smuggle_options_into_a_uri() {
        for text in [
            "",
            ":4444",
            "4444",
            "host:",
            "host:70000",
            "host,to=5",
            "a b",
            "[::1]4444",
            "[::1",
            "ssh://host",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_monitor_is_a_path_or_a_port() {
        let unix = |path: &str| Ok(QmpAddress::Unix(path.into()));
        assert_eq!("/run/a:1.qmp".parse(), unix("/run/a:1.qmp"));
        assert_eq!("vm.qmp".parse(), unix("vm.qmp"));
        assert_eq!("unix:/run/vm,server=on,wait=off".parse(), unix("/run/vm"));
        assert_eq!("tcp:[::1]:4445".parse(), Ok(QmpAddress::Tcp("[::1]:4445".parse().unwrap())));
        for (typed, clean) in [
            ("ssh://me@[::1]:2222/run/a b", "ssh://me@[::1]:2222/run/a b"),
            ("SSH://host:/run/vm,server=on", "ssh://host/run/vm"),
        ] {
            assert_eq!(typed.parse::<QmpAddress>().unwrap().to_string(), clean);
        }
        let by_ssh = ["ssh://host", "ssh://host/", "ssh:///a", "ssh://-V/a", "ssh://$(x)@host/a"];
        for text in ["", "unix:", "host:99999", "tcp:host"].into_iter().chain(by_ssh) {
            assert!(text.parse::<QmpAddress>().is_err(), "{text}");
        }
    }
}
