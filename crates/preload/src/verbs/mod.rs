//! libibverbs. The objects come first, and `device` puts their functions into the table that C calls.

mod attributes;
mod batch;
mod completion;
mod context;
mod creation;
mod cursor;
mod device;
mod memory;
mod post;
mod queue_pair;
mod request;
mod shared_queue;
mod transition;

pub(crate) use attributes::PORT;
pub(crate) use completion::{Channel, Cq};
pub(crate) use context::Context;
pub(crate) use device::{open, publish_list};
pub(crate) use memory::Pd;
pub(crate) use queue_pair::Qp;
pub(crate) use shared_queue::Srq;
