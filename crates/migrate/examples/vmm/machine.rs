//! A small virtual machine on KVM: one x86-64 processor, and two memory regions with a hole between.
//!
//! Its guest walks a working set for ever. It checks that each page holds the number of the lap
//! before, and writes the next. So a single stale page after a migration stops it.
#![allow(unsafe_code, reason = "KVM's slots are set by an unsafe call")]
#![allow(dead_code, reason = "the tests and the benchmark use other parts than the example")]

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_regs, kvm_segment, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use pageferry_migrate::vm_memory::bitmap::AtomicBitmap;
use pageferry_migrate::vm_memory::{
    Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
};
use pageferry_migrate::{DestinationVm, DirtyTracker, HookResult, KvmTracker, Ram, SourceVm};

pub(crate) type GuestMemory = GuestMemoryMmap<AtomicBitmap>;

const LARGE_PAGE: u64 = 2 << 20;
/// Memory stops short of it, so that a write there reaches the VMM.
const DOORBELL: u64 = 3 << 30;
const HIGH_MEMORY: u64 = 4 << 30;
const PAGE_TABLES: [u64; 3] = [0x1000, 0x2000, 0x3000];
const CODE_START: u64 = 0x4000;
/// What the guest writes between two rings of the doorbell.
const BATCH_BYTES: u64 = 16 * 4096;

/// rax is the lap, rbx the next page, rsi to rdi the working set, and rdx the doorbell.
#[rustfmt::skip]
const CODE: &[&[u8]] = &[
    b"\xb9\x10\x00\x00\x00",          // batch: mov ecx, 16
    b"\x48\x39\x03",                  // page:  cmp [rbx], rax
    b"\x75\x2c",                      //        jne stale
    b"\x48\x39\x83\xf8\x0f\x00\x00",  //        cmp [rbx + 4088], rax
    b"\x75\x23",                      //        jne stale
    b"\x48\xff\x03",                  //        inc qword [rbx]
    b"\x48\xff\x83\xf8\x0f\x00\x00",  //        inc qword [rbx + 4088]
    b"\x48\x81\xc3\x00\x10\x00\x00",  //        add rbx, 4096
    b"\x48\x39\xfb",                  //        cmp rbx, rdi
    b"\x72\x06",                      //        jb next
    b"\x48\x89\xf3",                  //        mov rbx, rsi
    b"\x48\xff\xc0",                  //        inc rax
    b"\xe2\xd4",                      // next:  loop page
    b"\x48\x89\x02",                  //        mov [rdx], rax
    b"\xeb\xca",                      //        jmp batch
    b"\x48\x89\x5a\x08",              // stale: mov [rdx + 8], rbx
    b"\xeb\xfa",                      //        jmp stale
];

/// `bytes` of untouched memory, half of it (3 GiB at most) low and the rest from 4 GiB on.
pub(crate) fn guest_memory(bytes: usize) -> HookResult<GuestMemory> {
    let low = (bytes / 2).min(DOORBELL.try_into()?);
    let regions = [(GuestAddress(0), low), (GuestAddress(HIGH_MEMORY), bytes - low)];
    Ok(GuestMemory::from_ranges(&regions)?)
}

/// Work for the processor's thread, which alone may touch it.
type Job = Box<dyn FnOnce(&mut Processor) + Send>;

/// The machine, which starts paused.
pub(crate) struct Machine {
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
    lap: Arc<Mutex<Result<u64, String>>>,
    tracker: KvmTracker,
    /// Last, so that it outlives the slots.
    pub(crate) memory: GuestMemory,
}

impl Machine {
    /// A machine whose guest may write `dirty_rate` bytes a second.
    pub(crate) fn new(memory: GuestMemory, dirty_rate: u64) -> HookResult<Self> {
        let kvm = Kvm::new().map_err(|error| format!("cannot open /dev/kvm: {error}"))?;
        let vm = Arc::new(kvm.create_vm()?);
        let slots: Vec<_> = (memory.iter().zip(0..))
            .map(|(region, slot)| kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            })
            .collect();
        // SAFETY: the regions do not overlap, and stay mapped until the processor has stopped.
        slots.iter().try_for_each(|&slot| unsafe { vm.set_user_memory_region(slot) })?;
        // SAFETY: these are the machine's slots, which never change.
        let tracker = unsafe { KvmTracker::new(vm.clone(), &slots, &memory) }?;
        let vcpu = vm.create_vcpu(0)?;
        vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
        enter_long_mode(&vcpu)?;

