//! The `ibv_wr_*` calls, which build requests piece by piece and post them together.

use std::ffi::{c_int, c_void};

use pageferry_abi::*;
use pageferry_verbs::Operation;
use smallvec::SmallVec;

use super::Qp;
use super::request::{Draft, Payload, Slices, remote, slices};
use crate::boundary::{INVALID, Result, array, catch, or_errno, slot};

pub(super) const OPERATIONS: u64 = IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;

pub(super) fn fill_slots(c: &mut ibv_qp_ex) {
    // SAFETY: each function has the arguments of its slot.
    unsafe {
        c.wr_start = slot!(start, _);
        c.wr_complete = slot!(complete, _);
        c.wr_abort = slot!(abort, _);
        c.wr_send = slot!(send, _);
        c.wr_send_imm = slot!(send_immediate, _, _);
        c.wr_rdma_write = slot!(write, _, _, _);
        c.wr_rdma_write_imm = slot!(write_immediate, _, _, _, _);
        c.wr_rdma_read = slot!(read, _, _, _);
        c.wr_atomic_fetch_add = slot!(fetch_add, _, _, _, _);
        c.wr_atomic_cmp_swp = slot!(compare_swap, _, _, _, _, _);
        c.wr_set_sge = slot!(set_slice, _, _, _, _);
        c.wr_set_sge_list = slot!(set_slices, _, _, _);
        c.wr_set_inline_data = slot!(set_inline, _, _, _);
        c.wr_set_inline_data_list = slot!(set_inline_list, _, _, _);
    }
}

extern "C" fn start(qp: &Qp) {
    qp.batch.begin();
}

unsafe extern "C" fn complete(qp: &Qp) -> c_int {
    let errno = or_errno(|| {
        let batch = qp.batch.value.lock();
        batch.mistake.map_or(Ok(()), Err)?;
        let requests: SmallVec<[_; 4]> = batch.drafts.iter().map(Draft::request).collect();
        Ok(qp.pair.post_all(&requests)?)
    });
    // SAFETY: both calls have the same C contract.
    unsafe { abort(qp) };
    errno
}

unsafe extern "C" fn abort(qp: &Qp) {
    let mut batch = qp.batch.value.lock();
    batch.drafts.clear();
    batch.mistake = None;
    // SAFETY: by the C contract this follows `start`.
    unsafe { qp.batch.end() };
}

fn build(qp: &Qp, step: impl FnOnce(&mut Vec<Draft>) -> Result) {
    let mut batch = qp.batch.value.lock();
    if let Err(errno) = catch(|| step(&mut batch.drafts)) {
        batch.mistake.get_or_insert(errno);
    }
}

fn begin(qp: &Qp, operation: Operation) {
    let (id, flags) = qp.get(|c| (c.wr_id, c.wr_flags));
    let (flags, payload) = (qp.request_flags(flags), Payload::Registered(Slices::new()));
    build(qp, |drafts| {
        drafts.push(Draft { id, operation, flags, payload });
        Ok(())
    });
}

fn attach(qp: &Qp, payload: impl FnOnce() -> Result<Payload>) {
    build(qp, |drafts| {
        drafts.last_mut().ok_or(INVALID)?.payload = payload()?;
        Ok(())
    });
}

extern "C" fn send(qp: &Qp) {
    begin(qp, Operation::Send { immediate: None });
}

extern "C" fn send_immediate(qp: &Qp, value: u32) {
    begin(qp, Operation::Send { immediate: Some(u32::from_be(value)) });
}

extern "C" fn write(qp: &Qp, key: u32, addr: u64) {
    begin(qp, Operation::Write { to: remote(key, addr), immediate: None });
}

extern "C" fn write_immediate(qp: &Qp, key: u32, addr: u64, value: u32) {
    begin(qp, Operation::Write { to: remote(key, addr), immediate: Some(u32::from_be(value)) });
}

extern "C" fn read(qp: &Qp, key: u32, addr: u64) {
    begin(qp, Operation::Read { from: remote(key, addr) });
}

extern "C" fn fetch_add(qp: &Qp, key: u32, addr: u64, add: u64) {
    begin(qp, Operation::FetchAdd { at: remote(key, addr), add });
}

extern "C" fn compare_swap(qp: &Qp, key: u32, addr: u64, expected: u64, new: u64) {
    begin(qp, Operation::CompareSwap { at: remote(key, addr), expected, new });
}

extern "C" fn set_slice(qp: &Qp, lkey: u32, addr: u64, length: u32) {
    attach(qp, || Ok(Payload::Registered(slices(&[ibv_sge { addr, length, lkey }]))));
}

unsafe extern "C" fn set_slices(qp: &Qp, count: usize, first: *const ibv_sge) {
    // SAFETY: the C contract.
    attach(qp, || Ok(Payload::Registered(slices(unsafe { array(first, count) }?))));
}

unsafe extern "C" fn set_inline(qp: &Qp, addr: *mut c_void, length: usize) {
    // SAFETY: a list of one, under the same C contract.
    unsafe { set_inline_list(qp, 1, &ibv_data_buf { addr, length }) };
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, first: *const ibv_data_buf) {
    let piece = |buffer: &ibv_data_buf| (buffer.addr.cast_const().cast(), buffer.length);
    // SAFETY: the C contract covers the list and its buffers.
    attach(qp, || unsafe {
        qp.gather(array(first, count)?.iter().map(piece)).map(Payload::Inline)
    });
}
