//! The C layouts and constants of libibverbs and librdmacm, under their C names.
//!
//! Both a replacement for those libraries and a caller of them need these, and having them here
//! means that building needs no RDMA headers. A test compares every size, offset and constant with
//! the system's headers. Their meaning is in rdma-core's manual pages.
//!
//! Every struct's `Default` is all zeros. C enumerations are plain integers, because a C program
//! may pass any value.

#![allow(non_camel_case_types)]

#[macro_use]
mod declare;

pub mod boundary;
mod cm;
mod constants;
mod device;
#[cfg(test)]
mod headers;
mod library;
mod objects;

pub use cm::*;
pub use constants::*;
pub use device::*;
pub use library::{LibCm, LibVerbs, LoadError, find_function};
pub use objects::*;
