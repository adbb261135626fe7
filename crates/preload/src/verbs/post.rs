//! Posting lists of work requests.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::atomic::Ordering;

use pageferry_abi::*;
use pageferry_verbs::{Data, Error, LocalSlice, Operation, Request, RequestFlags};

use super::request::{InlineBytes, UNKNOWN_OPERATIONS, remote, slice, slices};
use super::{Qp, Srq};
use crate::boundary::{INVALID, Out, Result, array, give, or_errno, require, unsupported};

impl Qp {
    pub(super) fn request_flags(&self, flags: c_uint) -> RequestFlags {
        let always = if self.signal_all { IBV_SEND_SIGNALED } else { 0 };
        RequestFlags::from_bits_truncate(flags | always)
    }

    /// Joins the pieces of inline data.
    ///
    /// # Safety
    /// Each piece is an address and the number of bytes that can be read there.
    pub(super) unsafe fn gather(
        &self,
        pieces: impl Iterator<Item = (*const u8, usize)>,
    ) -> Result<InlineBytes> {
        let mut bytes = InlineBytes::new();
        for (first, len) in pieces {
            let (wanted, limit) = (bytes.len().saturating_add(len), self.pair.config().max_inline);
            Error::check_limit("the inline data's length", wanted as u64, limit.into())?;
            // SAFETY: the caller's promise.
            bytes.extend_from_slice(unsafe { array(first, len) }?);
        }
        Ok(bytes)
    }
}

fn operation(request: &ibv_send_wr) -> Result<Operation> {
    // SAFETY: both members are plain integers, and the opcode says which of them count.
    let (rdma, atomic) = unsafe { (&request.wr.rdma, &request.wr.atomic) };
    let place = || remote(rdma.rkey, rdma.remote_addr);
    let at = || remote(atomic.rkey, atomic.remote_addr);
    let immediate = || Some(u32::from_be(request.imm_data));
    Ok(match request.opcode {
        IBV_WR_RDMA_WRITE => Operation::Write { to: place(), immediate: None },
        IBV_WR_RDMA_WRITE_WITH_IMM => Operation::Write { to: place(), immediate: immediate() },
        IBV_WR_SEND => Operation::Send { immediate: None },
        IBV_WR_SEND_WITH_IMM => Operation::Send { immediate: immediate() },
        IBV_WR_RDMA_READ => Operation::Read { from: place() },
        IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::FetchAdd { at: at(), add: atomic.compare_add },
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Operation::CompareSwap { at: at(), expected: atomic.compare_add, new: atomic.swap }
        }
        _ => {
            unsupported(UNKNOWN_OPERATIONS);
            return Err(INVALID);
        }
    })
}

/// Posts a linked list up to the first request that fails, which goes into `bad`.
///
/// # Safety
/// `first` and every result of `post` is null or a valid request.
#[inline]
unsafe fn each<T>(
    first: *mut T,
    bad: Out<'_, *mut T>,
    mut post: impl FnMut(&T) -> Result<*mut T>,
) -> c_int {
    let mut current = first;
    let errno = or_errno(|| {
        // SAFETY: the caller's promise.
        while let Some(request) = unsafe { current.as_ref() } {
            current = post(request)?;
        }
        Ok(())
    });
    if errno != 0 {
        let _optional = give(bad, current);
    }
    errno
}

pub(super) unsafe extern "C" fn send(
    qp: &Qp,
    first: *mut ibv_send_wr,
    bad: Out<'_, *mut ibv_send_wr>,
) -> c_int {
    let post = |request: &ibv_send_wr| {
        let (id, operation) = (request.wr_id, operation(request)?);
        let flags = qp.request_flags(request.send_flags);
        let post = |data: Data<'_>| qp.pair.post(&Request { id, operation, data, flags });
        // SAFETY: the C contract.
        let elements = unsafe { array(request.sg_list, request.num_sge) }?;
        // The flag means nothing for Reads and atomics, and programs do leave it set.
        let carries_data = matches!(operation, Operation::Send { .. } | Operation::Write { .. });
        if carries_data && request.send_flags & IBV_SEND_INLINE != 0 {
            let pieces = elements.iter().map(|element| {
                #[allow(clippy::cast_possible_truncation, reason = "addresses have 64 bits")]
                (ptr::with_exposed_provenance(element.addr as usize), element.length as usize)
            });
            // SAFETY: by the C contract, inline elements hold host addresses.
            post(Data::Inline(&unsafe { qp.gather(pieces) }?))?;
        } else if let [only] = elements {
            post(Data::Registered(&[slice(only)]))?;
        } else {
            post(Data::Registered(&slices(elements)))?;
        }
        Ok(request.next)
    };
    // SAFETY: the C contract.
    unsafe { each(first, bad, post) }
}

/// # Safety
/// `first` is null or begins a valid list.
unsafe fn each_receive(
    first: *mut ibv_recv_wr,
    bad: Out<'_, *mut ibv_recv_wr>,
    post: impl Fn(u64, &[LocalSlice]) -> Result,
) -> c_int {
    // SAFETY: the caller's promise covers the links and their elements.
    unsafe {
        each(first, bad, |receive| {
            post(receive.wr_id, &slices(array(receive.sg_list, receive.num_sge)?))?;
            Ok(receive.next)
        })
    }
}

pub(super) unsafe extern "C" fn receive(
    qp: &Qp,
    first: *mut ibv_recv_wr,
    bad: Out<'_, *mut ibv_recv_wr>,
) -> c_int {
    let post = |id, buffers: &[LocalSlice]| {
        require(qp.asked_state.load(Ordering::Relaxed) != IBV_QPS_RESET, INVALID)?;
        Ok(qp.pair.post_receive(id, buffers)?)
    };
    // SAFETY: the C contract.
    unsafe { each_receive(first, bad, post) }
}

pub(super) unsafe extern "C" fn shared_receive(
    srq: &Srq,
    first: *mut ibv_recv_wr,
    bad: Out<'_, *mut ibv_recv_wr>,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { each_receive(first, bad, |id, buffers| Ok(srq.queue.post_receive(id, buffers)?)) }
}
