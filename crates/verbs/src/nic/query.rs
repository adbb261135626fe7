//! Asking a real device about itself.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::io;
use std::sync::Arc;

use pageferry_abi::*;

use super::ffi::{Raw, succeeded, text};
use crate::{Abilities, DeviceAttributes, OnDemand, Transport};

/// No call tells a device's limit. This is within that of mlx4, mlx5, rxe and siw.
const MAX_INLINE: u32 = 64;
/// What a connection request has room for: on iWARP, and on the others.
const PRIVATE_DATA: (u8, u8) = (251, 56);
/// rxe, now and in its first years. It enters the error state without waiting for its workers.
const RXE_VENDORS: [u32; 2] = [0xff_ffff, 0];

pub(super) struct Description {
    pub(super) attributes: Arc<DeviceAttributes>,
    /// The first port whose link is up, or else the first.
    pub(super) port: u8,
    pub(super) port_attr: ibv_port_attr,
}

/// `context` must be open.
pub(super) unsafe fn describe(
    lib: &LibVerbs,
    context: *mut ibv_context,
) -> io::Result<Description> {
    let mut all = ibv_device_attr_ex::default();
    // SAFETY: the context is open, and keeps its device.
    let device = unsafe {
        succeeded(lib.ibv_query_device_ex(context, &mut all))?;
        &*(*context).device
    };
    let limits = all.orig_attr;
    let ports = (1..=limits.phys_port_cnt).filter_map(|port| {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open.
        (unsafe { (lib.ibv_query_port)(context, port, &mut attr) } == 0).then_some((port, attr))
    });
    let (port, port_attr) =
        ports.min_by_key(|(_, attr)| attr.state != IBV_PORT_ACTIVE).unwrap_or_default();
    let transport = match (device.transport_type, port_attr.link_layer) {
        (IBV_TRANSPORT_IWARP, _) => Transport::Iwarp,
        (_, IBV_LINK_LAYER_ETHERNET) => Transport::Roce,
        _ => Transport::InfiniBand,
    };
    let iwarp = transport == Transport::Iwarp;
    let mut abilities = Abilities::empty();
    abilities.set(Abilities::IMMEDIATES | Abilities::EARLY_SENDS | Abilities::RESET, !iwarp);
    abilities.set(Abilities::ATOMICS, limits.atomic_cap != IBV_ATOMIC_NONE);
    // InfiniBand would need the peer's LID as well.
    abilities.set(Abilities::CONNECT_BY_HAND, transport == Transport::Roce);
    let pages_on_demand = all.odp_caps.general_caps & IBV_ODP_SUPPORT != 0;
    let count = |limit: c_int| u32::try_from(limit).unwrap_or(0);
    let reads = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom);
    let attributes = DeviceAttributes {
        name: text(&device.name),
        transport,
        active: port_attr.state == IBV_PORT_ACTIVE,
        abilities,
        on_demand: OnDemand::from_bits_truncate(if pages_on_demand {
            all.odp_caps.rc_odp_caps
        } else {
            0
        }),
        page_sizes: limits.page_size_cap,
        max_region_len: if limits.max_mr_size == 0 { u64::MAX } else { limits.max_mr_size },
        max_regions: count(limits.max_mr),
        max_queue_pairs: count(limits.max_qp),
        max_queue_depth: count(limits.max_qp_wr),
        max_completions: count(limits.max_cqe),
        max_slices: count(limits.max_sge),
        max_inline: MAX_INLINE,
        max_message_len: if port_attr.max_msg_sz == 0 { 1 << 31 } else { port_attr.max_msg_sz },
        // To librdmacm, 255 means "as many as there are".
        max_reads: u8::try_from(reads.clamp(0, 254)).unwrap_or(0),
        max_private_data: if iwarp { PRIVATE_DATA.0 } else { PRIVATE_DATA.1 },
        places_after_error: transport == Transport::Roce && RXE_VENDORS.contains(&limits.vendor_id),
    };
    Ok(Description { attributes: attributes.into(), port, port_attr })
}

/// The state in which the device has `qp`, which must exist.
pub(super) unsafe fn state(lib: &LibVerbs, qp: Raw<*mut ibv_qp>) -> Option<c_uint> {
    let (mut attr, mut init) = Default::default();
    // SAFETY: the queue pair exists.
    let result = unsafe { (lib.ibv_query_qp)(qp.0, &mut attr, IBV_QP_STATE, &mut init) };
    (result == 0).then_some(attr.qp_state)
}
