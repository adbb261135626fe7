//! What every device must do.

mod connections;
mod fixture;
mod ordering;
mod protection;
mod transfers;
