//! What QEMU sends on its monitor, as a pure function of bytes.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

/// A QEMU release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, derive_more::Display)]
#[display("{major}.{minor}")]
pub struct Version {
    /// The 10 of QEMU 10.0.
    pub major: u32,
    /// The 0 of QEMU 10.0.
    pub minor: u32,
    /// The 2 of QEMU 10.0.2.
    #[serde(default)]
    pub micro: u32,
}

impl Version {
    /// The first release of the series `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor, micro: 0 }
    }

    /// Earlier releases fail when asked for a return path over `rdma:`.
    pub(crate) fn has_return_path_over_rdma(self) -> bool {
        self >= Self::new(8, 0)
    }

    /// The others use an address after they have freed it, and so corrupt their heap.
    pub(crate) fn can_listen_on_rdma(self) -> bool {
        !matches!(self, Self { major: 8, minor: 2, micro: 0..=2 })
    }
}

/// Something that QEMU reports unasked.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Such as `STOP`.
    pub name: String,
    /// Its details.
    pub data: Value,
    /// When it happened, since 1970 by the clock of QEMU's host.
    pub timestamp: Duration,
}

/// One message from QEMU.
#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// The first message on a connection.
    Greeting(Version),
    /// The answer to a command.
    Reply {
        /// The command's id.
        id: Option<u64>,
        /// What it returned, or why it was refused.
        result: Result<Value, String>,
    },
    /// An event.
    Event(Event),
}

/// Bytes that no QMP monitor sends.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it does not speak QMP; start QEMU with -qmp, not -monitor")]
pub struct NotQmp;

impl Message {
    /// Reads the first message of `bytes` and says how long it was; `None` if more bytes are needed.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, NotQmp> {
        let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<Value>();
        match values.next() {
            None => Ok(None),
            Some(Err(error)) if error.is_eof() => Ok(None),
            Some(Err(_)) => Err(NotQmp),
            Some(Ok(value)) => {
                Ok(Some((Self::classify(value).ok_or(NotQmp)?, values.byte_offset())))
            }
        }
    }

    fn classify(mut value: Value) -> Option<Self> {
        let id = value["id"].as_u64();
        if let Some(version) = value.pointer("/QMP/version/qemu") {
            Version::deserialize(version).ok().map(Self::Greeting)
        } else if let Some(returned) = value.get_mut("return") {
            Some(Self::Reply { id, result: Ok(returned.take()) })
        } else if let Some(reason) = value["error"]["desc"].as_str() {
            Some(Self::Reply { id, result: Err(reason.to_owned()) })
        } else {
            let part = |name| value["timestamp"][name].as_u64().unwrap_or(0);
            let timestamp = Duration::from_secs(part("seconds"))
                .checked_add(Duration::from_micros(part("microseconds")))?;
            Some(Self::Event(Event {
                name: value["event"].as_str()?.to_owned(),
                data: value["data"].clone(),
                timestamp,
            }))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_may_span_lines_and_arrive_in_pieces() {
        let pretty = b"{\r\n  \"return\": {\r\n    \"a\": 1\r\n  },\r\n  \"id\": 7\r\n}";
        for length in 0..pretty.len() {
            assert_eq!(Message::parse(&pretty[..length]), Ok(None), "{length}");
        }
        let reply = Message::Reply { id: Some(7), result: Ok(serde_json::json!({"a": 1})) };
        assert_eq!(
            Message::parse(&[&pretty[..], b"\r\n{"].concat()),
            Ok(Some((reply, pretty.len())))
        );
    }

    #[test]
    fn other_protocols_are_recognised_as_such() {
        for bytes in [
            "QEMU 7.2.0 monitor - type 'help'\r\n",
            "SSH-2.0-OpenSSH\r\n",
            "[1]",
            "{}",
            "220 mail\r\n",
        ] {
            assert_eq!(Message::parse(bytes.as_bytes()), Err(NotQmp), "{bytes}");
        }
    }
}
