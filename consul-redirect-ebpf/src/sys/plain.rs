//! The types that may be treated as bytes.

use network_types::{
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};

use crate::abi::layout::Pinned;

/// Plain data, which can be read from a packet or a map, and written to one.
///
/// # Safety
///
/// The type must have no padding, and any bytes must be a valid value of it.
pub unsafe trait Plain: Copy + 'static {}

/// A header on a word boundary, so that its addresses are read a word at a time.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct Aligned<T>(pub T);

// SAFETY: `layout!` has checked both conditions.
unsafe impl<T: Pinned> Plain for T {}

macro_rules! headers {
    ($($header:ty = $size:literal,)*) => {$(
        const _: () = assert!(size_of::<$header>() == $size);

        // SAFETY: the header is made of bytes, and is no larger here than on the wire.
        unsafe impl Plain for $header {}
    )*};
}

headers! {
    Aligned<Ipv4Hdr> = 20,
    Aligned<Ipv6Hdr> = 40,
    Aligned<TcpHdr> = 20,
    UdpHdr = 8,
    Icmpv4Hdr = 8,
}
