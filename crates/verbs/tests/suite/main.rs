//! What every device must do.
//!
//! It runs on the soft device, or on the NIC that `PAGEFERRY_TEST_DEVICE` names, whose IP address
//! is then in `PAGEFERRY_TEST_ADDR`.

mod abilities;
mod alone;
mod chunked;
mod connections;
mod fixture;
mod ordering;
mod protection;
mod registration;
mod soft;
mod transfers;
