//! What the device and its port say about themselves.

use std::ffi::{c_char, c_int, c_uint};
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;

use pageferry_abi::*;

use super::context::ContextArgument;
use crate::boundary::{
    Errno, INVALID, Out, Result, fit, give, give_sized, guard, or_errno, or_minus_one, require,
};
use crate::process::Process;

/// The number of the only port.
pub(crate) const PORT: u8 = 1;

/// A locally administered EUI-64, in network order.
pub(super) const GUID: u64 = u64::from_ne_bytes(*b"\x02pgferry");

/// The GUID's first three bytes, which no real vendor can have.
const VENDOR: u32 = 0x02_7067;

/// Fixed, with empty entries at the end as on RoCE, because asking the device for its GIDs opens
/// a listening socket, and QEMU queries the port without wanting one.
const GID_TABLE_LEN: u8 = 16;

const USUAL_GID_INDICES: usize = 4;

const DEFAULT_PARTITION: u16 = 0xffff;

/// `text` as a C string in an array, cut to fit.
pub(super) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| c_char::from_ne_bytes([bytes.next().unwrap_or(0)]))
}

fn device_attributes() -> Result<ibv_device_attr_ex> {
    let limits = Process::current()?.device.attributes();
    let int = |limit: u32| c_int::try_from(limit).unwrap_or(c_int::MAX);
    let reads = c_int::from(limits.max_reads);
    let flags = IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_CURR_QP_STATE_MOD;
    let orig_attr = ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: GUID,
        sys_image_guid: GUID,
        vendor_id: VENDOR,
        max_mr_size: limits.max_region_len,
        page_size_cap: limits.page_sizes,
        max_qp: int(limits.max_queue_pairs),
        max_qp_wr: int(limits.max_queue_depth),
        device_cap_flags: flags,
        max_sge: int(limits.max_slices),
        max_sge_rd: int(limits.max_slices),
        // Only memory limits completion queues, domains and shared receive queues.
        max_cq: c_int::MAX,
        max_pd: c_int::MAX,
        max_srq: c_int::MAX,
        max_cqe: int(limits.max_completions),
        max_mr: int(limits.max_regions),
        max_qp_rd_atom: reads,
        max_qp_init_rd_atom: reads,
        max_res_rd_atom: reads.saturating_mul(int(limits.max_queue_pairs)),
        atomic_cap: IBV_ATOMIC_GLOB,
        max_srq_wr: int(limits.max_queue_depth),
        max_srq_sge: int(limits.max_slices),
        max_pkeys: 1,
        phys_port_cnt: PORT,
        ..Default::default()
    };
    let mut all = ibv_device_attr_ex { orig_attr, ..Default::default() };
    all.device_cap_flags_ex = flags.into();
    all.phys_port_cnt_ex = PORT.into();
    // Every region is on demand, in effect.
    all.odp_caps.general_caps = IBV_ODP_SUPPORT;
    all.odp_caps.rc_odp_caps = limits.on_demand.bits();
    Ok(all)
}

fn port_attributes(port: u8) -> Result<ibv_port_attr> {
    const LINK_UP: u8 = 5;
    require(port == PORT, INVALID)?;
    let process = Process::current()?;
    // perftest needs a link layer that it knows. QEMU before 10.1 takes Ethernet for RoCE and then
    // refuses IPv6, libvirt's `[::]` included; it asks only after it has named its address.
    let uses_ipv6 = process.uses_ipv6.load(Ordering::Relaxed);
    Ok(ibv_port_attr {
        state: IBV_PORT_ACTIVE,
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_4096,
        gid_tbl_len: GID_TABLE_LEN.into(),
        port_cap_flags: IBV_PORT_CM_SUP,
        max_msg_sz: process.device.attributes().max_message_len,
        pkey_tbl_len: 1,
        // TCP has no width or speed; these are the smallest valid codes.
        max_vl_num: 1,
        active_width: 1,
        active_speed: 1,
        phys_state: LINK_UP,
        link_layer: if uses_ipv6 { IBV_LINK_LAYER_UNSPECIFIED } else { IBV_LINK_LAYER_ETHERNET },
        ..Default::default()
    })
}

