//! Which connections are the relay's: those to some ports of some hosts.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Serialize, Serializer};

/// A range of TCP ports, with both ends. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    first: u16,
    last: u16,
}

impl Ports {
    /// libvirt's default migration ports.
    pub const LIBVIRT: Self = Self { first: 49152, last: 49215 };

    /// `None` if the range is backwards or starts at 0.
    pub fn new(first: u16, last: u16) -> Option<Self> {
        (0 < first && first <= last).then_some(Self { first, last })
    }

    /// The lowest port.
    pub fn first(self) -> u16 {
        self.first
    }

    /// The highest port.
    pub fn last(self) -> u16 {
        self.last
    }

    /// Whether `port` is one of them.
    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }

    /// Whether all of `others` are among them.
    pub fn covers(self, others: Self) -> bool {
        self.contains(others.first) && self.contains(others.last)
    }
}

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ends = ["-", "–", ":", ".."].iter().find_map(|joint| text.split_once(joint));
        let (first, last) = ends.unwrap_or((text, text));
        let port = |text: &str| text.trim().parse().ok();
        port(first).zip(port(last)).and_then(|(first, last)| Self::new(first, last)).ok_or_else(
            || format!("{text:?} is no range of ports; write it like {}", Self::LIBVIRT),
        )
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.first == self.last { Ok(()) } else { write!(f, "-{}", self.last) }
    }
}

impl Serialize for Ports {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The hosts to which connections are carried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peers {
    /// Every other host.
    All,
    /// Those in these networks. With none, the relay only receives.
    Only(Vec<IpNet>),
}

impl Peers {
    /// Whether `host` is one of them.
    pub fn contains(&self, host: IpAddr) -> bool {
        match self {
            Self::All => true,
            Self::Only(networks) => networks.iter().any(|net| net.contains(&host.to_canonical())),
        }
    }
}

impl FromStr for Peers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse = |word: &str| {
            format!("{word:?} is no network; write all, none, or a list like 10.0.0.0/24,fd00::2")
        };
        let network = |word: &str| {
            let host = || word.parse().map(|host: IpAddr| host.to_canonical().into());
            word.parse().map(|net: IpNet| net.trunc()).or_else(|_| host()).map_err(|_| refuse(word))
        };
        let text = text.trim().to_ascii_lowercase();
        let words = text.split([',', ' ']).filter(|word| !word.is_empty());
        match words.collect::<Vec<_>>()[..] {
            [] => Err(refuse(&text)),
            ["all"] => Ok(Self::All),
            ["none"] => Ok(Self::Only(Vec::new())),
            ref words => {
                words.iter().copied().map(network).collect::<Result<_, _>>().map(Self::Only)
            }
        }
    }
}

impl fmt::Display for Peers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Only(networks) if networks.is_empty() => f.write_str("none"),
            Self::Only(networks) => {
                f.write_str(&networks.iter().map(IpNet::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_as_people_type_them() {
        for text in ["49152-49215", " 49152 - 49215 ", "49152:49215", "49152..49215"] {
            assert_eq!(text.parse(), Ok(Ports::LIBVIRT));
        }
        assert_eq!("4444".parse::<Ports>().unwrap().to_string(), "4444");
        for text in ["", "0-9", "9-8", "1-65536", "1-2-3", "1; flush ruleset"] {
            assert!(text.parse::<Ports>().is_err(), "{text}");
        }
    }

    #[test]
    fn peers_are_read_as_people_type_them() {
        for (typed, clean) in
            [("ALL", "all"), ("none", "none"), ("10.0.0.7/24, FD00::2", "10.0.0.0/24,fd00::2/128")]
        {
            assert_eq!(typed.parse::<Peers>().unwrap().to_string(), clean);
        }
        for text in ["", ",", "host", "all,10.0.0.1", "10.0.0.0/33"] {
            assert!(text.parse::<Peers>().is_err(), "{text}");
        }
    }
}
