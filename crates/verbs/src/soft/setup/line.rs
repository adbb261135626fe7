//! Keeps handshakes in the order in which they began. perftest starts many connections at once
//! and pairs its queue pairs by the order in which the listener hears of them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::talk::Talk;
use crate::soft::fault::Outcome;
use crate::soft::reactor::Task;

/// A handshake that is stuck, or a stranger that says nothing, holds the others up no longer.
const LONGEST_WAIT: Duration = Duration::from_millis(150);

/// Handshakes wait only for those with the same destination.
#[derive(Default)]
pub(in crate::soft) struct Line(Mutex<VecDeque<(SocketAddr, Arc<Task>)>>);

/// A task's place in a line, which it leaves when this is dropped.
pub(super) struct Turn {
    line: Arc<Line>,
    destination: SocketAddr,
    task: Arc<Task>,
}

impl Line {
    pub(super) fn join(self: &Arc<Self>, destination: SocketAddr, task: &Arc<Task>) -> Turn {
        self.0.lock().push_back((destination, task.clone()));
        Turn { line: self.clone(), destination, task: task.clone() }
    }

    fn first(&self, destination: SocketAddr) -> Option<Arc<Task>> {
        self.0.lock().iter().find(|(to, _)| *to == destination).map(|(_, task)| task.clone())
    }
}

impl Turn {
    pub(super) fn has_come(&self) -> bool {
        self.line.first(self.destination).is_some_and(|first| Arc::ptr_eq(&first, &self.task))
    }

    pub(super) async fn wait(&self, talk: &Talk) -> Outcome {
        talk.within(LONGEST_WAIT, || Ok(self.has_come().then_some(()))).await.map(drop)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.line.0.lock().retain(|(_, task)| !Arc::ptr_eq(task, &self.task));
        if let Some(next) = self.line.first(self.destination) {
            next.wake();
        }
    }
}
