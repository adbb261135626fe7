//! Receives that several queue pairs draw on.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::completion::Places;
use super::core::Receive;
use super::keys::{Keys, Slices};
use super::reactor::Task;
use crate::backend::{self, Handler};
use crate::request::total_len;
use crate::{Access, LocalSlice, Result};

/// A receive of either kind, with its buffers checked against `keys`.
pub(super) fn checked(id: u64, buffers: &[LocalSlice], keys: &Keys) -> Receive<Slices> {
    Receive {
        id,
        len: total_len(buffers),
        buffer: keys.resolve_local(buffers, Access::LOCAL_WRITE),
    }
}

pub(super) struct SharedReceives {
    keys: Arc<Keys>,
    depth: u32,
    pub places: Arc<Places>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    posted: VecDeque<Receive<Slices>>,
    /// The readers that have found none, by their task's id.
    waiting: HashMap<usize, Arc<Task>>,
    /// Called once when fewer than this many are left.
    watch: Option<(u32, Handler<()>)>,
}

impl SharedReceives {
    pub(super) fn new(keys: Arc<Keys>, depth: u32) -> Self {
        Self { keys, depth, places: Arc::default(), state: Mutex::default() }
    }

    /// The oldest receive. If there is none, `reader` is woken when there is.
    pub(super) fn take(&self, reader: &Arc<Task>) -> Option<Receive<Slices>> {
        let mut state = self.state.lock();
        let Some(receive) = state.posted.pop_front() else {
            state.waiting.insert(reader.id(), reader.clone());
            return None;
        };
        let left = state.posted.len();
        let due = state.watch.take_if(|(limit, _)| left < *limit as usize);
        drop(state);
        if let Some((_, handler)) = due {
            handler(());
        }
        Some(receive)
    }
}

impl backend::SharedReceiveQueue for SharedReceives {
    fn post_receive(&self, id: u64, buffers: &[LocalSlice]) -> Result<()> {
        let receive = checked(id, buffers, &self.keys);
        let mut state = self.state.lock();
        self.places.take(self.depth)?;
        state.posted.push_back(receive);
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.values().for_each(|reader| reader.wake());
        Ok(())
    }

    fn watch(&self, limit: u32, handler: Handler<()>) -> Result<()> {
        self.state.lock().watch = Some((limit, handler));
        Ok(())
    }
}
