//! Programs that load libibverbs or librdmacm by themselves, and libraries that skip our device.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use crate::boundary::complain_once;

/// `dlsym` on a library's own handle would pass us by. So a program that opens one of the two gets
/// the handle of the whole process, in which we come before the real library.
#[cfg(target_arch = "x86_64")]
mod dlopen {
    use std::ffi::{CStr, c_char, c_int, c_void};
    use std::ptr;

    type Open = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

    /// It jumps and does not call, since the loader searches by the caller's `RUNPATH`, and knows
    /// the caller by the return address.
    #[unsafe(naked)]
    #[unsafe(no_mangle)]
    unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
        // The third push aligns the stack for the call.
        std::arch::naked_asm!(
            "push rdi", "push rsi", "push rsi", "call {choose}", "pop rsi", "pop rsi", "pop rdi", "jmp rax",
            choose = sym choose,
        )
    }

    unsafe extern "C" fn choose(path: *const c_char) -> Open {
        // SAFETY: by the contract of `dlopen` it is null or a C string.
        let path = if path.is_null() { c"" } else { unsafe { CStr::from_ptr(path) } };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let is_replaced = name.starts_with(b"libibverbs.so") || name.starts_with(b"librdmacm.so");
        if is_replaced { open_replaced } else { real() }
    }

    /// Not kept: a lock around it could deadlock with the loader's.
    fn real() -> Open {
        // SAFETY: the C library, which we need and which so comes after us, has this function.
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr())) }
    }

    unsafe extern "C" fn open_replaced(path: *const c_char, flags: c_int) -> *mut c_void {
        // SAFETY: the arguments are the program's own. The real library is never closed.
        unsafe {
            let library = real()(path, flags | libc::RTLD_GLOBAL);
            if library.is_null() { library } else { real()(stand_in(), flags) }
        }
    }

    /// The name of what is opened in the real library's place; null for the whole process.
    ///
    /// A program may export wrappers under the verbs' own names, as the crate `sideway` does with
    /// `-rdynamic`. In the whole process they would find themselves, so it gets this library alone.
    fn stand_in() -> *const c_char {
        let file_of = |address: *const c_void| {
            // SAFETY: zeros are a valid `Dl_info`, and `dladdr` takes any address.
            unsafe {
                let mut file: libc::Dl_info = std::mem::zeroed();
                libc::dladdr(address, &raw mut file);
                file
            }
        };
        // SAFETY: it takes any number.
        let program = file_of(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void).dli_fbase;
        let has_wrappers = [c"ibv_get_device_list", c"rdma_create_id"].iter().any(|name| {
            // SAFETY: the name is a C string.
            file_of(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).dli_fbase == program
        });
        if has_wrappers { file_of(stand_in as *const c_void).dli_fname } else { ptr::null() }
    }
}

/// Speaks for UCX, which drops our device from the list without a word and goes on over TCP.
pub(crate) fn note_ucx() {
    unsafe extern "C" fn is_ucx(info: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes the description of a loaded file, whose name is a C string.
        let path = unsafe { CStr::from_ptr((*info).dlpi_name) };
        path.to_string_lossy().contains("/libuct_ib.so").into()
    }
    // SAFETY: the function takes no data.
    if unsafe { libc::dl_iterate_phdr(Some(is_ucx), ptr::null_mut()) } != 0 {
        complain_once(
            "UCX",
            "UCX will use its other transports: it skips iWARP devices, and any that has no entry \
             in /dev/infiniband",
        );
    }
}
