//! Keeps stack frames small.
//!
//! Linux 6.1 allows 512 bytes for a whole chain of calls, and rounds each frame up to 32. So a large
//! local gets a leaf function of its own, and structs are copied with [`copy`].

use core::ptr;

/// Like `*to = *from`, for which the compiler would load every field and spill each to 8 bytes.
/// `T` must have no padding.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() >= 4) };
    let (to, from) = (
        ptr::from_mut(to).cast::<u32>(),
        ptr::from_ref(from).cast::<u32>(),
    );
    for word in 0..size_of::<T>() / 4 {
        // SAFETY: both are whole, aligned words of a `T`.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}
