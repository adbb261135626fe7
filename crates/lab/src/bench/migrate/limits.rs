//! The limits: the guest's non-zero bytes by plain sockets or by memcpy, straight from and into its RAM.
//!
//! Both ends know beforehand where the bytes are, and the guest does not run.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{slice, thread};

use super::course::{self, Course};
use super::heat::{Lap, Track};
use super::hosts::Hosts;
use crate::Timing;

/// One thread's pieces of the source, and their places at the destination.
type Share<'a> = (Vec<&'a [u8]>, Vec<&'a mut [u8]>);

pub(super) fn memcpy(course: &Course, threads: usize, track: Track<'_>) -> anyhow::Result<Lap> {
    time(course, threads, track, |shares| {
        thread::scope(|scope| {
            for (sources, targets) in shares {
                let pairs = sources.into_iter().zip(targets);
                scope.spawn(|| pairs.for_each(|(from, into)| into.copy_from_slice(from)));
            }
        });
        Ok(())
    })
}

pub(super) fn tcp(course: &Course, streams: usize, track: Track<'_>) -> anyhow::Result<Lap> {
    let listener = TcpListener::bind((course::destination_host(), 0))?;
    time(course, streams, track, |shares| {
        thread::scope(|scope| {
            let mut ends = Vec::new();
            for (sources, mut targets) in shares {
                let mut near = TcpStream::connect(listener.local_addr()?)?;
                let (mut far, _) = listener.accept()?;
                let send = move || sources.iter().try_for_each(|from| near.write_all(from));
                let receive = move || targets.iter_mut().try_for_each(|into| far.read_exact(into));
                ends.extend([scope.spawn(send), scope.spawn(receive)]);
            }
            ends.into_iter().try_for_each(|end| end.join().expect("a stream does not panic"))
        })
    })
}

/// Deals the bytes out into `count` shares, and times their `transfer`.
#[allow(unsafe_code, reason = "the safe accessors would copy twice")]
fn time(
    course: &Course,
    count: usize,
    track: Track<'_>,
    transfer: impl FnOnce(Vec<Share<'_>>) -> io::Result<()>,
) -> anyhow::Result<Lap> {
    let hosts = Hosts::new(course)?;
    let mut shares: Vec<_> = (0..count).map(|_| Share::default()).collect();
    for (index, piece) in hosts.data_pieces().into_iter().enumerate() {
        let [from, into] = [&hosts.source, &hosts.destination].map(|it| it.start().0 + piece.start);
        let (sources, targets) = &mut shares[index % count];
        // SAFETY: `hosts` keeps two distinct, writable mappings of one length, and nothing else uses
        // them until `transfer` has returned. The pieces lie within that length and do not overlap.
        unsafe {
            sources.push(slice::from_raw_parts(from as *const u8, piece.len()));
            targets.push(slice::from_raw_parts_mut(into as *mut u8, piece.len()));
        }
    }
    hosts.lap(track, || {
        let began = Instant::now();
        transfer(shares)?;
        Ok(Timing { total: began.elapsed(), blackout: Duration::ZERO })
    })
}
