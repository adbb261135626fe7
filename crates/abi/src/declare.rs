//! Macros that declare an item and, in the same breath, what the C headers must say about it.

/// A function pointer that C may leave null.
macro_rules! slot {
    ($($argument:ty),* $(=> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}

/// The first of its arguments, so that a missing optional one falls back to the next.
#[cfg(test)]
macro_rules! first {
    ($first:expr $(, $rest:expr)*) => {
        $first
    };
}

/// Declares C structs, and `layout_facts`: C conditions that hold if the layouts are right.
///
/// `as "…"` gives the C spelling of a type or field where it differs. `[Back]` and `[Front]` mark
/// a struct to which later releases of rdma-core add fields at that end.
macro_rules! c_structs {
    ($(
        $name:ident $(as $c_name:literal)? $([$growth:ident])? {
            $($field:ident $(as $c_field:literal)?: $type:ty,)*
        }
    )*) => {
        $(
            #[doc = concat!("C's `", stringify!($name), "`.")]
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(missing_docs)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            #[allow(unsafe_code)]
            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: these structs hold only integers, raw pointers and optional
                    // function pointers, for all of which zero is a valid value.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) fn layout_facts() -> Vec<String> {
            use crate::headers::{Growth, Layout};
            [$(
                Layout {
                    name: first!($($c_name,)? concat!("struct ", stringify!($name))),
                    size: size_of::<$name>(),
                    growth: first!($(Growth::$growth,)? Growth::None),
                    fields: &[$((
                        first!($($c_field,)? stringify!($field)),
                        std::mem::offset_of!($name, $field),
                        size_of::<$type>(),
                    )),*],
                }
                .facts()
            ),*]
            .concat()
        }
    };
}

/// Declares C constants in groups of one type, and `constant_facts` to check them.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(
            #[doc = concat!("C's `", stringify!($name), "`.")]
            pub const $name: $type = $value;
        )*)*

        #[cfg(test)]
        pub(crate) fn constant_facts() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)*)*]
        }
    };
}
