//! The queue pair.

use std::collections::HashMap;
use std::ffi::c_uint;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use pageferry_abi::{ibv_qp_attr, ibv_qp_ex};
use pageferry_verbs::QueuePair;
use pageferry_verbs::memory::PerProcess;
use parking_lot::Mutex;

use super::request::Batch;
use super::{Cq, Pd, Srq};
use crate::boundary::Result;
use crate::events::Outbox;
use crate::object::{Object, Owned, Turn};
use crate::process::Process;

pub(crate) type Qp = Object<ibv_qp_ex, QpState>;

pub(crate) struct QpState {
    pub(crate) pair: QueuePair,
    pub(super) signal_all: bool,
    /// What the program builds from `ibv_wr_start` to `ibv_wr_complete` or `ibv_wr_abort`.
    pub(super) batch: Turn<Batch>,
    pub(super) events: Arc<Outbox<c_uint>>,
    /// As the program last set them. TCP has no use for most.
    pub(crate) attributes: Mutex<ibv_qp_attr>,
    /// The state that the program last asked for. On iWARP a new queue pair is in INIT.
    pub(super) asked_state: AtomicU32,
    /// Connected by `ibv_modify_qp`, not by the connection manager.
    pub(super) by_hand: Arc<AtomicBool>,
    pub(super) process: &'static Process,
    pub(super) directory: &'static Directory,
    pub(super) _parents: (Arc<Pd>, [Arc<Cq>; 2], Option<Arc<Srq>>),
}

/// A process's queue pairs by number, for connections that bring their own.
type Directory = Mutex<HashMap<u32, Weak<Qp>>>;

pub(super) static DIRECTORY: PerProcess<Directory> = PerProcess::new();

impl Qp {
    pub(crate) fn find(number: u32) -> Option<Arc<Self>> {
        DIRECTORY.get().lock().get(&number)?.upgrade()
    }

    pub(crate) fn destroy(qp: Owned<Self>) -> Result {
        let qp = qp.take()?;
        qp.directory.lock().remove(&qp.pair.number().0);
        qp.events.close();
        Ok(())
    }
}
