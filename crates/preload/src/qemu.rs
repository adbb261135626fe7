//! Reads two of QEMU's own figures. A QEMU that can load modules, as those of the distributions can,
//! exports its functions; these three have kept their meaning from 7.2 to 11.1.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use pageferry_verbs::QemuGauges;

struct Functions {
    migrate_get_current: unsafe extern "C" fn() -> *mut c_void,
    /// It gives `u64::MAX` for a property that is not there.
    object_property_get_uint:
        unsafe extern "C" fn(*mut c_void, *const c_char, *mut *mut c_void) -> u64,
    ram_bytes_remaining: unsafe extern "C" fn() -> u64,
}

/// # Safety
/// `F` is the type of the function `name`, if the program has one.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the address is that of a function, whose type the caller has promised.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// Whether the program is a QEMU that exports its functions.
pub(crate) fn is_here() -> bool {
    // SAFETY: a pointer can hold any address.
    unsafe { find::<*mut c_void>(c"migrate_get_current") }.is_some()
}

/// For QEMU's migration thread, which keeps the state behind these figures alive.
pub(crate) fn gauges() -> Option<QemuGauges> {
    // SAFETY: the types are those of QEMU's headers, and no other program exports all three names.
    static FUNCTIONS: LazyLock<Option<Functions>> = LazyLock::new(|| unsafe {
        Some(Functions {
            migrate_get_current: find(c"migrate_get_current")?,
            object_property_get_uint: find(c"object_property_get_uint")?,
            ram_bytes_remaining: find(c"ram_bytes_remaining")?,
        })
    });
    let qemu = FUNCTIONS.as_ref()?;
    let parameter = |name: &CStr| {
        // SAFETY: the migration object exists while its thread runs. Its table of properties never
        // changes, the getter only loads an integer, and a null error pointer drops any error.
        let value = unsafe {
            (qemu.object_property_get_uint)(
                (qemu.migrate_get_current)(),
                name.as_ptr(),
                ptr::null_mut(),
            )
        };
        Some(value).filter(|&value| value != u64::MAX)
    };
    Some(QemuGauges {
        downtime_limit: Duration::from_millis(parameter(c"x-downtime-limit")?),
        // SAFETY: it loads a count from state that is freed only after the migration thread has ended.
        remaining_bytes: unsafe { (qemu.ram_bytes_remaining)() },
        switchover_rate: parameter(c"avail-switchover-bandwidth").unwrap_or(0),
    })
}
