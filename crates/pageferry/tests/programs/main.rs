//! Programs on the soft device, each started by `pageferry run` as an ordinary user.

mod contract;
mod launch;
mod networks;
mod stock;
mod support;
