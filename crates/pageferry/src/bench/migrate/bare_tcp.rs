//! The yardstick: the guest's non-zero bytes over plain sockets, straight from and into its RAM.
//!
//! Both ends know beforehand where the bytes are, and the guest does not run.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use pageferry_verbs::memory::{self, Memory};

use super::hosts::Hosts;
use super::ways::{Course, Lap};
use crate::lab::Timing;

/// Streams take turns in pieces of this size, so that their shares are even.
const PIECE: usize = 1 << 20;

pub(super) fn run(course: &Course) -> anyhow::Result<Lap> {
    let (hosts, streams) = (Hosts::new(course)?, usize::from(course.channels));
    let cut =
        |run: Range<usize>| run.clone().step_by(PIECE).map(move |at| at..run.end.min(at + PIECE));
    let pieces: Vec<_> = hosts.data_runs().into_iter().flat_map(cut).collect();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    hosts.lap(|| {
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
