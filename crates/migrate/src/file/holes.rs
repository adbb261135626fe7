//! Finding a file's holes without filling them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use vm_memory::GuestAddress;

use crate::GuestRange;

/// The holes in the first `len` bytes of `file`.
pub(super) fn find(file: &File, len: u64) -> io::Result<Vec<GuestRange>> {
    let mut holes = Vec::new();
    let mut add = |start: u64, end: u64| {
        let len = usize::try_from(end.saturating_sub(start)).unwrap_or(0);
        holes.extend((len > 0).then_some(GuestRange { start: GuestAddress(start), len }));
    };
    // Seeking finds none on hugetlbfs, and mapping one fills it. Reading does neither.
    if let Some(page_len) = super::huge_page_len(file) {
        for start in (0..len).step_by(page_len) {
            let end = len.min(start + page_len as u64);
            if reads_as_zeros(file, start, end)? {
                add(start, end);
            }
        }
        return Ok(holes);
    }
    let mut start = 0;
    while start < len {
        let data = match seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => len,
            other => other?.min(len),
        };
        add(start, data);
        start = if data < len { seek(file, SeekFrom::Hole(data))?.max(data + 1) } else { len };
    }
    Ok(holes)
}

fn reads_as_zeros(file: &File, start: u64, end: u64) -> io::Result<bool> {
    const STEP: usize = 16 << 10;
    let mut buffer = [0; STEP];
    for offset in (start..end).step_by(STEP) {
        let bytes = &mut buffer[..usize::try_from(end - offset).map_or(STEP, |n| n.min(STEP))];
        file.read_exact_at(bytes, offset)?;
        if *bytes != [0; STEP][..bytes.len()] {
            return Ok(false);
        }
    }
    Ok(true)
}
