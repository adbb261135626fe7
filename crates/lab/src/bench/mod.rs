//! One module for each benchmark, with its settings and a function that returns its figures.

mod device;
pub mod link;
pub mod migrate;
pub mod reg;
