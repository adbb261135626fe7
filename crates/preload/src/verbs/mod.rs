//! libibverbs.

mod attributes;
mod batch;
mod completion;
mod context;
mod cursor;
mod memory;
mod post;
mod queue_pair;
mod shared_queue;
mod transition;

pub(crate) use attributes::PORT;
pub(crate) use completion::{Channel, Cq};
pub(crate) use context::{Context, publish_list};
pub(crate) use memory::Pd;
pub(crate) use queue_pair::{Qp, extend_init_attr};
pub(crate) use shared_queue::Srq;
