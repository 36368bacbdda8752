//! Access to the fields of a program's context.
//!
//! The verifier wants each as one instruction: the context plus a constant, at the field's own
//! width. Left to itself, LLVM narrows loads and keeps a field's address in a register.

use core::arch::asm;

/// # Safety
///
/// `context` must be the program's, with a 32-bit field at `OFFSET`.
#[inline(always)]
pub unsafe fn read<T, const OFFSET: usize>(context: *mut T) -> u32 {
    let value: u64;
    // SAFETY: by the caller's promise.
    unsafe {
        asm!("{} = *(u32 *)({} + {})", lateout(reg) value, in(reg) context, const OFFSET, options(readonly, nostack));
    }
    value as u32
}

/// # Safety
///
/// `context` must be the program's, with a pointer at `OFFSET`.
#[inline(always)]
pub unsafe fn read_pointer<T, U, const OFFSET: usize>(context: *mut T) -> *mut U {
    let value;
    // SAFETY: by the caller's promise.
    unsafe {
        asm!("{} = *(u64 *)({} + {})", lateout(reg) value, in(reg) context, const OFFSET, options(readonly, nostack));
    }
    value
}

/// # Safety
///
/// `context` must be the program's, with a writable 32-bit field at `OFFSET`.
#[inline(always)]
pub unsafe fn write<T, const OFFSET: usize>(context: *mut T, value: u32) {
    // SAFETY: by the caller's promise.
    unsafe {
        asm!("*(u32 *)({} + {}) = {}", in(reg) context, const OFFSET, in(reg) u64::from(value), options(nostack));
    }
}
