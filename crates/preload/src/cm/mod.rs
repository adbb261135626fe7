//! librdmacm.

mod address;
mod channel;
mod connect;
mod delivery;
mod endpoint;
mod id;
mod queues;
