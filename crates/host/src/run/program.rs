//! Finding the program, and telling early if a preloaded library cannot get into it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use object::NativeEndian;
use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use rustix::fs::{Mode, getxattr};
use rustix::process::{getgid, getuid};

/// The file that a shell would run for `name`.
pub(super) fn find(name: &OsStr) -> anyhow::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    which::which(name)
        .ok()
        .with_context(|| format!("cannot find {name:?} in PATH: install it, or give its full path"))
}

/// Refuses a program in which the dynamic loader would ignore `LD_PRELOAD`.
pub(super) fn check_preloadable(path: &Path) -> anyhow::Result<()> {
    let shown = path.display();
    let file = path.metadata().with_context(|| format!("cannot run {shown}"))?;
    ensure!(file.is_file(), "cannot run {shown}: it is not a file");
    let mode = Mode::from_raw_mode(file.mode());
    if (mode.contains(Mode::SUID) && file.uid() != getuid().as_raw())
        || (mode.contains(Mode::SGID) && file.gid() != getgid().as_raw())
    {
        bail!(
            "{shown} is setuid or setgid, so it ignores preloaded libraries: \
             change the user first, as in `sudo pageferry run -- PROGRAM`"
        );
    }
    let has_capabilities = getxattr(path, "security.capability", &mut [0_u8; 32][..]).is_ok();
    ensure!(
        !has_capabilities || getuid().is_root(),
        "{shown} has file capabilities, so it ignores preloaded libraries: run a copy of it, \
         which has none (the soft device needs no CAP_IPC_LOCK)"
    );
    let mut head = Vec::with_capacity(4096);
    // A program may be executable without being readable.
    let _ = File::open(path).and_then(|file| file.take(4096).read_to_end(&mut head));
    ensure!(
        is_static(&head) != Some(true),
        "{shown} is linked statically, so no library can be loaded into it: use a dynamically \
         linked build, or if it only starts the RDMA program, run it through `env`"
    );
    Ok(())
}

/// Whether the 64-bit ELF file that begins with `head` names no dynamic loader, if that shows.
fn is_static(head: &[u8]) -> Option<bool> {
    let header = FileHeader64::<NativeEndian>::parse(head).ok()?;
    let segments = header.program_headers(NativeEndian, head).ok()?;
    Some(segments.iter().all(|segment| segment.p_type(NativeEndian) != PT_INTERP))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::is_static;

    #[test]
    fn a_dynamic_program_and_a_script_are_not_called_static() {
        assert_eq!(is_static(&std::fs::read("/bin/sh").unwrap()), Some(false));
        assert_eq!(is_static(b"#!/bin/sh\n"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_header_gives_no_panic_and_a_short_one_no_verdict(
            mut head in prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 5..200),
        ) {
            head[..5].copy_from_slice(b"\x7fELF\x02");
            prop_assert!(is_static(&head).is_none() || head.len() >= 58);
        }
    }
}
