//! A context: what every other object belongs to.

use std::ffi::c_uint;
use std::mem::offset_of;
use std::sync::Arc;

use pageferry_abi::{ibv_context, verbs_context};

use crate::boundary::{INVALID, Result, require};
use crate::events::Inbox;
use crate::object::Object;

pub(crate) type Context = Object<verbs_context, ContextState>;

pub(crate) struct ContextState {
    pub(super) events: Arc<Inbox<c_uint>>,
    /// The connection manager's context is not the program's to close.
    pub(super) permanent: bool,
}

/// A context as C passes it: a pointer to the last member of its struct.
#[repr(transparent)]
pub(super) struct ContextArgument(*mut ibv_context);

impl ContextArgument {
    pub(super) fn get(&self) -> Result<&Context> {
        require(!self.0.is_null(), INVALID)?;
        // SAFETY: by the C contract it came from `Context::head`, and is still open.
        Ok(unsafe { &*self.0.byte_sub(offset_of!(verbs_context, context)).cast() })
    }
}

impl Context {
    /// The pointer by which C knows it.
    pub(crate) fn head(&self) -> *mut ibv_context {
        self.as_c::<ibv_context>().wrapping_byte_add(offset_of!(verbs_context, context))
    }
}