fn gid_table() -> Result<Vec<ibv_gid_entry>> {
    let process = Process::current()?;
    let mut gids = process.device.gids().map_err(|error| process.status.refused(error))?;
    // Programs for RoCE pick an index up to 3. Those must reach other hosts, and loopback is last.
    while gids.len() <= USUAL_GID_INDICES {
        gids.insert(gids.len() - 1, gids[0]);
    }
    let entries = (0..GID_TABLE_LEN).zip(gids).map(|(index, gid)| {
        let mut entry = ibv_gid_entry { gid_type: IBV_GID_TYPE_IB, ..Default::default() };
        (entry.gid.raw, entry.gid_index, entry.port_num) = (gid.0, index.into(), PORT.into());
        entry
    });
    Ok(entries.collect())
}

/// Adds the interface that has the IPv4 address with which the GID ends. Programs look up its name.
fn with_interface(entry: ibv_gid_entry) -> ibv_gid_entry {
    let [.., a, b, c, d] = entry.gid.raw;
    let mut interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let owner = interfaces.find(|interface| interface.ip() == Ipv4Addr::new(a, b, c, d));
    ibv_gid_entry { ndev_ifindex: owner.and_then(|owner| owner.index).unwrap_or(0), ..entry }
}

/// `None` for an empty entry.
fn gid_entry(port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
    require(port == u32::from(PORT) && index < u32::from(GID_TABLE_LEN), INVALID)?;
    Ok(gid_table()?.get(index as usize).copied())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(_: ContextArgument, out: Out<'_, ibv_device_attr>) -> c_int {
    or_errno(|| give(out, device_attributes()?.orig_attr))
}

pub(super) unsafe extern "C" fn query_device_ex(
    _: ContextArgument,
    input_mask: Option<&u32>,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    or_errno(|| {
        require(input_mask.is_none_or(|mask| *mask == 0), INVALID)?;
        // SAFETY: the C contract.
        unsafe { give_sized(out, size, &device_attributes()?) }
    })
}

pub(super) unsafe extern "C" fn query_port(
    _: ContextArgument,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe { give_sized(out, size, &port_attributes(port)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: ContextArgument,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: every version of the struct has this much.
    unsafe { query_port(context, port, out, COMPAT_PORT_ATTR_SIZE) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    _: ContextArgument,
    port: u8,
    index: c_int,
    out: Out<'_, ibv_gid>,
) -> c_int {
    or_minus_one(|| give(out, gid_entry(port.into(), fit(index)?)?.unwrap_or_default().gid))
}

/// Private to rdma-core, but `ibv_devinfo` and pyverbs call it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    _: ContextArgument,
    port: u8,
    index: c_uint,
    out: Out<'_, c_uint>,
) -> c_int {
    or_minus_one(|| give(out, gid_entry(port.into(), index)?.unwrap_or_default().gid_type))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    _: ContextArgument,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    or_errno(|| {
        require(flags == 0, INVALID)?;
        let entry = with_interface(gid_entry(port, index)?.ok_or(Errno(libc::ENODATA))?);
        // SAFETY: the C contract.
        unsafe { give_sized(out, size, &entry) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    _: ContextArgument,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let count = guard(|| {
        let table = gid_table()?;
        require(flags == 0 && table.len() <= room, INVALID)?;
        for (index, entry) in table.iter().copied().map(with_interface).enumerate() {
            // SAFETY: by the C contract there is room for `room` entries of `size` bytes.
            unsafe { give_sized(out.wrapping_byte_add(index * size), size, &entry) }?;
        }
        fit(table.len())
    });
    count.unwrap_or_else(|errno| -(errno.raise() as isize))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    _: ContextArgument,
    port: u8,
    index: c_int,
    out: Out<'_, u16>,
) -> c_int {
    or_minus_one(|| {
        require(port == PORT && index == 0, INVALID)?;
        give(out, DEFAULT_PARTITION)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(_: ContextArgument, port: u8, key: u16) -> c_int {
    or_minus_one(|| require(port == PORT && key == DEFAULT_PARTITION, Errno(libc::ENOENT)))
}
