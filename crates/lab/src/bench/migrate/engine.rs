//! The migration engine, with a thread for a guest.
//!
//! The thread makes the same writes on the same ticks as QEMU's guest, and logs them in a bitmap
//! as QEMU's emulator does.

use std::num::NonZeroUsize;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::ensure;
use pageferry_migrate::vm_memory::GuestAddress;
use pageferry_migrate::vm_memory::bitmap::AtomicBitmap;
use pageferry_migrate::{Cancel, DirtyPages, DirtyTracker, HookResult, Migration, Ram, Vm};
use pageferry_verbs::memory::Memory;
use pageferry_verbs::{Device, SoftConfig};
use parking_lot::Mutex;

use super::course::{self, Course};
use super::heat::{Lap, Track};
use super::hosts::Hosts;
use crate::bench::device;
use crate::guest::{PAGE, TICKS_PER_SECOND};
use crate::{Link, Timing, Unfinished};

pub(super) fn run(course: &Course, track: Track<'_>) -> anyhow::Result<Lap> {
    let security = device::security(course.args.key.as_deref())?;
    let [here, there] = [(); 2]
        .map(|()| Device::soft(SoftConfig { security: security.clone(), ..SoftConfig::default() }));
    let (mut leaving, mut arriving) = (Migration::new(&here), Migration::new(&there));
    leaving.max_downtime = course.args.max_downtime;
    arriving.cancel = leaving.cancel.clone();
    let listener = there.listen((course::destination_host(), 0).into())?;
    let link = course.link_to(listener.local_addr())?;
    let address = link.as_ref().map_or(listener.local_addr(), Link::address);

    let hosts = Hosts::new(course)?;
    let [from, to] = [&hosts.source, &hosts.destination]
        .map(|memory| Ram::from_regions([(GuestAddress(0), memory.clone())]));
    // As QEMU 9 and later assume too.
    let to = to.assume_zeroed();
    let [guest, successor] = [Guest::new(&hosts.source)?, Guest::new(&hosts.destination)?];
    hosts.lap(track, || {
        thread::scope(|scope| {
            let ((_running, ended), guest, cancel) = (mpsc::channel(), &guest, &leaving.cancel);
            scope.spawn(move || guest.run(course, &ended, cancel));
            scope.spawn(|| arriving.receive(&listener, &to, &mut &successor));
            let began = Instant::now();
            let sent = leaving.send(address, &from, &mut { guest }, &mut { guest });
            cancel.cancel();
            let in_time = sent.is_ok() || began.elapsed() < course.args.timeout;
            ensure!(in_time, Unfinished(course.args.timeout));
            Ok(sent.map(|report| Timing { total: report.total, blackout: report.blackout })?)
        })
    })
}

struct Guest<'a> {
    memory: &'a Memory,
    written: AtomicBitmap,
    page: NonZeroUsize,
    /// The percentage of its writes that it makes; `None` while it is paused.
    speed: Mutex<Option<u32>>,
}

impl<'a> Guest<'a> {
    fn new(memory: &'a Memory) -> anyhow::Result<Self> {
        let page = usize::try_from(PAGE)?.try_into()?;
        let written = AtomicBitmap::new(memory.len(), page);
        Ok(Self { memory, written, page, speed: Mutex::new(Some(100)) })
    }

    /// Writes until `ended` hangs up, and cancels a migration that is interrupted or late.
    fn run(
        &self,
        course: &Course,
        ended: &mpsc::Receiver<()>,
        cancel: &Cancel,
    ) -> anyhow::Result<()> {
        let (program, began) = (course.machine.guest(), Instant::now());
        let tick = Duration::from_secs(1) / u32::try_from(TICKS_PER_SECOND)?;
        let (mut due, mut number) = (began, 0_u32);
        let mut bytes = Vec::new();
        while ended.recv_timeout(due.saturating_duration_since(Instant::now()))
            == Err(RecvTimeoutError::Timeout)
        {
            due += tick;
            if course.interrupt.happened() || began.elapsed() > course.args.timeout {
                cancel.cancel();
            }
            let speed = self.speed.lock();
            for _ in 0..program.writes_per_tick.saturating_mul(speed.unwrap_or(0)) / 100 {
                number = number.wrapping_add(1);
                let offset = program.address_of_write(number).try_into()?;
                bytes.clear();
                bytes.extend(program.bytes_of_write(number));
                self.memory.write_at(offset, &bytes)?;
                self.written.set_addr_range(offset, bytes.len());
            }
        }
        Ok(())
    }
}

impl DirtyTracker for &Guest<'_> {
    fn start(&mut self) -> io::Result<()> {
        self.written.get_and_reset();
        Ok(())
    }

    fn collect(&mut self, dirty: &mut DirtyPages) -> io::Result<()> {
        dirty.merge(GuestAddress(0), self.page.get(), &self.written.get_and_reset());
        Ok(())
    }

    fn stop(&mut self) {}
}

impl Vm for &Guest<'_> {
    fn pause(&mut self) -> HookResult {
        *self.speed.lock() = None;
        Ok(())
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        Ok(Vec::new())
    }

    fn load(&mut self, _: &[u8]) -> HookResult {
        Ok(())
    }

    fn resume(&mut self) -> HookResult {
        *self.speed.lock() = Some(100);
        Ok(())
    }

    fn throttle(&mut self, percent: u8) {
        self.speed.lock().iter_mut().for_each(|speed| *speed = 100 - u32::from(percent));
    }
}
