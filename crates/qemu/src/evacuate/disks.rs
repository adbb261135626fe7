//! Which of a guest's disks are copied.

use std::fs;

use anyhow::{Context, bail};

use super::attempt::Subject;
use super::hosts::Hosts;
use super::options::{Options, Sharing};
use crate::virsh::parse_stats;
use crate::xml::{Definition, Disk, Storage};

/// The `statfs` types of NFS, GFS2, OCFS2, CephFS, SMB (three), AFS, GPFS, ACFS, BeeGFS and Lustre.
const SHARED_FILE_SYSTEMS: [u32; 12] = [
    0x6969,
    0x0116_1970,
    0x7461_636f,
    0x00c3_6400,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x6b41_4653,
    0x4750_4653,
    0x6163_6673,
    0x1983_0326,
    0x0bd0_0bd0,
];
/// The types of ext4, XFS, Btrfs, ZFS, F2FS, bcachefs, tmpfs and overlayfs.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0xca45_1a4e,
    0x0102_1994,
    0x794c_7630,
];

/// `None` for a block device, which may be local or on a SAN, and for FUSE and the like.
fn sharing(path: &str) -> Option<Sharing> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let kind = u32::try_from(rustix::fs::statfs(path).ok()?.f_type).ok()?;
    let shared = SHARED_FILE_SYSTEMS.contains(&kind).then_some(Sharing::Shared);
    shared.or(LOCAL_FILE_SYSTEMS.contains(&kind).then_some(Sharing::Local))
}

/// The targets, such as `vda`, of the disks to copy. It never guesses: a shared disk would be
/// copied onto itself, and a local one that stayed behind would be missing or stale.
pub(super) fn to_copy(
    guest: &Definition,
    hosts: &Hosts,
    options: &Options,
) -> anyhow::Result<Vec<String>> {
    if !options.copy_storage {
        // libvirt refuses a local file, and knows of folders that the operator has declared shared.
        return Ok(Vec::new());
    }
    let mut local = Vec::new();
    for Disk { target, storage } in &guest.writable_disks {
        let path = match storage {
            Storage::Path(path) => path.clone(),
            Storage::Volume { pool, name } => {
                let path = hosts.source.virsh.run(&["vol-path", "--pool", pool, "--vol", name])?;
                path.trim_end_matches('\n').into()
            }
        };
        let seen = hosts.is_on_source.then(|| sharing(&path)).flatten();
        let sharing = seen.or(options.unknown_disks).with_context(|| {
            format!(
                "cannot tell whether the destination shares the disk {path}: give \
                 --unknown-disks local to copy it, or --unknown-disks shared"
            )
        })?;
        local.extend((sharing == Sharing::Local).then(|| (target.clone(), path)));
    }
    if !local.is_empty() {
        // libvirt writes over whatever it finds at a disk's path.
        let theirs =
            hosts.destination.virsh.run(&["domstats", "--block", "--backing", "--nowait"])?;
        for [other, name, value] in parse_stats(&theirs) {
            let is_ours = name.ends_with(".path") && local.iter().any(|(_, path)| path == value);
            if is_ours && other != guest.name {
                bail!("copying {value} would overwrite a disk of the destination's guest {other}");
            }
        }
    }
    Ok(local.into_iter().map(|(target, _)| target).collect())
}

/// What a first pass has to send: the memory that the guest has touched, and its copied disks.
pub(super) fn bytes_in_use(guest: &Subject, hosts: &Hosts) -> anyhow::Result<u64> {
    let text = hosts.source.virsh.run(&["domstats", "--balloon", "--block", &guest.uuid])?;
    let stats = parse_stats(&text);
    let number =
        |wanted: &str| stats.iter().find(|[_, name, _]| *name == wanted)?[2].parse::<u64>().ok();
    let disks = stats.iter().filter(|[.., value]| guest.disks.iter().any(|target| target == value));
    let disks = disks.filter_map(|[_, name, _]| name.strip_suffix(".name"));
    let disk_bytes: u64 = disks.filter_map(|disk| number(&format!("{disk}.physical"))).sum();
    // Huge pages do not count as resident.
    let touched_kib = number("balloon.rss").filter(|_| !guest.live.has_huge_pages);
    Ok((touched_kib.unwrap_or(u64::MAX).min(guest.live.memory_kib) << 10) + disk_bytes)
}

/// A warning for each file that the destination is unlikely to see.
pub(super) fn left_behind(guest: &Definition) -> impl Iterator<Item = String> {
    guest.writable_disks.iter().filter_map(|disk| match &disk.storage {
        Storage::Path(path) if sharing(path) == Some(Sharing::Local) => {
            Some(format!("{path} is a local file, which libvirt moves only with --copy-storage"))
        }
        _ => None,
    })
}
