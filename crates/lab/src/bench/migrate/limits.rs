//! The limits: the guest's non-zero bytes by plain sockets or by memcpy, straight from and into its RAM.
//!
//! Both ends know beforehand where the bytes are, and the guest does not run.

use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use pageferry_verbs::memory::{self, Memory};

use super::course::{self, Course};
use super::heat::{Lap, Track};
use super::hosts::Hosts;
use crate::Timing;

#[allow(unsafe_code, reason = "the safe accessors would copy twice")]
pub(super) fn memcpy(course: &Course, threads: usize, track: Track<'_>) -> anyhow::Result<Lap> {
    let hosts = Hosts::new(course)?;
    let (pieces, from, to) =
        (hosts.data_pieces(), hosts.source.start().0, hosts.destination.start().0);
    let copy = |piece: &Range<usize>| {
        let (from, to) = ((from + piece.start) as *const u8, (to + piece.start) as *mut u8);
        // SAFETY: `hosts` keeps two distinct, writable mappings of one length, which nobody else
        // uses. The pieces lie within that length, do not overlap, and each goes to one thread.
        unsafe { ptr::copy_nonoverlapping(from, to, piece.len()) }
    };
    hosts.lap(track, || {
        let began = Instant::now();
        thread::scope(|scope| {
            for first in 0..threads {
                let share = pieces.iter().skip(first).step_by(threads);
                scope.spawn(move || share.for_each(copy));
            }
        });
        Ok(Timing { total: began.elapsed(), blackout: Duration::ZERO })
    })
}

pub(super) fn tcp(course: &Course, streams: usize, track: Track<'_>) -> anyhow::Result<Lap> {
    let hosts = Hosts::new(course)?;
    let pieces = hosts.data_pieces();
    let listener = TcpListener::bind((course::destination_host(), 0))?;
    hosts.lap(track, || {
        let began = Instant::now();
        thread::scope(|scope| {
            let mut ends = Vec::new();
            for stream in 0..streams {
                let share = || pieces.iter().skip(stream).step_by(streams).cloned();
                let (near, (far, _)) =
                    (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
                let (mut sent, mut received, hosts) = (share(), share(), &hosts);
                ends.push(
                    scope.spawn(move || sent.try_for_each(|p| send(&near, &hosts.source, p))),
                );
                ends.push(scope.spawn(move || {
                    received.try_for_each(|piece| receive(&far, &hosts.destination, piece))
                }));
            }
            ends.into_iter().try_for_each(|end| end.join().expect("a stream does not panic"))
        })?;
        Ok(Timing { total: began.elapsed(), blackout: Duration::ZERO })
    })
}

fn send(socket: &TcpStream, from: &Memory, piece: Range<usize>) -> io::Result<()> {
    repeat(piece, |at, len| {
        memory::send(
            socket.as_fd(),
            &from.sources(at, len).into_iter().flatten().collect::<Vec<_>>(),
        )
    })
}

fn receive(socket: &TcpStream, into: &Memory, piece: Range<usize>) -> io::Result<()> {
    repeat(piece, |at, len| {
        let mut targets: Vec<_> = into.targets(at, len).into_iter().flatten().collect();
        memory::receive(socket.as_fd(), &mut targets)
    })
}

/// Calls `step` with the offset and length of what is left, until it has moved all of `piece`.
fn repeat(
    mut piece: Range<usize>,
    step: impl Fn(usize, usize) -> io::Result<usize>,
) -> io::Result<()> {
    while !piece.is_empty() {
        match step(piece.start, piece.len()) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            moved => piece.start += moved?,
        }
    }
    Ok(())
}
