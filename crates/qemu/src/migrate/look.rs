//! What a QEMU says of its migration and its run state.

use std::time::Instant;

use serde::Deserialize;

use super::evidence::Status;
use super::handover::{Guest, Source};

/// The answer to `query-migrate`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct MigrationInfo {
    pub status: String,
    pub ram: RamInfo,
    #[serde(rename = "total-time")]
    pub total_ms: Option<u64>,
    #[serde(rename = "setup-time")]
    pub setup_ms: u64,
    pub cpu_throttle_percentage: u64,
    pub error_desc: Option<String>,
    pub blocked_reasons: Vec<String>,
    socket_address: Vec<serde_json::Value>,
}

impl MigrationInfo {
    /// QEMU lists the addresses of every listener but that of `rdma:`.
    pub(super) fn listens_on_tcp(&self) -> bool {
        !self.socket_address.is_empty()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct RamInfo {
    pub total: u64,
    pub transferred: u64,
    pub remaining: u64,
    pub dirty_sync_count: u64,
    pub dirty_pages_rate: u64,
    pub page_size: u64,
}

/// What a QEMU said at some moment between `asked_at` and `answered_at`.
#[derive(Clone, Debug)]
pub(super) struct Look {
    pub migration: MigrationInfo,
    /// Such as `running`, `inmigrate` or `postmigrate`. It is read after `migration`.
    pub run_state: String,
    pub asked_at: Instant,
    pub answered_at: Instant,
}

impl Look {
    pub(super) fn status(&self) -> Status {
        status(&self.migration.status)
    }

    /// A suspended guest counts too: it wakes up by itself.
    pub(super) fn is_live(&self) -> bool {
        matches!(self.run_state.as_str(), "running" | "suspended")
    }

    pub(super) fn is_incoming(&self) -> bool {
        self.run_state == "inmigrate"
    }

    /// What this means if the QEMU is a source.
    pub(super) fn as_source(&self) -> Source {
        match (self.status(), self.run_state.as_str()) {
            (Status::UnderWay, _) | (_, "finish-migrate") => Source::Sending,
            (Status::Completed, "postmigrate") => Source::Sent,
            (Status::Failed, "postmigrate") => Source::Stranded,
            _ => Source::Holds,
        }
    }

    /// `None` if the run state is one that a migration gives.
    pub(super) fn guest(&self) -> Option<Guest> {
        match self.run_state.as_str() {
            "inmigrate" | "finish-migrate" | "postmigrate" => None,
            _ if self.is_live() => Some(Guest::Live),
            "paused" => Some(Guest::Paused),
            _ => Some(Guest::Halted),
        }
    }
}

pub(super) fn status(name: &str) -> Status {
    match name {
        "completed" => Status::Completed,
        "" | "none" | "failed" | "cancelled" => Status::Failed,
        _ => Status::UnderWay,
    }
}
