//! Requests and completions in the form of libibverbs.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;

use pageferry_abi::*;
use smallvec::{SmallVec, smallvec};

use super::context::Context;
use super::ffi::{Raw, succeeded};
use crate::{
    Completed, Completion, Data, Error, LocalSlice, Operation, QueuePairNumber, RemoteAddr,
    Request, Result, Status, Transport,
};

type Post<Queue, Work> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Work, *mut *mut Work) -> c_int>;
type Elements = SmallVec<[ibv_sge; 4]>;

/// Empty slices are left out, because to some devices a length of 0 means 2 GiB.
fn elements(slices: impl IntoIterator<Item = (u64, usize, u32)>) -> Result<(Elements, c_int)> {
    let too_long = |_| Error::Invalid("the request is too long");
    let mut list = Elements::new();
    for (addr, len, lkey) in slices.into_iter().filter(|slice| slice.1 > 0) {
        list.push(ibv_sge { addr, length: len.try_into().map_err(too_long)?, lkey });
    }
    let count = list.len().try_into().map_err(too_long)?;
    Ok((list, count))
}

fn registered(context: &Context, slices: &[LocalSlice]) -> Result<(Elements, c_int)> {
    match elements(slices.iter().map(|slice| (slice.addr.0, slice.len, slice.key.0)))? {
        // siw, on the other hand, refuses an empty list.
        (_, 0) if context.attributes.transport == Transport::Iwarp => {
            Ok((smallvec![ibv_sge::default()], 1))
        }
        list => Ok(list),
    }
}

unsafe fn submit<Queue, Work>(
    post: Post<Queue, Work>,
    queue: Raw<*mut Queue>,
    mut work: Work,
) -> Result<()> {
    let post = post.ok_or(Error::Unsupported("this kind of queue"))?;
    // SAFETY: the callers' promise. The device copies the request, and checks each slice by key.
    match succeeded(unsafe { post(queue.0, &mut work, &mut ptr::null_mut()) }) {
        Ok(()) => Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => Err(Error::QueueFull),
        Err(cause) => Err(Error::Device { what: "this request", cause }),
    }
}

/// `queue` must exist, and `post` be its context's function.
pub(super) unsafe fn post_receive<Queue>(
    context: &Context,
    post: Post<Queue, ibv_recv_wr>,
    queue: Raw<*mut Queue>,
    wr_id: u64,
    buffers: &[LocalSlice],
) -> Result<()> {
    let (mut list, num_sge) = registered(context, buffers)?;
    let work = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: list.as_mut_ptr(), num_sge };
    // SAFETY: the caller's promise.
    unsafe { submit(post, queue, work) }
}

/// `queue` must exist on `context`.
pub(super) unsafe fn post_send(
    context: &Context,
    queue: Raw<*mut ibv_qp>,
    request: &Request<'_>,
) -> Result<()> {
    let mut work = ibv_send_wr::default();
    let mut list;
    // The inline flag makes the library read plain addresses, so it never comes from the caller.
    work.send_flags =
        request.flags.bits() & (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
    (list, work.num_sge) = match request.data {
        Data::Registered(slices) => registered(context, slices)?,
        Data::Inline(bytes) => {
            work.send_flags |= IBV_SEND_INLINE;
            elements([(bytes.as_ptr() as u64, bytes.len(), 0)])?
        }
    };
    (work.wr_id, work.sg_list) = (request.id, list.as_mut_ptr());
    let rdma = |at: RemoteAddr| ibv_send_target {
        rdma: ibv_send_rdma { remote_addr: at.addr.0, rkey: at.key.0 },
    };
    let atomic = |at: RemoteAddr, compare_add, swap| ibv_send_target {
        atomic: ibv_send_atomic { remote_addr: at.addr.0, compare_add, swap, rkey: at.key.0 },
    };
    (work.opcode, work.wr) = match request.operation {
        Operation::Send { immediate: None } => (IBV_WR_SEND, work.wr),
        Operation::Send { .. } => (IBV_WR_SEND_WITH_IMM, work.wr),
        Operation::Write { to, immediate: None } => (IBV_WR_RDMA_WRITE, rdma(to)),
        Operation::Write { to, .. } => (IBV_WR_RDMA_WRITE_WITH_IMM, rdma(to)),
        Operation::Read { from } => (IBV_WR_RDMA_READ, rdma(from)),
        Operation::FetchAdd { at, add } => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(at, add, 0)),
        Operation::CompareSwap { at, expected, new } => {
            (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(at, expected, new))
        }
    };
    work.imm_data = immediate(request.operation).unwrap_or(0).to_be();
    // SAFETY: the caller's promise. Inline bytes are copied before the call returns.
    unsafe { submit(context.ops().post_send, queue, work) }
}

pub(super) fn immediate(operation: Operation) -> Option<u32> {
    match operation {
        Operation::Send { immediate } | Operation::Write { immediate, .. } => immediate,
        _ => None,
    }
}

pub(super) fn completion(entry: &ibv_wc) -> Completion {
    Completion {
        id: entry.wr_id,
        status: match entry.status {
            IBV_WC_LOC_ACCESS_ERR => Status::LocalProtection,
            other => other.into(),
        },
        kind: Completed::from_repr(entry.opcode).unwrap_or(Completed::Send),
        len: entry.byte_len,
        immediate: (entry.wc_flags & IBV_WC_WITH_IMM != 0).then(|| u32::from_be(entry.imm_data)),
        queue_pair: QueuePairNumber(entry.qp_num),
    }
}