        let (lap, (jobs, inbox)) = (Arc::new(Mutex::new(Ok(0))), mpsc::channel());
        let pace = Duration::from_nanos(BATCH_BYTES * 1_000_000_000 / dirty_rate.max(1));
        let processor = Processor { vcpu, pace, throttle: 0, due: None, lap: lap.clone() };
        let thread = thread::spawn(move || processor.serve(&inbox));
        Ok(Self { jobs: Some(jobs), thread: Some(thread), lap, tracker, memory })
    }

    /// Starts the guest on `working_set` bytes (1020 MiB at most) from both regions by turns.
    pub(crate) fn boot(&mut self, working_set: u64) -> HookResult {
        // Present, writable, for ring 3, and already accessed and dirty.
        const ENTRY: u64 = 0x67;
        const LARGE: u64 = 0x80;
        let [top, middle, bottom] = PAGE_TABLES;
        self.memory.write_obj(middle | ENTRY, GuestAddress(top))?;
        self.memory.write_obj(bottom | ENTRY, GuestAddress(middle))?;
        let count = (working_set / LARGE_PAGE).clamp(1, 510);
        let pages = (0..count).map(|n| n % 2 * HIGH_MEMORY + (n / 2 + 1) * LARGE_PAGE);
        for (page, index) in [0, DOORBELL].into_iter().chain(pages.clone()).zip(0..) {
            self.memory.write_obj(page | ENTRY | LARGE, GuestAddress(bottom + 8 * index))?;
        }
        for page in pages.flat_map(|start| (start..start + LARGE_PAGE).step_by(4096)) {
            self.memory.write_obj(0_u64, GuestAddress(page))?;
            self.memory.write_obj(0_u64, GuestAddress(page + 4088))?;
        }
        self.memory.write_slice(&CODE.concat(), GuestAddress(CODE_START))?;
        let (start, end) = (2 * LARGE_PAGE, (2 + count) * LARGE_PAGE);
        let registers = [CODE_START, 2, 0, start, 0, LARGE_PAGE, start, end];
        self.load(&registers.map(u64::to_le_bytes).concat())?;
        self.run()
    }

    fn run(&self) -> HookResult {
        self.ask(|processor| processor.due = Some(Instant::now()))
    }

    /// The lap that the guest is in, or why it has stopped.
    pub(crate) fn lap(&self) -> HookResult<u64> {
        Ok(self.lap.lock().map_err(|error| error.to_string())?.clone()?)
    }

    /// Waits until the guest has checked every page of its working set; returns the lap then.
    pub(crate) fn run_a_lap(&self) -> HookResult<u64> {
        let (first, began) = (self.lap()?, Instant::now());
        while self.lap()? < first + 2 {
            if began.elapsed() > Duration::from_secs(60) {
                return Err("the guest does not run".into());
            }
            thread::sleep(Duration::from_millis(2));
        }
        self.lap()
    }

    fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Processor) -> T + Send + 'static,
    ) -> HookResult<T> {
        let (answer, answered) = mpsc::channel();
        let job: Job = Box::new(move |processor| drop(answer.send(job(processor))));
        self.jobs.as_ref().and_then(|jobs| jobs.send(job).ok()).ok_or("the processor is gone")?;
        Ok(answered.recv()?)
    }
}

impl SourceVm for Machine {
    fn ram(&self) -> HookResult<Ram> {
        Ok(Ram::new(&self.memory)?)
    }

    fn tracker(&mut self) -> &mut dyn DirtyTracker {
        &mut self.tracker
    }

    fn pause(&mut self) -> HookResult {
        self.ask(|processor| processor.due = None)
    }

