//! The packet path: translates at tc ingress, before conntrack, and undoes it at egress, after it.
//!
//! Needs Linux 5.10.

#![no_std]
#![no_main]
#![expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a key or a flow that is passed by value is copied to the stack, which is scarce"
)]

mod admission;
mod flows;
mod fragments;
mod glance;
mod icmp;
mod maps;
mod parse;
mod reset;
mod rewrite;
mod skb;
mod stack;
mod translate;

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use consul_redirect_ebpf::Protocol;

use crate::{
    parse::{Packet, Piece},
    rewrite::Rewrite,
    skb::Skb,
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
enum Verdict {
    /// Run the next program, for tcx and for clsact alike.
    Next = TC_ACT_UNSPEC,
    Drop = TC_ACT_SHOT,
    /// Send the packet where a redirect helper has just said.
    Redirect = TC_ACT_REDIRECT,
}

#[classifier]
fn redirect_in(ctx: TcContext) -> i32 {
    handle(Skb::new(&ctx), Direction::In).unwrap_or(Verdict::Next) as i32
}

#[classifier]
fn redirect_out(ctx: TcContext) -> i32 {
    handle(Skb::new(&ctx), Direction::Out).unwrap_or(Verdict::Next) as i32
}

/// `None` means that the packet is not ours, and that nothing in it has changed.
#[inline(always)]
fn handle(skb: Skb, direction: Direction) -> Option<Verdict> {
    // The VLAN's own interface will see a tagged packet.
    if glance::is_unrelated(skb, direction) || skb.has_vlan_tag() {
        return None;
    }
    let interface = maps::interface(skb.ifindex())?;
    let mut slots = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let packet = Packet::blank(&mut slots.0);
    packet.read_network(skb, interface.link_header.into())?;
    if !packet.fits(skb) {
        return None;
    }

    match packet.piece {
        Piece::Later => return fragments::follow(skb, packet, direction),
        // Its ID may have been another datagram's a moment ago.
        Piece::First => fragments::forget(skb, packet, direction),
        Piece::Whole => {}
    }
    match packet.protocol() {
        Protocol::TCP | Protocol::UDP => {}
        Protocol::ICMP | Protocol::ICMPV6 => return icmp::translate(skb, packet, direction),
        _ => return None,
    }
    packet.read_ports(skb)?;
    let ports = maps::ports()?;
    let may_be_call = ports.contains(packet.destination.port);
    if !may_be_call && !ports.contains(packet.source.port) {
        return None;
    }
    packet.read_transport(skb)?;

    let rewrite = Rewrite::keeping(packet, &mut slots.1);
    match direction {
        Direction::In if may_be_call => translate::arriving(skb, interface, packet, rewrite)?,
        Direction::In => translate::reply_within_node(interface, packet, rewrite)?,
        Direction::Out => translate::leaving(skb, interface, packet, rewrite)?,
    }
    // We may meet it again: on a second uplink, or while both tcx and clsact are attached. It would
    // then look like a direct call, or like a bystander's datagram.
    skb.mark_translated();
    if packet.piece == Piece::First {
        fragments::remember(skb, packet, direction, rewrite);
    }
    Some(rewrite.apply(skb, packet))
}
