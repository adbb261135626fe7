//! Extended completion queues, which a program reads one field at a time.

use std::ffi::c_int;

use pageferry_abi::*;

use super::completion::{Channel, Cq, translate};
use super::context::ContextArgument;
use crate::boundary::{Errno, INVALID, Result, catch, fit, or_null, slot, supports};

pub(super) extern "C" fn create_cq_ex(
    context: ContextArgument,
    attr: Option<&ibv_cq_init_attr_ex>,
) -> *mut ibv_cq_ex {
    or_null(|| {
        let attr = attr.ok_or(INVALID)?;
        let flags = if attr.comp_mask == IBV_CQ_INIT_ATTR_MASK_FLAGS { attr.flags } else { 0 };
        let supported = attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0
            && flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0
            && attr.wc_flags & !IBV_WC_STANDARD_FLAGS == 0;
        supports(
            supported,
            "timestamps, or other extended fields and flags, on a completion queue",
        )?;
        // SAFETY: the C contract.
        let channel = unsafe { Channel::from_c(attr.channel) };
        let vector = fit(attr.comp_vector)?;
        let cq = Cq::create(context.get()?, attr.cqe, attr.cq_context, channel, vector)?;
        // SAFETY: each function has the arguments of its slot.
        cq.set(|c| unsafe {
            c.start_poll = slot!(start_poll, _, _);
            c.next_poll = slot!(next_poll, _);
            c.end_poll = slot!(end_poll, _);
            c.read_opcode = slot!(opcode, _);
            c.read_vendor_err = slot!(vendor_err, _);
            c.read_byte_len = slot!(byte_len, _);
            c.read_imm_data = slot!(imm_data, _);
            c.read_qp_num = slot!(qp_num, _);
            c.read_src_qp = slot!(src_qp, _);
            c.read_wc_flags = slot!(wc_flags, _);
            c.read_slid = slot!(slid, _);
            c.read_sl = slot!(sl, _);
            c.read_dlid_path_bits = slot!(dlid_path_bits, _);
        });
        Ok(cq.publish())
    })
}

fn advance(cq: &Cq) -> Result {
    let wc = translate(&cq.queue.poll()?.ok_or(Errno(libc::ENOENT))?);
    cq.set(|c| (c.wr_id, c.status) = (wc.wr_id, wc.status));
    *cq.cursor.value.lock() = wc;
    Ok(())
}

extern "C" fn start_poll(cq: &Cq, mask: Option<&u32>) -> c_int {
    if mask.is_some_and(|mask| *mask != 0) {
        return INVALID.0;
    }
    cq.cursor.begin();
    let errno = next_poll(cq);
    if errno != 0 {
        // SAFETY: locked above.
        unsafe { end_poll(cq) };
    }
    errno
}

extern "C" fn next_poll(cq: &Cq) -> c_int {
    catch(|| advance(cq)).map_or_else(|errno| errno.0, |()| 0)
}

unsafe extern "C" fn end_poll(cq: &Cq) {
    // SAFETY: by the C contract this follows a successful `start_poll`.
    unsafe { cq.cursor.end() };
}

macro_rules! readers {
    ($($field:ident: $type:ty),*) => {$(
        extern "C" fn $field(cq: &Cq) -> $type {
            cq.cursor.value.lock().$field.into()
        }
    )*};
}

readers! {
    opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32, src_qp: u32,
    wc_flags: u32, slid: u32, sl: u8, dlid_path_bits: u8
}
