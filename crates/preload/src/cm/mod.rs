//! librdmacm.

mod address;
mod channel;
mod connect;
mod endpoint;
mod id;
mod queues;
