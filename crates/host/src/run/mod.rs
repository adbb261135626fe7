//! Starting a program with our RDMA library loaded into it.

mod library;
mod program;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use pageferry_qemu::environment;

use self::library::Library;

/// Replaces libibverbs and librdmacm with the soft device.
static SOFT_DEVICE: Library = Library::new("soft", pageferry_embed::cdylib!(pageferry_preload));
/// Wraps registration in the real libibverbs.
static TUNER: Library = Library::new("tuner", pageferry_embed::cdylib!(pageferry_tuner));

/// The libraries, with the names under which [`exec`] finds them beside this program.
pub(crate) fn libraries() -> [(String, &'static [u8]); 2] {
    [&SOFT_DEVICE, &TUNER].map(|library| (library.file_name(), library.bytes))
}

/// The command for a program and its arguments, if a library can be loaded into it.
pub fn command(words: &[OsString]) -> anyhow::Result<Command> {
    let (name, arguments) = words.split_first().context("no program was named")?;
    let path = program::find(name)?;
    program::check_preloadable(&path)?;
    let mut command = Command::new(&path);
    command.arg0(name).args(arguments);
    Ok(command)
}

/// Replaces this process with `command`, on a NIC or on the soft device.
pub fn exec<Never>(mut command: Command, is_nic: bool) -> anyhow::Result<Never> {
    let (device, library) = if is_nic { ("nic", &TUNER) } else { ("soft", &SOFT_DEVICE) };
    command.env(environment::DEVICE, device);
    let library = library.install()?;
    // Ours goes last, since sanitizers must come first and tracers want to see the calls before us.
    command
        .env("LD_PRELOAD", joined([env::var_os("LD_PRELOAD"), Some(library.path.clone().into())]));
    // A linked sanitizer does come after us. That is harmless, as we replace no allocator.
    let sanitizer = [Some("verify_asan_link_order=0".into()), env::var_os("ASAN_OPTIONS")];
    command.env("ASAN_OPTIONS", joined(sanitizer));
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// A list with colons between its parts.
fn joined(parts: [Option<OsString>; 2]) -> OsString {
    let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}
