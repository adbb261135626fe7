//! Connections that survive a page fault, for programs that did not ask for on-demand paging.
//!
//! A prefetch does not keep pages mapped: compaction, NUMA balancing or swapping may take any away.
//! The device then answers "receiver not ready" (RNR) until the page is back, and the sender has
//! to try again. QEMU allows no such retry, and librdmacm makes each pause last 655 ms.

use std::io;

use pageferry_abi::*;

use super::ledger::{Domains, Ledger, Paging};
use crate::Policy;
use crate::nic::ffi::{RETRIES, RNR_PAUSE};

fn may_page(policy: Policy) -> bool {
    policy != Policy::Pinned && Ledger::lock().has_device_that_pages()
}

/// The terms for `rdma_connect` or `rdma_accept`. Their RNR count is the one that the peer will
/// use, so the peer need not run under pageferry.
pub fn terms_for_paging(terms: rdma_conn_param, policy: Policy) -> rdma_conn_param {
    if may_page(policy) { rdma_conn_param { rnr_retry_count: RETRIES, ..terms } } else { terms }
}

/// The attributes for `ibv_modify_qp`, whose mask picks those that count.
pub fn attributes_for_paging(attr: ibv_qp_attr, policy: Policy) -> ibv_qp_attr {
    // The code 0 stands for the longest pause.
    let min_rnr_timer = if attr.min_rnr_timer == 0 { RNR_PAUSE } else { attr.min_rnr_timer };
    if may_page(policy) { ibv_qp_attr { rnr_retry: RETRIES, min_rnr_timer, ..attr } } else { attr }
}

/// Keeps paged regions and queue pairs of other kinds than RC apart: those drop what faults.
pub(super) fn bar(domains: Domains) -> io::Result<()> {
    let mut ledger = Ledger::lock();
    for pd in domains {
        let Some(domain) = ledger.domain(pd) else { continue };
        if domain.paging == Paging::InUse {
            boundary::complain(
                "this domain has memory that is paged on demand, which suits only reliable \
                 connections: raise `ulimit -l`, and use --registration pinned",
            );
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        domain.paging = Paging::Barred;
    }
    Ok(())
}
