//! The packet path: DNAT at tc ingress, before netfilter, and reverse NAT at tc egress, after it.
//!
//! ```text
//! prefilter ─► parse ─┬─► nat ─────────┬─► rewrite ─► deliver
//!                     │   ├ admission  │
//!                     │   └ conntrack  │
//!                     ├─► fragments ───┘
//!                     └─► icmp
//! ```
//!
//! The `#[inline]` attributes are deliberate: they decide which locals share a stack frame. See
//! [`consul_redirect_ebpf::sys::stack`].
//!
//! Needs Linux 5.10.

#![no_std]
#![no_main]
#![forbid(unsafe_code)]
#![expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a key or an entry that is passed by value is copied to the stack, which is scarce"
)]

mod admission;
mod conntrack;
mod deliver;
mod fragments;
mod icmp;
mod maps;
mod nat;
mod parse;
mod prefilter;
mod reset;
mod rewrite;

use core::mem::MaybeUninit;

use aya_ebpf::{macros::classifier, programs::TcContext};
use consul_redirect_ebpf::{
    Outcome, Protocol, frontends,
    sys::{
        map::{self, Replaced as _},
        skb::{Skb, Untouched, Verdict},
        stack,
    },
};

use crate::{
    maps::{INTERFACES, PORTS},
    nat::Translated,
    parse::{Fragment, Packet},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Ingress,
    Egress,
}

#[classifier]
fn redirect_in(ctx: TcContext) -> i32 {
    handle(Untouched::new(ctx), Direction::Ingress).unwrap_or(Verdict::Next) as i32
}

#[classifier]
fn redirect_out(ctx: TcContext) -> i32 {
    handle(Untouched::new(ctx), Direction::Egress).unwrap_or(Verdict::Next) as i32
}

/// Never attached. `doctor` runs it with `BPF_PROG_TEST_RUN`, to put a test packet on the ingress of
/// the interface that the context names. Returns 0, or a negative errno.
#[classifier]
fn inject(ctx: TcContext) -> i32 {
    Untouched::new(ctx).into_skb().clone_to_ingress()
}

/// `None` means that the packet is not ours, and that nothing in it has changed.
#[inline(always)]
fn handle(untouched: Untouched, direction: Direction) -> Option<Verdict> {
    if prefilter::is_unrelated(&untouched, direction) {
        return None;
    }
    let skb = untouched.into_skb();
    // The VLAN's own interface will see a tagged packet.
    if skb.has_vlan_tag() {
        return None;
    }
    translate(skb, direction)
}

#[inline(always)]
fn translate(skb: Skb, direction: Direction) -> Option<Verdict> {
    let interface = INTERFACES.value(&skb.ifindex())?;
    let packet = &mut Packet::blank();
    packet.read_network(skb, interface.link_header.into())?;
    if !packet.fits(skb) {
        return None;
    }

    let mut slot = MaybeUninit::uninit();
    match packet.fragment {
        Fragment::Later => {
            let rewrite = stack::zeroed(&mut slot);
            fragments::recall(skb, packet, direction, rewrite)?;
            return Some(deliver::apply(skb, packet, rewrite).unwrap_or(Verdict::Drop));
        }
        // Its ID may have been another datagram's a moment ago.
        Fragment::First => fragments::forget(skb, packet, direction),
        Fragment::Whole => {}
    }
    match packet.protocol() {
        Protocol::TCP | Protocol::UDP => {}
        Protocol::ICMP | Protocol::ICMPV6 => return icmp::translate(skb, packet, direction),
        _ => return None,
    }
    packet.read_ports(skb)?;
    let ports = map::only_value(&PORTS)?;
    let may_be_call = ports.contains(packet.destination.port);
    if !may_be_call && !ports.contains(packet.source.port) {
        return None;
    }
    packet.read_transport(skb)?;

    // Zero is `Exit::STACK`, so this begins as the rewrite that changes nothing.
    let rewrite = stack::zeroed(&mut slot);
    rewrite::keep_endpoints(rewrite, packet);
    let translated = match direction {
        Direction::Ingress if may_be_call => nat::ingress(skb, interface, packet, rewrite)?,
        Direction::Ingress => {
            nat::reverse_nat_within_node(interface, packet, rewrite)?;
            Translated::Tracked
        }
        Direction::Egress => nat::egress(skb, interface, packet, rewrite)?,
    };
    // We may meet it again: on a second uplink, or while both tcx and clsact are attached. It would
    // then look like a direct call, or like a masqueraded pod's datagram.
    skb.mark_translated();
    if packet.fragment == Fragment::First {
        fragments::remember(skb, packet, direction, rewrite);
    }
    let verdict = deliver::apply(skb, packet, rewrite);
    if let Translated::Call(outcome) = translated {
        let outcome = verdict.map_or(Outcome::Failed, |_| outcome);
        frontends::count(&packet.destination, outcome);
    }
    Some(verdict.unwrap_or(Verdict::Drop))
}
