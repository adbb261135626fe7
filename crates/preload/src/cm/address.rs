//! Socket addresses in their C form, and looking them up by name.

use std::ffi::{CStr, c_char, c_int};
use std::mem;
use std::net::{IpAddr, SocketAddr};

use dns_lookup::{AddrInfoHints, getaddrinfo};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use pageferry_abi::*;
use socket2::SockAddr;

use crate::boundary::{Errno, INVALID, Out, Result, fit, give, guard, require};

/// A socket address as C passes it: null, or as long as its family says.
#[repr(transparent)]
pub(super) struct AddressArgument(*const sockaddr);

impl AddressArgument {
    /// # Safety
    /// `pointer` is null or a socket address that outlives the result.
    pub(super) unsafe fn new(pointer: *const sockaddr) -> Self {
        Self(pointer)
    }

    /// `None` for null, and for the unspecified family.
    pub(super) fn get(&self) -> Result<Option<SocketAddr>> {
        // SAFETY: the type's promise.
        let len = match unsafe { self.0.as_ref() }.map(|addr| addr.sa_family.into()) {
            None | Some(libc::AF_UNSPEC) => return Ok(None),
            Some(libc::AF_INET) => size_of::<sockaddr_in>(),
            Some(libc::AF_INET6) => size_of::<sockaddr_in6>(),
            Some(_) => return Err(Errno(libc::EAFNOSUPPORT)),
        };
        // SAFETY: the family has `len` bytes, and the storage has room for any family.
        let ((), addr) = unsafe {
            SockAddr::try_init(|storage, _| {
                storage.cast::<u8>().copy_from_nonoverlapping(self.0.cast(), len);
                Ok(())
            })
        }?;
        Ok(addr.as_socket())
    }
}

pub(super) fn to_storage(addr: SocketAddr) -> sockaddr_storage {
    // SAFETY: socket2's storage is a transparent wrapper of this type.
    unsafe { mem::transmute(SockAddr::from(addr).as_storage()) }
}

pub(super) fn to_gid(addr: SocketAddr) -> ibv_gid {
    let raw = match addr.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    ibv_gid { raw, ..Default::default() }
}

/// One result, with the addresses that it points to.
#[repr(C)]
struct Found {
    info: rdma_addrinfo,
    addresses: [Option<SockAddr>; 2],
}

/// Puts a result in front of the list `like.ai_next`.
fn publish(like: rdma_addrinfo, addresses: [Option<SocketAddr>; 2]) -> *mut rdma_addrinfo {
    let addresses = addresses.map(|addr| addr.map(SockAddr::from));
    let Found { info, addresses: [source, destination] } =
        Box::leak(Box::new(Found { info: like, addresses }));
    if let Some(addr) = source {
        (info.ai_src_addr, info.ai_src_len) = (addr.as_ptr().cast_mut().cast(), addr.len());
        info.ai_family = addr.family().into();
    }
    if let Some(addr) = destination {
        (info.ai_dst_addr, info.ai_dst_len) = (addr.as_ptr().cast_mut().cast(), addr.len());
        info.ai_family = addr.family().into();
    }
    info
}

/// The addresses of `node` and `service`, or the resolver's error code.
fn look_up(
    node: Option<&str>,
    service: Option<&str>,
    hints: &rdma_addrinfo,
) -> Result<Vec<SocketAddr>, c_int> {
    let flag = |ours, theirs| if hints.ai_flags & ours == 0 { 0 } else { theirs };
    let wanted = AddrInfoHints {
        flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        address: hints.ai_family,
        socktype: libc::SOCK_STREAM,
        protocol: 0,
    };
    let found = getaddrinfo(node, service, Some(wanted)).map_err(|error| error.error_num())?;
    Ok(found.flatten().map(|entry| entry.sockaddr).collect())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: Out<'_, *mut rdma_addrinfo>,
) -> c_int {
    let outcome = guard(|| {
        let named = !node.is_null() || !service.is_null();
        require(out.is_some() && (named || hints.is_some()), INVALID)?;
        let hints = hints.copied().unwrap_or_default();
        let given = |addr, len| if len == 0 { Ok(None) } else { AddressArgument(addr).get() };
        let source = given(hints.ai_src_addr, hints.ai_src_len)?;
        let destination = given(hints.ai_dst_addr, hints.ai_dst_len)?;
        let pairs = if named {
            let passive = hints.ai_flags & RAI_PASSIVE != 0;
            let pair =
                |addr| if passive { [Some(addr), destination] } else { [source, Some(addr)] };
            let [node, service] = [node, service].map(|name| {
                // SAFETY: by the C contract it is null or a C string.
                (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy())
            });
            match look_up(node.as_deref(), service.as_deref(), &hints) {
                Ok(found) => found.into_iter().map(pair).collect(),
                Err(code) => return Ok(code),
            }
        } else {
            vec![[source, destination]]
        };

        let datagrams = hints.ai_port_space == RDMA_PS_UDP.cast_signed()
            || hints.ai_qp_type == IBV_QPT_UD.cast_signed();
        let (space, kind) =
            if datagrams { (RDMA_PS_UDP, IBV_QPT_UD) } else { (RDMA_PS_TCP, IBV_QPT_RC) };
        let mut like = rdma_addrinfo { ai_flags: hints.ai_flags, ..Default::default() };
        like.ai_port_space =
            if hints.ai_port_space == 0 { fit(space)? } else { hints.ai_port_space };
        like.ai_qp_type = if hints.ai_qp_type == 0 { fit(kind)? } else { hints.ai_qp_type };
        for pair in pairs.into_iter().rev() {
            like.ai_next = publish(like, pair);
        }
        give(out, like.ai_next).map(|()| 0)
    });
    outcome.unwrap_or_else(|errno| {
        errno.raise();
        -1
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    while !list.is_null() {
        // SAFETY: by the C contract every entry came from `publish`.
        list = unsafe { Box::from_raw(list.cast::<Found>()) }.info.ai_next;
    }
}