    fn save(&mut self) -> HookResult<Vec<u8>> {
        let r = self.ask(|processor| processor.vcpu.get_regs())??;
        Ok([r.rip, r.rflags, r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi]
            .map(u64::to_le_bytes)
            .concat())
    }

    fn resume(&mut self) -> HookResult {
        self.run()
    }

    fn throttle(&mut self, percent: u8) -> bool {
        self.ask(move |processor| processor.throttle = percent.into()).is_ok()
    }
}

impl DestinationVm for Machine {
    fn ram(&self) -> HookResult<Ram> {
        Ok(Ram::new(&self.memory)?)
    }

    fn load(&mut self, state: &[u8]) -> HookResult {
        let words = <[[u8; 8]; 8]>::try_from(state.as_chunks().0)?;
        let [rip, rflags, rax, rbx, rcx, rdx, rsi, rdi] = words.map(u64::from_le_bytes);
        let registers =
            kvm_regs { rip, rflags, rax, rbx, rcx, rdx, rsi, rdi, ..kvm_regs::default() };
        *self.lap.lock().map_err(|error| error.to_string())? = Ok(rax);
        Ok(self.ask(move |processor| processor.vcpu.set_regs(&registers))??)
    }

    fn resume(&mut self) -> HookResult {
        self.run()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().map(JoinHandle::join);
    }
}

struct Processor {
    vcpu: VcpuFd,
    pace: Duration,
    throttle: u32,
    /// When the next batch is to run; `None` while paused.
    due: Option<Instant>,
    lap: Arc<Mutex<Result<u64, String>>>,
}

impl Processor {
    fn serve(mut self, jobs: &mpsc::Receiver<Job>) {
        /// A guest that was held up makes up for this much.
        const CATCH_UP: Duration = Duration::from_millis(20);
        loop {
            let idle = self.due.map(|due| due.saturating_duration_since(Instant::now()));
            match jobs.recv_timeout(idle.unwrap_or(Duration::MAX)) {
                Ok(job) => job(&mut self),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let began = Instant::now();
                    let lap = self.run_batch().map_err(|error| error.to_string());
                    let interval = began.elapsed().max(self.pace) * 100 / (100 - self.throttle);
                    let due = self.due.filter(|_| lap.is_ok());
                    self.due = due.map(|due| due.max(began - CATCH_UP) + interval);
                    let Ok(mut shared) = self.lap.lock() else { return };
                    *shared = lap;
                }
            }
        }
    }

    fn run_batch(&mut self) -> HookResult<u64> {
        self.vcpu.set_kvm_immediate_exit(0);
        let (address, value) = loop {
            match self.vcpu.run() {
                Ok(VcpuExit::MmioWrite(at, data)) => {
                    break (at, u64::from_le_bytes(data.try_into()?));
                }
                Err(error) if error.errno() == libc::EINTR => {}
                other => return Err(format!("the guest stopped: {other:?}").into()),
            }
        };
        // KVM finishes the write on the next entry. Only then may the registers be saved.
        self.vcpu.set_kvm_immediate_exit(1);
        let _interrupted = self.vcpu.run();
        if address == DOORBELL {
            Ok(value)
        } else {
            Err(format!("page {value:#x} is stale").into())
        }
    }
}

/// In ring 3, which is fast even where KVM has no hardware support to lean on.
fn enter_long_mode(vcpu: &VcpuFd) -> HookResult {
    let flat =
        kvm_segment { limit: u32::MAX, present: 1, dpl: 3, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x2b, type_: 3, db: 1, ..flat };
    let mut system = vcpu.get_sregs()?;
    system.cs = kvm_segment { selector: 0x33, type_: 11, l: 1, ..flat };
    (system.ds, system.es, system.ss, system.fs, system.gs) = (data, data, data, data, data);
    // Protection and paging; physical-address extension; long mode enabled and active.
    (system.cr0, system.cr4, system.efer) = (0x8000_0031, 0x20, 0x500);
    system.cr3 = PAGE_TABLES[0];
    Ok(vcpu.set_sregs(&system)?)
}
