//! The environment variables through which `pageferry run`, or a user, sets the device up.

#![deny(unsafe_code)]

use std::{env, io};

use pageferry_verbs::{KeyFile, QemuHost, Security, SoftConfig};
use tracing::level_filters::LevelFilter;

/// The device's settings, or what is wrong with them.
pub(crate) fn soft_config(qemu_host: &'static dyn QemuHost) -> Result<SoftConfig, String> {
    let insecure = switch("PAGEFERRY_INSECURE")?.unwrap_or(false);
    let stall_timeout = variable("PAGEFERRY_STALL_TIMEOUT", "a time such as 10s", |text| {
        humantime::parse_duration(text).ok().filter(|time| !time.is_zero())
    })?;
    let lanes = variable("PAGEFERRY_LANES", "a number from 0 to 16", |text| {
        text.parse().ok().filter(|lanes| *lanes <= 16)
    })?;
    let mut config = SoftConfig::default();
    config.security = match env::var_os("PAGEFERRY_KEY_FILE") {
        Some(path) => Security::Key(KeyFile::open(path).map_err(|error| error.to_string())?),
        None if insecure => Security::Insecure,
        None => Security::LoopbackOnly,
    };
    config.stall_timeout = stall_timeout.unwrap_or(config.stall_timeout);
    config.lanes = lanes.or(config.lanes);
    config.extensions = switch("PAGEFERRY_EXTENSIONS")?.unwrap_or(config.extensions);
    config.crc = switch("PAGEFERRY_CRC")?.unwrap_or(config.crc);
    config.qemu_aware = switch("PAGEFERRY_QEMU_AWARE")?.unwrap_or(true);
    config.qemu_host = Some(qemu_host);
    Ok(config)
}

/// Logs to standard error: bare warnings, unless `PAGEFERRY_LOG` asks for a log.
pub(crate) fn start_logging() -> Result<(), String> {
    let levels = "off, error, warn, info, debug or trace";
    let log = tracing_subscriber::fmt().with_writer(io::stderr);
    // It fails only in a forked child, which has the parent's logger.
    let _ = match variable("PAGEFERRY_LOG", levels, |text| text.parse::<LevelFilter>().ok())? {
        Some(level) => log.with_max_level(level).try_init(),
        None => log
            .with_max_level(LevelFilter::WARN)
            .without_time()
            .with_level(false)
            .with_target(false)
            .try_init(),
    };
    Ok(())
}

fn switch(name: &str) -> Result<Option<bool>, String> {
    variable(name, "1 or 0", |text| match &*text.to_ascii_lowercase() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    })
}

fn variable<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, String> {
    let text = env::var_os(name).unwrap_or_default();
    match text.to_str().map(str::trim) {
        Some("") => Ok(None),
        word => word.and_then(parse).map(Some).ok_or(format!("{name} is {text:?}; use {expected}")),
    }
}
