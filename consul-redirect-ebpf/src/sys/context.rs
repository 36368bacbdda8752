//! Loads and stores that must each be one instruction.
//!
//! The verifier wants a field of a program's context read as the context plus a constant, at the
//! field's own width. Left to itself, LLVM narrows loads and keeps a field's address in a register.
//! A field of a packet may be unaligned, and LLVM would read it a byte at a time.

use core::{arch::asm, hint::assert_unchecked};

macro_rules! read {
    ($name:ident, $integer:ident) => {
        /// # Safety
        ///
        /// The program must be allowed to read an integer of this width at `base + OFFSET`.
        #[inline(always)]
        pub(super) unsafe fn $name<T, const OFFSET: usize>(base: *const T) -> $integer {
            let value: u64;
            // SAFETY: by the caller's promise. A load clears the rest of its register, and saying
            // so spares the shifts that would clear it again.
            unsafe {
                asm!(
                    concat!("{} = *(", stringify!($integer), " *)({} + {})"),
                    lateout(reg) value, in(reg) base, const OFFSET, options(readonly, nostack),
                );
                assert_unchecked(value <= $integer::MAX.into());
            }
            value as $integer
        }
    };
}

read!(read_u8, u8);
read!(read_u16, u16);
read!(read_u32, u32);

/// # Safety
///
/// `context` must be the program's, with a pointer at `OFFSET`.
#[inline(always)]
pub(super) unsafe fn read_pointer<T, U, const OFFSET: usize>(context: *mut T) -> *mut U {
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
pub(super) unsafe fn write_u32<T, const OFFSET: usize>(context: *mut T, value: u32) {
    // SAFETY: by the caller's promise.
    unsafe {
        asm!("*(u32 *)({} + {}) = {}", in(reg) context, const OFFSET, in(reg) u64::from(value), options(nostack));
    }
}
