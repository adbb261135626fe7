//! What only a C program can do: name any range, and make queue pairs behind our back.

use std::ptr;

use pageferry_abi::*;
use pageferry_verbs::memory::{FileAccess, Memory, Pages};
use pageferry_verbs::{Access, Policy, Result, tuned};

use crate::MIB;
use crate::stand_in::{StandIn, holds_in_child};

/// A C program's domain. It is left to the end of the process.
struct Program {
    lib: &'static LibVerbs,
    pd: *mut ibv_pd,
    memory: Memory,
}

impl Program {
    fn new() -> Self {
        let lib = LibVerbs::get().unwrap();
        // SAFETY: the stand-in has one device.
        let pd = unsafe {
            tuned::alloc_pd(lib, (lib.ibv_open_device)(*(lib.ibv_get_device_list)(ptr::null_mut())))
        };
        Self { lib, pd: pd.unwrap(), memory: Memory::allocate(MIB, Pages::Plain).unwrap() }
    }

    fn register(&self, start: usize) -> Result<*mut ibv_mr> {
        self.register_for(start, Access::all_remote().bits())
    }

    fn register_for(&self, start: usize, access: u32) -> Result<*mut ibv_mr> {
        // SAFETY: the stand-in touches no memory.
        unsafe {
            tuned::reg_mr(self.lib, self.pd, (start as _, MIB), start as u64, access, Policy::Auto)
        }
    }

    /// Whether a region of this domain is released in the background.
    fn defers(&self, device: &StandIn) -> bool {
        // SAFETY: the region is used once.
        unsafe { tuned::dereg_mr(self.lib, self.register(self.memory.start().0).unwrap()) }
            .unwrap();
        device.finish_releases().last().unwrap() == "release later"
    }

    /// As the headers' inline `ibv_create_qp_ex` does.
    fn unseen_queue_pair(&self, qp_type: u32) -> *mut ibv_qp {
        // SAFETY: the stand-in needs no queues.
        unsafe {
            (self.lib.ibv_create_qp)(
                self.pd,
                &mut ibv_qp_init_attr { qp_type, ..Default::default() },
            )
        }
    }

    fn modify(&self, qp: *mut ibv_qp, qp_state: u32) {
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        // SAFETY: the queue pair exists.
        unsafe { tuned::modify_qp(self.lib, qp, &mut attr, IBV_QP_STATE) }.unwrap();
    }
}

#[test]
fn a_range_that_is_unmapped_or_read_only_is_named() {
    let Some((_device, _domain)) = StandIn::new("") else { return };
    let program = Program::new();
    let said = |start| {
        let error = program.register(start).unwrap_err();
        assert_eq!(error.errno(), libc::EFAULT);
        error.to_string()
    };
    assert!(said(0).contains("0x0..0x100000 is not all mapped"), "{}", said(0));

    let file = tempfile::tempfile().unwrap();
    file.set_len(MIB as u64).unwrap();
    let read_only = Memory::map_file(&file, 0, MIB, FileAccess::ReadOnly).unwrap();
    assert!(said(read_only.start().0).contains("is not writable"));
}

#[test]
fn a_domain_in_use_is_still_busy_while_a_release_is_pending() {
    let Some((device, _domain)) = StandIn::new("") else { return };
    let program = Program::new();
    let [first, second] = [(); 2].map(|()| program.register(program.memory.start().0).unwrap());
    device.hold_releases();
    // SAFETY: each object is used until it has been freed.
    unsafe {
        tuned::dereg_mr(program.lib, first).unwrap();
        let busy = tuned::dealloc_pd(program.lib, program.pd).unwrap_err();
        assert_eq!(busy.raw_os_error(), Some(libc::EBUSY));
        tuned::dereg_mr(program.lib, second).unwrap();
        tuned::dealloc_pd(program.lib, program.pd).unwrap();
    }
    assert_eq!(device.finish_releases()[1..], ["release later", "release later", "dealloc later"]);
}

#[test]
fn a_queue_pair_made_by_an_inline_function_counts_from_its_first_modification() {
    let Some((device, _domain)) = StandIn::new("") else { return };
    let program = Program::new();
    let qp = program.unseen_queue_pair(IBV_QPT_RC);
    program.modify(qp, IBV_QPS_RTR);
    assert!(!program.defers(&device));
    program.modify(qp, IBV_QPS_ERR);
    assert!(program.defers(&device));
}

#[test]
fn a_queue_pair_that_cannot_be_followed_ends_deferring() {
    const XRC_RECEIVER: u32 = 10;
    let Some((device, _domain)) = StandIn::alone("") else { return };
    let stops_after = |event: fn()| {
        holds_in_child(|| {
            let program = Program::new();
            program.defers(&device) && (event(), !program.defers(&device)).1
        })
    };
    assert!(stops_after(|| tuned::before_connecting(4711, &[]).unwrap()));
    assert!(stops_after(|| {
        let other = Program::new();
        other.modify(other.unseen_queue_pair(XRC_RECEIVER), IBV_QPS_INIT);
    }));
}

