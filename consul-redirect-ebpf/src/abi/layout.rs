//! Compile-time checks of a pinned type's bytes.

/// An integer, an array of pinned values, or a struct that has passed [`layout!`]. So it has no
/// padding, and any bytes are a valid value. `sys` relies on both: add no other implementation.
pub(crate) trait Pinned: Copy + 'static {}

impl Pinned for u8 {}
impl Pinned for u16 {}
impl Pinned for u32 {}
impl Pinned for u64 {}
impl<T: Pinned, const N: usize> Pinned for [T; N] {}

/// The size of a field. Does not compile for an enum, a `bool` or a pointer.
pub(super) const fn field_size<T, F: Pinned>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// States a type's size, and the offset of each field: `layout!(Pair = 8 { left: 0, right: 4 })`.
///
/// The build fails unless the fields are at those offsets, are all [`Pinned`], and fill the type.
macro_rules! layout {
    ($name:ident = $size:literal { $($field:tt: $offset:literal),+ $(,)? }) => {
        const _: () = {
            assert!(size_of::<$name>() == $size);
            let mut end = 0;
            $(
                assert!(core::mem::offset_of!($name, $field) == $offset);
                assert!(end == $offset, "a gap comes before this field");
                end += $crate::abi::layout::field_size(|value: &$name| &value.$field);
            )+
            assert!(end == $size, "a gap follows the last field");
        };

        impl $crate::abi::layout::Pinned for $name {}
    };
}

pub(super) use layout;
