//! What registration and the zero scan cost: `cargo bench -p pageferry-memory`.

#[path = "../tests/memory/kernel.rs"]
#[allow(unsafe_code, dead_code, reason = "shared with the tests")]
mod kernel;

use std::fs::File;
use std::hint::black_box;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use kernel::Kernel;
use pageferry_memory::{FileAccess, Layout, Memory, Pages, receive, send};
use rustix::fs::{MemfdFlags, memfd_create};

const SIZE: usize = 512 << 20;
/// What one RDMA write of a migration carries.
const CALL: usize = 256 << 10;

fn calls() -> impl Iterator<Item = usize> {
    (0..SIZE).step_by(CALL)
}

fn memfd() -> Memory {
    let file = File::from(memfd_create("bench", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(SIZE as u64).unwrap();
    Memory::map_file(&file, 0, SIZE, FileAccess::Shared).unwrap()
}

fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn report(what: &str, work: impl FnOnce()) {
    let per_gib = time(work).as_secs_f64() * 1e3 * f64::from(1 << 30) / SIZE as f64;
    println!("  {what:<34}{per_gib:8.1} ms/GiB");
}

fn report_layout(memory: &Memory) {
    let range = memory.range().unwrap();
    for kernel in [Kernel::Running, Kernel::Linux6_1] {
        let all =
            kernel.run(|| time(|| (0..1000).for_each(|_| drop(black_box(Layout::of(range))))));
        println!("  {:<34}{:8.1?}", format!("layout, {kernel:?}"), all / 1000);
    }
}

fn scan(memory: &Memory) {
    let mut runs = Vec::new();
    for offset in calls() {
        runs.clear();
        memory.zero_runs(offset, CALL, black_box(&mut runs));
    }
}

fn receive_all(memory: &Memory) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (receiver, _) = listener.accept().unwrap();
    std::thread::spawn(move || {
        let bytes = vec![1; CALL];
        while send(sender.as_fd(), &[bytes.as_slice().into()]).is_ok() {}
    });
    for offset in calls() {
        let mut done = 0;
        while done < CALL {
            let mut targets: Vec<_> = memory.targets(offset + done, CALL - done).unwrap().collect();
            done += receive(receiver.as_fd(), &mut targets).unwrap();
        }
    }
}

fn measure(name: &str, make: impl Fn() -> Memory) {
    println!("{name}");
    let memory = make();
    report("scan, absent", || scan(&memory));
    report("prefault", || memory.prefault().unwrap());
    report("scan, zeros", || scan(&memory));
    report("receive, resident", || receive_all(&memory));
    report("scan, data", || scan(&memory));
    report("clear, data", || calls().for_each(|at| memory.clear(at, CALL).unwrap()));
    report_layout(&memory);
    drop(memory);
    let memory = make();
    report("receive, absent", || receive_all(&memory));
}

fn main() {
    println!("behind 2,000 mappings");
    let (oldest, file) =
        (Memory::allocate(SIZE, Pages::Plain).unwrap(), tempfile::tempfile().unwrap());
    file.set_len(1).unwrap();
    let map = |_| Memory::map_file(&file, 0, 1, FileAccess::Shared).unwrap();
    let others: Vec<_> = (0..2000).map(map).collect();
    report_layout(&oldest);
    drop((oldest, others));

    measure("plain pages", || Memory::allocate(SIZE, Pages::Plain).unwrap());
    measure("memfd", memfd);
    for pages in [Pages::Transparent, Pages::Huge2M] {
        match Memory::allocate(SIZE, pages).map(drop) {
            Ok(()) => measure(&format!("{pages} pages"), || Memory::allocate(SIZE, pages).unwrap()),
            Err(error) => println!("{pages} pages: {error}"),
        }
    }
}
