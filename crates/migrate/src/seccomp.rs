//! What a VMM's seccomp filters must allow for a migration on the soft device.
//!
//! Allow both lists on each thread that calls the engine. The engine's own threads inherit the
//! filter of the thread that starts them, and [`set_thread_hook`] can add another. A NIC needs the
//! calls of rdma-core too, and [`file`](crate::file) those that make files.

use libc::c_long;
use linux_raw_sys::general::{PROCFS_IOCTL_MAGIC, pm_scan_arg, procmap_query};
use linux_raw_sys::ioctl;
pub use pageferry_verbs::memory::set_thread_hook;
use rustix::ioctl::opcode;

/// The system calls of the engine, the soft device and the trackers, with those that the standard
/// library and the C library make for their threads and their memory.
pub const SYSTEM_CALLS: &[c_long] = &[
    // Sockets, and waiting for them.
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_eventfd2,
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_listen,
    libc::SYS_ppoll,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_socket,
    // Lending pages to a socket, in clear text. If `pipe2` fails, they are copied.
    libc::SYS_pipe2,
    libc::SYS_splice,
    libc::SYS_vmsplice,
    libc::SYS_writev,
    // Descriptors; and reading the key file, `/proc`, `/sys` and the files behind guest memory.
    libc::SYS_close,
    libc::SYS_fcntl,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_getcwd,
    libc::SYS_getdents64,
    libc::SYS_ioctl,
    libc::SYS_lseek,
    libc::SYS_newfstatat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_pread64,
    libc::SYS_read,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
    libc::SYS_readlinkat,
    libc::SYS_statx,
    libc::SYS_write,
    // Memory.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_memfd_create,
    libc::SYS_mincore,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_msync,
    libc::SYS_munmap,
    libc::SYS_userfaultfd,
    // Threads, and the limits on them.
    libc::SYS_clone,
    libc::SYS_clone3,
    libc::SYS_exit,
    libc::SYS_futex,
    libc::SYS_gettid,
    libc::SYS_getuid,
    libc::SYS_prctl,
    libc::SYS_prlimit64,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    // The engine's threads start each other, so a hook applies its filter under that same filter.
    libc::SYS_seccomp,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    libc::SYS_sysinfo,
    // Time and randomness.
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
];

/// The requests of `ioctl`, for a filter that looks at its second argument.
pub const IOCTLS: &[u32] = &[
    ioctl::FIONBIO,
    // PAGEMAP_SCAN and PROCMAP_QUERY.
    opcode::read_write::<pm_scan_arg>(PROCFS_IOCTL_MAGIC, 16),
    opcode::read_write::<procmap_query>(PROCFS_IOCTL_MAGIC, 17),
    // For `UserfaultTracker`.
    ioctl::UFFDIO_API,
    ioctl::UFFDIO_REGISTER,
    ioctl::UFFDIO_WRITEPROTECT,
    // For `KvmTracker`: KVM_GET_DIRTY_LOG and KVM_SET_USER_MEMORY_REGION.
    #[cfg(feature = "kvm")]
    opcode::write::<kvm_bindings::kvm_dirty_log>(KVMIO, 0x42),
    #[cfg(feature = "kvm")]
    opcode::write::<kvm_bindings::kvm_userspace_memory_region>(KVMIO, 0x46),
];

#[cfg(feature = "kvm")]
const KVMIO: u8 = 0xae;
