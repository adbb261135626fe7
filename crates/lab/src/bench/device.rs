//! The `--device` and `--key` of the benchmarks.

use std::path::Path;

use pageferry_verbs::{Device, KeyError, KeyFile, Security, SoftConfig};

/// Opens what `--device` names.
pub(super) fn open(device: &str, config: SoftConfig) -> pageferry_verbs::Result<Device> {
    match device.trim() {
        "auto" => Ok(Device::auto(config)),
        "soft" => Ok(Device::soft(config)),
        "nic" => Device::nic(None),
        name => Device::nic(Some(name)),
    }
}

pub(super) fn security(key: Option<&Path>) -> Result<Security, KeyError> {
    Ok(key.map(KeyFile::open).transpose()?.map_or(Security::LoopbackOnly, Security::Key))
}
