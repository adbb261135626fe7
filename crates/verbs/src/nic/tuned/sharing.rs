//! Processes that share a device context, by `fork` or `ibv_import_device`.
//!
//! None of them sees the others' queue pairs, but all have the same open file. One that makes a
//! queue pair in a domain that it does not know sets `O_APPEND` on it, which the device ignores.

use pageferry_abi::ibv_context;

/// Tells every process that has `context`, which must be open, not to defer releases on it.
pub(super) unsafe fn announce(context: *mut ibv_context) {
    // SAFETY: the context is open, and neither command takes a pointer.
    unsafe {
        let file = (*context).cmd_fd;
        libc::fcntl(file, libc::F_SETFL, libc::fcntl(file, libc::F_GETFL) | libc::O_APPEND);
    }
}

/// Whether any process has called [`announce`] on `context`, which must be open.
pub(super) unsafe fn is_announced(context: *mut ibv_context) -> bool {
    // SAFETY: the context is open, and the command takes no pointer.
    let flags = unsafe { libc::fcntl((*context).cmd_fd, libc::F_GETFL) };
    flags != -1 && flags & libc::O_APPEND != 0
}
