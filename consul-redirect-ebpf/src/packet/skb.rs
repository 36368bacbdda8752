//! The kernel's helpers for one packet, as safe methods.

use core::{
    mem::{MaybeUninit, offset_of},
    ptr,
};

use aya_ebpf::{
    bindings::__sk_buff,
    helpers::{
        bpf_l3_csum_replace, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh,
        bpf_redirect_peer, bpf_skb_change_type, bpf_skb_load_bytes, bpf_skb_store_bytes,
    },
    programs::TcContext,
};
use consul_redirect_ebpf::context;

use crate::Verdict;

/// A bit of `tc_index`, which stays with a packet from one interface to the next. Qdiscs that read
/// that field use its low bits.
const TRANSLATED: u32 = 1 << 15;

/// What replacing `old` with `new` adds to a checksum.
#[inline(always)]
pub fn checksum_change(old: &[u32; 4], new: &[u32; 4]) -> u32 {
    let sum: u64 = (0..4)
        .map(|word| u64::from(!old[word]) + u64::from(new[word]))
        .sum();
    let fold = |sum: u64| (sum & u64::from(u32::MAX)) + (sum >> 32);
    fold(fold(sum)) as u32
}

/// The first `N` bytes of a packet, in place. A helper that writes to the packet may move them.
#[derive(Clone, Copy)]
pub struct Head<const N: usize>(*const u8);

impl<const N: usize> Head<N> {
    /// `T` must be an integer, and `offset` a constant.
    #[inline(always)]
    pub fn get<T: Copy>(self, offset: usize) -> T {
        assert!(offset + size_of::<T>() <= N);
        // SAFETY: the bytes are in the packet. The verifier checks that, and that the CPU can read
        // them at this alignment.
        unsafe { self.0.add(offset).cast::<T>().read_volatile() }
    }
}

/// The packet that the program was called with. The helpers check all offsets against it.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

macro_rules! field {
    ($skb:ident.$field:ident) => {
        // SAFETY: this is the program's context, and the offset is a field's.
        unsafe { context::read::<_, { offset_of!(__sk_buff, $field) }>($skb.0) }
    };
}

#[inline(always)]
fn succeeded(result: i64) -> Option<()> {
    (result == 0).then_some(())
}

impl Skb {
    #[inline(always)]
    pub fn new(ctx: &TcContext) -> Self {
        Self(ctx.skb.skb)
    }

    #[inline(always)]
    pub fn context(self) -> *mut __sk_buff {
        self.0
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        field!(self.len)
    }

    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        field!(self.ifindex)
    }

    /// In network byte order.
    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        field!(self.protocol) as u16
    }

    #[inline(always)]
    pub fn has_vlan_tag(self) -> bool {
        const VLAN_ID: u32 = 0xfff;
        field!(self.vlan_present) != 0 && field!(self.vlan_tci) & VLAN_ID != 0
    }

    /// Whether this stands for several packets, to be cut up later.
    #[inline(always)]
    pub fn is_aggregate(self) -> bool {
        field!(self.gso_size) != 0
    }

    /// Whether a socket of the node sent it, and it has arrived on no interface since.
    #[inline(always)]
    pub fn is_from_node(self) -> bool {
        field!(self.ingress_ifindex) == 0
    }

    #[inline(always)]
    pub fn is_marked_translated(self) -> bool {
        field!(self.tc_index) & TRANSLATED != 0
    }

    #[inline(always)]
    pub fn mark_translated(self) {
        let marked = field!(self.tc_index) | TRANSLATED;
        // SAFETY: as for reading, and a classifier may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(marked) }
    }

    /// `None` if the packet is shorter, or those bytes are not in one piece.
    #[inline(always)]
    pub fn head<const N: usize>(self) -> Option<Head<N>> {
        // SAFETY: the context is valid. The reads are not volatile, or the compiler would widen
        // them with shifts, which the verifier forbids on packet pointers.
        let (start, end) = unsafe { ((*self.0).data as usize, (*self.0).data_end as usize) };
        (start + N <= end).then_some(Head(start as *const u8))
    }

    /// `T` must be a header or an integer: any bytes must be a valid `T`.
    #[inline(always)]
    pub fn load<T: Copy>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let size = size_of::<T>() as u32;
        // SAFETY: the helper fills all `size` bytes when it succeeds.
        unsafe {
            succeeded(bpf_skb_load_bytes(
                self.0.cast(),
                offset,
                value.as_mut_ptr().cast(),
                size,
            ))?;
            Some(value.assume_init())
        }
    }

    #[inline(always)]
    pub fn store<T: Copy>(self, offset: u32, value: &T, flags: u32) -> Option<()> {
        let (bytes, size) = (ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: `bytes` has `size` bytes.
        succeeded(unsafe { bpf_skb_store_bytes(self.0, offset, bytes, size, flags.into()) })
    }

    /// Adds `change` to the checksum of an IPv4 header.
    #[inline(always)]
    pub fn mend_ip_checksum(self, offset: u32, change: u32) -> Option<()> {
        // SAFETY: the helper takes the context and integers.
        succeeded(unsafe { bpf_l3_csum_replace(self.0, offset, 0, change.into(), 0) })
    }

    /// Adds `change` to a TCP, UDP or ICMP checksum, as far as no offload will.
    #[inline(always)]
    pub fn mend_transport_checksum(self, offset: u32, change: u32, flags: u32) -> Option<()> {
        // SAFETY: the helper takes the context and integers.
        succeeded(unsafe { bpf_l4_csum_replace(self.0, offset, 0, change.into(), flags.into()) })
    }

    /// Sends the packet out of the interface that it arrived on.
    #[inline(always)]
    pub fn send_back(self) -> Verdict {
        // SAFETY: the helper takes integers.
        unsafe { bpf_redirect(self.ifindex(), 0) };
        Verdict::Redirect
    }

    /// Sends the packet out of `ifindex`, with the link header that the kernel resolves.
    #[inline(always)]
    pub fn send_to_neighbour(self, ifindex: u32) -> Verdict {
        const PACKET_HOST: u32 = 0;
        // SAFETY: the helpers take the context, integers and an optional next hop.
        unsafe {
            // A bridge port sees frames for the bridge as another host's, and `lo` would drop them.
            bpf_skb_change_type(self.0, PACKET_HOST);
            bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0);
        }
        Verdict::Redirect
    }

    /// Hands the packet to the far end of a veth, whatever its size.
    #[inline(always)]
    pub fn send_to_peer(self, veth: u32) -> Verdict {
        // SAFETY: the helper takes integers.
        unsafe { bpf_redirect_peer(veth, 0) };
        Verdict::Redirect
    }
}
