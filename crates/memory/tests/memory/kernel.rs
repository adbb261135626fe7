//! Running a test as if on an older or more confined kernel.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    Running,
    /// No PROCMAP_QUERY or PAGEMAP_SCAN.
    Linux6_1,
    /// No MADV_POPULATE_READ or MADV_POPULATE_WRITE either.
    Linux5_10,
    /// Nothing can be learnt from `/proc`.
    NoProc,
}

pub(crate) const WITH_PROC: [Kernel; 3] = [Kernel::Running, Kernel::Linux6_1, Kernel::Linux5_10];
pub(crate) const ALL: [Kernel; 4] =
    [Kernel::Running, Kernel::Linux6_1, Kernel::Linux5_10, Kernel::NoProc];

/// A call, optionally only with this third argument, and the error that it gets.
type Refusal = (libc::c_long, Option<i32>, i32);

impl Kernel {
    /// Runs `test` on a thread of its own, since a filter cannot be taken off.
    pub(crate) fn run<T: Send>(self, test: impl FnOnce() -> T + Send) -> T {
        let no_ioctl = (libc::SYS_ioctl, None, libc::ENOTTY);
        let no_advice = |advice| (libc::SYS_madvise, Some(advice), libc::EINVAL);
        let refusals = match self {
            Self::Running => vec![],
            Self::Linux6_1 => vec![no_ioctl],
            Self::Linux5_10 => vec![
                no_ioctl,
                no_advice(libc::MADV_POPULATE_READ),
                no_advice(libc::MADV_POPULATE_WRITE),
            ],
            Self::NoProc => vec![no_ioctl, (libc::SYS_openat, None, libc::EACCES)],
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(format!("{self:?}"));
            let filtered = || {
                refusals.into_iter().for_each(refuse);
                test()
            };
            thread.spawn_scoped(scope, filtered).unwrap().join().unwrap()
        })
    }
}

fn refuse((call, argument, errno): Refusal) {
    const THIRD_ARGUMENT: u32 = if cfg!(target_endian = "big") { 36 } else { 32 };
    let step = |code: u32, k, jf| sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call.try_into().unwrap(), 3),
        step(BPF_LD | BPF_W | BPF_ABS, THIRD_ARGUMENT, 0),
        step(BPF_JMP | BPF_JEQ, argument.unwrap_or(0).cast_unsigned(), argument.is_some().into()),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(), 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: 6, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is as long as it says, and only makes calls of this thread fail.
    let set = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(set, 0);
}