#[test]
fn a_forked_child_starts_afresh_and_leaves_pending_releases_to_its_parent() {
    let Some((device, _domain)) = StandIn::alone("") else { return };
    let program = Program::new();
    assert!(program.defers(&device));
    assert!(holds_in_child(|| Program::new().defers(&device)), "it starts a thread of its own");
    assert!(holds_in_child(|| !program.defers(&device)), "it cannot follow its parent's domain");

    device.hold_releases();
    // SAFETY: the region is used once.
    unsafe { tuned::dereg_mr(program.lib, program.register(program.memory.start().0).unwrap()) }
        .unwrap();
    assert!(holds_in_child(|| tuned::wait_for_releases().is_ok()));
    assert_eq!(device.finish_releases(), ["pin", "release later"]);
}

#[test]
fn after_fork_init_the_marks_go_at_once_and_only_once_and_the_pages_later() {
    let Some((device, _domain)) = StandIn::alone("") else { return };
    let program = Program::new();
    tuned::fork_init(program.lib).unwrap();
    let region = program.register(program.memory.start().0).unwrap();
    device.hold_releases();
    // SAFETY: the region is used once.
    unsafe { tuned::dereg_mr(program.lib, region) }.unwrap();
    assert_eq!(device.calls(), ["unmark 1048576"]);
    assert_eq!(device.finish_releases(), ["release later"]);
}

#[test]
fn a_queue_pair_of_another_process_in_the_same_domain_ends_deferring() {
    let Some((device, _domain)) = StandIn::alone("") else { return };
    let program = Program::new();
    assert!(program.defers(&device));
    assert!(holds_in_child(|| {
        program.modify(program.unseen_queue_pair(IBV_QPT_RC), IBV_QPS_INIT);
        true
    }));
    assert!(!program.defers(&device));
    assert!(Program::new().defers(&device), "another context is not shared");
}

#[test]
fn the_program_hears_if_a_memory_window_keeps_its_region() {
    let Some((_device, _domain)) = StandIn::alone(&format!("release={}", libc::EBUSY)) else {
        return;
    };
    let program = Program::new();
    let region = program.register_for(program.memory.start().0, IBV_ACCESS_MW_BIND).unwrap();
    // SAFETY: the region is registered.
    let refusal = unsafe { tuned::dereg_mr(program.lib, region) }.unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::EBUSY));
}

#[test]
fn paging_that_was_not_asked_for_never_meets_an_unreliable_queue_pair() {
    let Some((_device, _domain)) = StandIn::alone("odp memlock=0") else { return };
    let datagrams = |program: &Program| {
        let mut init = ibv_qp_init_attr { qp_type: IBV_QPT_UD, ..Default::default() };
        // SAFETY: the stand-in needs no queues.
        unsafe { tuned::create_qp(program.lib, program.pd, &mut init) }
    };
    let (first, second) = (Program::new(), Program::new());
    datagrams(&first).unwrap();
    assert_eq!(first.register(first.memory.start().0).unwrap_err().errno(), libc::ENOMEM);
    second.register(second.memory.start().0).unwrap();
    assert_eq!(datagrams(&second).unwrap_err().raw_os_error(), Some(libc::EOPNOTSUPP));
}

#[test]
fn paging_stays_away_from_queue_pairs_that_cannot_be_followed() {
    let Some((_device, _domain)) = StandIn::alone("odp memlock=0") else { return };
    let program = Program::new();
    let pages = || program.register(program.memory.start().0).is_ok();
    assert!(holds_in_child(|| !pages()), "it does not know its parent's domain");
    assert!(pages());
    tuned::stop_deferring().unwrap();
    assert!(!pages());
}

#[test]
fn on_rxe_only_qemu_gets_a_deferred_release_before_its_queue_pair_is_destroyed() {
    let Some((device, _domain)) = StandIn::new("rxe") else { return };
    for (greeting, is_qemu) in [(&b"hello"[..], false), (&[0, 0, 0, 1, 0, 0, 0, 1], true)] {
        let program = Program::new();
        let qp = program.unseen_queue_pair(IBV_QPT_RC);
        program.modify(qp, IBV_QPS_INIT);
        // SAFETY: the queue pair exists.
        tuned::before_connecting(unsafe { (*qp).qp_num }, greeting).unwrap();
        program.modify(qp, IBV_QPS_ERR);
        assert_eq!(program.defers(&device), is_qemu);
        // SAFETY: this is its last use.
        unsafe { tuned::destroy_qp(program.lib, qp) }.unwrap();
        assert!(program.defers(&device));
    }
}
