//! Keeps stack frames small, and quick to fill.
//!
//! Linux 6.1 allows 512 bytes for a whole chain of calls, and rounds each frame up to 32. So a large
//! local gets a leaf function of its own, and structs are copied with [`copy`].

use core::{mem::MaybeUninit, ptr};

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

/// Fills `slot` with zeros a word at a time, where the compiler would call a `memset` that loops
/// over bytes.
///
/// # Safety
///
/// All zeros must be a valid `T`.
#[inline(always)]
pub unsafe fn zeroed<T>(slot: &mut MaybeUninit<T>) -> &mut T {
    const { assert!(align_of::<T>() >= 4) };
    for word in 0..size_of::<T>() / 4 {
        // SAFETY: this is a whole, aligned word of the slot.
        unsafe { slot.as_mut_ptr().cast::<u32>().add(word).write_volatile(0) };
    }
    // SAFETY: every byte is zero, which the caller vouches for.
    unsafe { slot.assume_init_mut() }
}
