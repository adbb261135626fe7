//! What all modules share: the device's limits, and its source of secrets.

pub(super) const MAX_READS: u8 = 128;
/// The most that the kernel's siw handles.
pub(super) const MAX_PRIVATE_DATA: u8 = 251;
pub(super) const MAX_REGIONS: u32 = 1 << 22;
pub(super) const MAX_QUEUE_PAIRS: u32 = 1 << 16;

/// Unguessable bytes.
pub(super) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
