//! libibverbs and librdmacm, on pageferry's soft device. `pageferry run` preloads this library.
//!
//! Every function here translates one C call into the safe API of `pageferry-verbs`. The manual
//! pages of rdma-core are the contract in both directions: "the C contract" in a safety comment
//! means that the program passes live objects and valid pointers, as the real libraries demand too.
//! Most of that trust is in the signatures, which take references where C passes pointers.
//!
//! Functions that take no object, such as `ibv_wc_status_str`, are left to the real libraries.

#![allow(unsafe_code, reason = "C entry points are this crate's only job")]

mod boundary;
mod cm;
mod descriptors;
mod events;
mod loader;
mod object;
mod process;
mod qemu;
mod settings;
mod status;
mod unsupported;
mod verbs;
mod wait;
