//! A child QEMU's guest RAM, read and written from outside.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};

use anyhow::Context;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use pageferry_qemu::qmp::Monitor;

use super::content::{Content, Mix};
use super::guest::{Guest, PAGE, STATE_PAGE};
use super::machine::Machine;

/// Block sizes are multiples of this, so no piece spans two blocks.
const PIECE: usize = 1 << 20;

/// The RAM of one QEMU, as if its blocks lay end to end. Stop the guest before you compare it.
#[derive(Debug)]
pub struct Ram {
    pub(crate) owner: Pid,
    /// Each block's offset in the guest and address in QEMU.
    blocks: Vec<(u64, u64)>,
    size: u64,
    guest: Guest,
}

impl Ram {
    pub(crate) fn open(pid: u32, machine: &Machine, monitor: &mut Monitor) -> anyhow::Result<Self> {
        let (mut blocks, mut size) = (Vec::new(), 0);
        for block in &machine.blocks {
            let answer = monitor.human(&format!("gpa2hva {size:#x}"))?;
            let address = answer
                .trim()
                .rsplit_once(" is 0x")
                .and_then(|(_, hex)| u64::from_str_radix(hex, 16).ok());
            blocks.push((
                size,
                address.with_context(|| format!("cannot find the guest's RAM: {answer}"))?,
            ));
            size += block.size;
        }
        let ram =
            Self { owner: Pid::from_raw(pid.try_into()?), blocks, size, guest: machine.guest() };
        ram.ticks()
            .context("cannot read QEMU's memory; kernel.yama.ptrace_scope must be 0 or 1")?;
        Ok(ram)
    }

    /// Content by `mix`, whose files are pieces of this QEMU's program.
    pub fn mixed(&self, mix: Mix, seed: u64) -> io::Result<Content> {
        Ok(Content::mixed(mix, seed, &fs::read(format!("/proc/{}/exe", self.owner))?))
    }

    /// Fills everything above the first MiB with `mix`, leaving its zero pages untouched.
    pub fn fill(&self, mix: Mix, seed: u64) -> io::Result<()> {
        self.mixed(mix, seed)?.pour(self.size, |offset, bytes| self.write(offset, bytes))
    }

    /// Changes guest memory behind QEMU's back: a migration under way does not notice.
    pub fn write(&self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let room = PIECE - usize::try_from(offset % PIECE as u64).unwrap_or(0);
            let (piece, rest) = bytes.split_at(room.min(bytes.len()));
            let target = self.place(offset, piece.len())?;
            whole(process_vm_writev(self.owner, &[IoSlice::new(piece)], &[target])?, target)?;
            (offset, bytes) = (offset + piece.len() as u64, rest);
        }
        Ok(())
    }

    /// How many times the guest's timer has ticked. It grows for as long as the guest runs.
    pub fn ticks(&self) -> io::Result<u32> {
        self.word(STATE_PAGE)
    }

    /// The offsets of the pages in which `copy` differs from this RAM in any byte.
    pub fn pages_unlike(&self, copy: &Self) -> io::Result<Vec<u64>> {
        self.compare(copy, |_, _| false)
    }

    /// The same for a copy on which the guest has run on: exactly the writes that it has made since are allowed.
    pub fn pages_unlike_successor(&self, copy: &Self) -> io::Result<Vec<u64>> {
        let since = self.word(STATE_PAGE + 4)? + 1
            ..=copy.word(STATE_PAGE + 4)? + self.guest.writes_per_tick;
        self.compare(copy, |offset, word| {
            offset / PAGE == STATE_PAGE / PAGE
                || self.guest.write_of(offset, word).is_some_and(|number| since.contains(&number))
        })
    }

    fn compare(&self, copy: &Self, excused: impl Fn(u64, u32) -> bool) -> io::Result<Vec<u64>> {
        let (mut ours, mut theirs, mut pages) = (vec![0; PIECE], vec![0; PIECE], Vec::new());
        for start in (0..self.size).step_by(PIECE) {
            self.read(start, &mut ours)?;
            copy.read(start, &mut theirs)?;
            if ours != theirs {
                let words = (start..)
                    .step_by(4)
                    .zip(ours.as_chunks::<4>().0.iter().zip(theirs.as_chunks::<4>().0));
                let wrong = words.filter(|(offset, (old, new))| {
                    old != new && !excused(*offset, u32::from_le_bytes(**new))
                });
                pages.extend(wrong.map(|(offset, _)| offset / PAGE * PAGE));
                pages.dedup();
            }
        }
        Ok(pages)
    }

    fn word(&self, offset: u64) -> io::Result<u32> {
        let mut bytes = [0; 4];
        self.read(offset, &mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let source = self.place(offset, buffer.len())?;
        whole(process_vm_readv(self.owner, &mut [IoSliceMut::new(buffer)], &[source])?, source)
    }

    fn place(&self, offset: u64, len: usize) -> io::Result<RemoteIoVec> {
        let (start, address) =
            self.blocks[self.blocks.partition_point(|&(start, _)| start <= offset) - 1];
        Ok(RemoteIoVec {
            base: (address + offset - start).try_into().map_err(io::Error::other)?,
            len,
        })
    }
}

fn whole(copied: usize, place: RemoteIoVec) -> io::Result<()> {
    if copied == place.len { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
