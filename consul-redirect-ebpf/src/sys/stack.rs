//! Keeps stack frames small, and quick to fill.
//!
//! Linux 6.1 allows 512 bytes for a whole chain of calls, and rounds each frame up to 32. So a large
//! local gets a leaf function of its own, and structs are copied with [`copy`].

use core::{arch::asm, mem::MaybeUninit, ptr};

use super::{plain::Plain, volatile::ReadOnly};

/// Like `*to = *from`, for which the compiler would load every field and spill each to 8 bytes.
#[inline(always)]
pub fn copy<'a, T: Plain>(to: &mut T, from: impl Into<ReadOnly<'a, T>>) {
    let (to, from) = (ptr::from_mut(to).cast::<u32>(), from.into());
    for index in 0..size_of::<T>() / 4 {
        // SAFETY: this is a whole word of a plain `T`. `word` checks that `T` is aligned for it.
        unsafe { to.add(index).write_volatile(from.word(index)) };
    }
}

/// Fills `slot` with zeros a word at a time, where the compiler would call a `memset` that loops
/// over bytes.
#[inline(always)]
pub fn zeroed<T: Plain>(slot: &mut MaybeUninit<T>) -> &mut T {
    const { assert!(align_of::<T>() >= 8) };
    for index in 0..size_of::<T>() / 8 {
        // SAFETY: this is a whole, aligned word of the slot.
        unsafe { slot.as_mut_ptr().cast::<u64>().add(index).write_volatile(0) };
    }
    // SAFETY: every byte is written, and any bytes are a plain `T`.
    unsafe { slot.assume_init_mut() }
}

/// A zero that the compiler cannot see. It keeps that `memset` out of a struct that is not plain.
#[inline(always)]
pub fn opaque_zero() -> u32 {
    let zero: u64;
    // SAFETY: this only sets a register.
    unsafe { asm!("{} = 0", out(reg) zero, options(pure, nomem, nostack)) };
    zero as u32
}
