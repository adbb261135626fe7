//! Objects that C sees as its own structs, with our state behind them.

use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::lock_api::RawMutex as _;
use parking_lot::{Mutex, RawMutex};

use crate::boundary::{Errno, INVALID, Result, require};

/// The struct `C`, followed by our state. It always lives in an `Arc`, of which the program holds
/// one count and each object that depends on it another.
#[derive(derive_more::Deref)]
#[repr(C)]
pub(crate) struct Object<C, State> {
    c: UnsafeCell<C>,
    #[deref]
    state: State,
}

// SAFETY: the pointers in `C` belong to no thread.
unsafe impl<C, State: Send> Send for Object<C, State> {}
// SAFETY: by the C contract, no call that changes a field runs beside one that uses it.
unsafe impl<C, State: Sync> Sync for Object<C, State> {}

impl<C, State> Object<C, State> {
    pub(crate) fn new(c: C, state: State) -> Arc<Self> {
        Arc::new(Self { c: UnsafeCell::new(c), state })
    }

    /// The object behind a pointer found in a C struct.
    ///
    /// # Safety
    /// `pointer` is null, or came from [`as_c`](Self::as_c) of an object that lives for `'a`.
    pub(crate) unsafe fn from_c<'a, Head>(pointer: *mut Head) -> Option<&'a Self> {
        // SAFETY: the caller's promise, and `c` comes first.
        unsafe { pointer.cast::<Self>().as_ref() }
    }

    /// A pointer to `C`, or to the struct that `C` begins with.
    pub(crate) fn as_c<Head>(&self) -> *mut Head {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// Gives this count to the program, which returns it as an [`Owned`].
    pub(crate) fn publish<Head>(self: Arc<Self>) -> *mut Head {
        Arc::into_raw(self).cast_mut().cast()
    }

    /// Another count, which keeps the object alive and busy.
    pub(crate) fn share(&self) -> Arc<Self> {
        // SAFETY: `new` is the only constructor, so `self` is in a live `Arc`.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }

    /// Copies something out of the C struct.
    pub(crate) fn get<T: Copy>(&self, field: impl FnOnce(&C) -> T) -> T {
        // SAFETY: see `Sync`; the reference ends with the closure, which only reads fields.
        field(unsafe { &*self.c.get() })
    }

    /// Changes the C struct.
    pub(crate) fn set(&self, change: impl FnOnce(&mut C)) {
        // SAFETY: see `Sync`; the reference ends with the closure, which only assigns fields.
        change(unsafe { &mut *self.c.get() });
    }
}

/// The program's count of an object, which it passes to the call that destroys it.
#[repr(transparent)]
pub(crate) struct Owned<T>(Option<NonNull<T>>);

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null or came from [`Object::publish`], and the program is done with it.
    pub(crate) unsafe fn from_c<Head>(pointer: *mut Head) -> Self {
        Self(NonNull::new(pointer.cast()))
    }

    /// Takes the count back.
    pub(crate) fn take(self) -> Result<Arc<T>> {
        // SAFETY: by the C contract it came from `publish`, and is given up only once.
        Ok(unsafe { Arc::from_raw(self.0.ok_or(INVALID)?.as_ptr()) })
    }

    /// Takes the count back, unless another object depends on this one.
    pub(crate) fn take_if_unused(self) -> Result<Arc<T>> {
        let object = std::mem::ManuallyDrop::new(self.take()?);
        require(Arc::strong_count(&object) == 1, Errno(libc::EBUSY))?;
        Ok(std::mem::ManuallyDrop::into_inner(object))
    }
}

/// State that one thread has to itself across several calls from C.
pub(crate) struct Turn<T> {
    holder: RawMutex,
    pub(crate) value: Mutex<T>,
}

impl<T: Default> Default for Turn<T> {
    fn default() -> Self {
        Self { holder: RawMutex::INIT, value: Mutex::default() }
    }
}

impl<T> Turn<T> {
    pub(crate) fn begin(&self) {
        self.holder.lock();
    }

    /// # Safety
    /// It follows this thread's [`begin`](Self::begin).
    pub(crate) unsafe fn end(&self) {
        // SAFETY: `begin` locked it.
        unsafe { self.holder.unlock() };
    }
}
