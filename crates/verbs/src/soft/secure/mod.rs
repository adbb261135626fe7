//! Encryption: TLS 1.3 from rustls under every stream, with both ends proving a shared key.

mod identity;
mod key_file;
mod tls;

pub use key_file::{KeyError, KeyFile, Keyring};
pub(super) use tls::Tls;
