//! Chunked registration, between a real writer and a real target.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pageferry_verbs::chunked::{
    Channel, Chunk, ChunkError, Counters, Pinning, Record, Target, Writer,
};
use pageferry_verbs::memory::{FileAccess, Memory, Pages};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::fixture::{PATIENCE, address, device};

const MIB: usize = 1 << 20;

fn memory(len: usize, fill: u8) -> Arc<Memory> {
    let memory = Memory::allocate(len, Pages::Plain).unwrap();
    if fill != 0 {
        memory.write_at(0, &vec![fill; len]).unwrap();
    }
    Arc::new(memory)
}

fn bytes(memory: &Memory) -> Vec<u8> {
    let mut bytes = Vec::new();
    memory.append_to(0, memory.len(), &mut bytes).unwrap();
    bytes
}

/// Runs the two ends of a channel.
fn talk<A, B: Send>(
    near: impl FnOnce(&mut Channel) -> A,
    far: impl FnOnce(&mut Channel) -> B + Send,
) -> (A, B) {
    let device = device();
    let listener = device.listen(address()).unwrap();
    thread::scope(|scope| {
        let far = scope.spawn(|| far(&mut Channel::accept(&device, &listener, PATIENCE).unwrap()));
        let near = near(&mut Channel::connect(&device, listener.local_addr()).unwrap());
        (near, far.join().unwrap())
    })
}

fn transfer(
    [from, to]: [&Arc<Memory>; 2],
    pinning: Pinning,
    work: impl FnOnce(&mut Writer<'_>),
) -> Counters {
    let write = |channel: &mut Channel| {
        let mut writer = Writer::new(channel, std::slice::from_ref(from), Pinning::Auto).unwrap();
        work(&mut writer);
        writer.sync().unwrap();
        writer.send(b"done").unwrap();
        writer.channel().close();
        writer.counters()
    };
    let serve = |channel: &mut Channel| {
        let mut target = Target::new(channel, std::slice::from_ref(to), pinning).unwrap();
        assert_eq!(target.receive().unwrap(), b"done");
    };
    talk(write, serve).0
}

#[test]
fn zero_chunks_are_not_registered_and_still_arrive() {
    let (from, to) = (memory(16 * MIB + 5, 0), memory(16 * MIB + 5, 0xee));
    from.write_at(5 * MIB, b"data").unwrap();
    let done = transfer([&from, &to], Pinning::OnFirstUse, |w| w.write(0, 0..from.len()).unwrap());
    assert_eq!((done.registrations, done.zeroed_bytes), (1, 14 * MIB as u64 + 5));
    assert!(bytes(&from) == bytes(&to));
}

#[test]
fn rewrites_of_every_size_land_in_order_within_a_tight_budget() {
    const LEN: usize = 8 * MIB;
    let (from, to) = (memory(LEN, 0), memory(LEN, 0));
    let done = transfer([&from, &to], Pinning::Within(512 << 10), |writer| {
        for step in 0..600_usize {
            let len = 1 << (step * 7 % 19);
            let offset = step * 2_654_435_761 % (LEN - len);
            from.write_at(offset, &vec![u8::try_from(step % 3).unwrap(); len]).unwrap();
            writer.write(0, offset..offset + len).unwrap();
        }
    });
    assert!(done.peak_registered_bytes <= 512 << 10, "{done:?}");
    assert!(done.evictions > 0 && done.copied_bytes > 0 && done.zeroed_bytes > 0, "{done:?}");
    assert!(bytes(&from) == bytes(&to));
}

#[test]
fn a_frozen_writer_registers_nothing() {
    let (from, to) = (memory(8 * MIB, 1), memory(8 * MIB, 2));
    let done = transfer([&from, &to], Pinning::OnFirstUse, |writer| {
        writer.write(0, 0..2 * MIB).unwrap();
        writer.freeze().unwrap();
        writer.write(0, MIB..8 * MIB).unwrap();
    });
    assert_eq!((done.registrations, done.copied_bytes), (1, 6 << 20));
    assert!(bytes(&from) == bytes(&to));
}

#[test]
fn the_last_page_of_three_gibibytes_is_reachable() {
    const LEN: usize = 3 << 30;
    // Unlike anonymous memory, a memfd may be larger than the host's.
    let [from, to] = [(); 2].map(|()| {
        let file = memfd_create("sparse", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, LEN as u64).unwrap();
        Arc::new(Memory::map_file(&file, 0, LEN, FileAccess::Shared).unwrap())
    });
    from.write_at(LEN - 4, b"last").unwrap();
    let done = transfer([&from, &to], Pinning::Within(16 << 20), |w| w.write(0, 0..LEN).unwrap());
    let mut last = [0; 4];
    to.read_at(LEN - 4, &mut last).unwrap();
    assert_eq!((&last, done.registrations), (b"last", 1));
}

#[test]
fn a_target_keeps_its_budget_whatever_the_writer_asks() {
    let parts = [memory(8 * MIB, 0)];
    let greedy = |channel: &mut Channel| {
        let mut writer = Writer::new(channel, &parts, Pinning::Auto).unwrap();
        let mut message = Vec::new();
        (0..9).for_each(|index| Record::Register(Chunk { part: 0, index }).append_to(&mut message));
        writer.channel().send(&message).unwrap();
        while writer.channel().receive().is_ok() {}
    };
    let serve =
        |channel: &mut Channel| Target::new(channel, &parts, Pinning::Within(1 << 20))?.receive();
    assert!(talk(greedy, serve).1.unwrap_err().to_string().contains("beyond the pin budget"));
}

#[test]
fn messages_wait_for_a_slow_reader_and_an_abort_gives_its_reason() {
    let lens = || (0..200).map(|n| n * n * 5);
    let send = |channel: &mut Channel| {
        lens().for_each(|len| channel.send(&vec![1; len]).unwrap());
        channel.receive()
    };
    let read = |channel: &mut Channel| {
        thread::sleep(Duration::from_millis(200));
        lens().for_each(|len| assert_eq!(channel.receive().unwrap().len(), len));
        channel.abort("enough\x1b");
    };
    assert!(matches!(talk(send, read).0, Err(ChunkError::Aborted(why)) if why == "enough "));
}

#[test]
fn staged_writes_arrive_and_register_no_more_here() {
    let (from, to) = (memory(9 * MIB + 5, 1), memory(9 * MIB + 5, 0));
    let noise: Vec<u8> = (0..=250).cycle().take(from.len()).collect();
    let done = transfer([&from, &to], Pinning::Within(3 << 20), |writer| {
        writer.write(0, 0..MIB).unwrap();
        writer.stage_writes().unwrap();
        from.write_at(0, &noise).unwrap();
        [0..77, 77..from.len()].into_iter().for_each(|range| writer.write(0, range).unwrap());
    });
    assert!(bytes(&to) == noise);
    assert!(done.written_bytes >= 10 << 20 && done.peak_registered_bytes == 1 << 20, "{done:?}");
}
