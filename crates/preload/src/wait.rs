//! Blocking as a `read` on the real libraries' descriptors would.
//!
//! `pthread_cancel` may unwind these frames and their callers, so none holds a value with a
//! destructor, and the exported ones are `extern "C-unwind"`.

use std::ffi::c_int;
use std::{io, mem, ptr};

use libc::{nfds_t, pollfd};

use crate::boundary::{Errno, Result, guard, require};

unsafe extern "C-unwind" {
    fn poll(fds: *mut pollfd, count: nfds_t, timeout_ms: c_int) -> c_int;
}

/// Repeats `attempt` whenever `fd` is readable, until it returns true. Returns 0, or -1 and sets
/// `errno`: `EAGAIN` if the program made `fd` non-blocking, `EINTR` after a signal.
pub(crate) fn until(fd: c_int, attempt: &mut dyn FnMut() -> Result<bool>) -> c_int {
    loop {
        let outcome = match guard(&mut *attempt) {
            Ok(true) => return 0,
            Ok(false) => readable(fd),
            Err(errno) => Err(errno),
        };
        if let Err(errno) = outcome {
            errno.raise();
            return -1;
        }
    }
}

fn readable(fd: c_int) -> Result {
    // SAFETY: `F_GETFL` touches no memory.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    require(flags != -1, Errno(libc::EBADF))?;
    require(flags & libc::O_NONBLOCK == 0, Errno(libc::EAGAIN))?;
    // SAFETY: one valid `pollfd`.
    if unsafe { poll(&mut pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1) } >= 0 {
        return Ok(());
    }
    let errno = Errno::from(io::Error::last_os_error());
    require(errno.0 == libc::EINTR && every_handler_restarts(), errno)
}

/// `poll` ignores `SA_RESTART`, and does not tell which signal came. So the wait goes on only if
/// every handler that could have run asks for that.
fn every_handler_restarts() -> bool {
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGABRT];
    (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)).all(|signal| {
        // SAFETY: zeros are valid for both structs, and with no new value both calls only read.
        unsafe {
            let (mut action, mut blocked): (libc::sigaction, libc::sigset_t) = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut blocked);
            [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                || action.sa_flags & libc::SA_RESTART != 0
                || libc::sigismember(&blocked, signal) == 1
        }
    })
}

/// There are no rsockets, so every descriptor is an ordinary one.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rpoll(fds: *mut pollfd, count: nfds_t, timeout_ms: c_int) -> c_int {
    // SAFETY: the C contract is that of `poll`.
    unsafe { poll(fds, count, timeout_ms) }
}
