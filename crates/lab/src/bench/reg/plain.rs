//! The baseline: libibverbs and malloc, called as any C program does.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyhow::Context;
use pageferry_abi::{LibVerbs, ibv_context, ibv_mr, ibv_pd};
use pageferry_verbs::Access;
use pageferry_verbs::memory::Memory;

/// A domain on which no queue pair is ever made, so that the device never touches a region.
pub(super) struct Domain {
    lib: &'static LibVerbs,
    context: NonNull<ibv_context>,
    pd: NonNull<ibv_pd>,
}

/// Released, and its buffer freed, on drop.
pub(super) struct Region<'a> {
    domain: &'a Domain,
    mr: NonNull<ibv_mr>,
    _buffer: Vec<u8>,
}

fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

impl Domain {
    pub(super) fn open(name: &str) -> anyhow::Result<Self> {
        let lib = LibVerbs::get()?;
        // SAFETY: the list ends in null, and its devices are valid until it is freed.
        unsafe {
            let list = created((lib.ibv_get_device_list)(ptr::null_mut()))?.as_ptr();
            let context = ((0..).map(|index| *list.add(index)).take_while(|d| !d.is_null()))
                .find(|&device| {
                    CStr::from_ptr((*device).name.as_ptr()).to_bytes() == name.as_bytes()
                })
                .map(|device| created((lib.ibv_open_device)(device)));
            (lib.ibv_free_device_list)(list);
            let context = context.with_context(|| format!("{name} has disappeared"))??;
            Ok(Self { lib, context, pd: created((lib.ibv_alloc_pd)(context.as_ptr()))? })
        }
    }

    /// Registers `memory`, or if there is none, `len` new bytes.
    pub(super) fn register(
        &self,
        memory: Option<&Arc<Memory>>,
        len: usize,
        access: Access,
    ) -> io::Result<Region<'_>> {
        // A vector's room comes straight from malloc, untouched.
        let mut buffer = Vec::<u8>::with_capacity(if memory.is_some() { 0 } else { len });
        let (start, len) = match memory {
            Some(memory) => (memory.start().0 as *mut c_void, memory.len()),
            None => (buffer.as_mut_ptr().cast(), len),
        };
        let register = self.lib.ibv_reg_mr_iova2;
        // SAFETY: the domain is allocated, and pinning changes no byte.
        let mr = created(unsafe {
            register(self.pd.as_ptr(), start, len, start as u64, access.bits())
        })?;
        Ok(Region { domain: self, mr, _buffer: buffer })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its regions borrowed it, so they are gone.
        unsafe {
            (self.lib.ibv_dealloc_pd)(self.pd.as_ptr());
            (self.lib.ibv_close_device)(self.context.as_ptr());
        }
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        // SAFETY: the region is registered, and this is its last use.
        unsafe { (self.domain.lib.ibv_dereg_mr)(self.mr.as_ptr()) };
    }
}
