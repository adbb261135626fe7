//! Encryption: TLS 1.3 under every stream, with both ends proving a shared key.
//!
//! Rustls does the handshake and derives all keys. Records are then sealed and opened here, in place.

mod buffers;
mod cipher;
mod exchange;
mod handshake;
mod identity;
mod key_file;
mod provider;
mod record;
mod session;
mod tls;

pub use key_file::{KeyFile, Keyring};
pub(super) use tls::Tls;
