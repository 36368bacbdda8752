//! Which packets from outside the node are calls that a frontend accepts.
//!
//! A call must come from an `allowFrom` range, and pass a reverse-path check. It must also get on
//! with MASQUERADE, by which a pod's packet from port 8301 can leave as `node:8301`: a frontend.
//! Netfilter then expects what comes back at that address. So each such peer is noted on the way out.
//!
//! | Who was masqueraded | What comes back |
//! |---|---|
//! | Another pod | Is a reply, and is left to netfilter, which takes it to that pod |
//! | The agent | Is translated, and handed to the agent past netfilter |
//!
//! The agent is masqueraded when it gossips, and when it speaks first after conntrack was flushed. If
//! netfilter saw the translated packet, it would take it for a second flow and change its port. If
//! it were left the packet untranslated, the next flush would lose it.

use aya_ebpf::btf_maps::lpm_trie::Key;
use consul_redirect_ebpf::{
    AllowedKey, FrontendValue, MasqueradedPeer, Outcome, PodAddressKey, Role, Tuple, frontends,
    sys::{
        map::InPlace as _,
        skb::{Mark, Skb},
        stack::copy,
        time::{SECOND, now},
    },
};

use crate::{
    conntrack,
    hook::Hook,
    maps::{self, ALLOWED, MASQUERADED_PEERS},
    parse::Packet,
};

/// No longer than netfilter keeps an unanswered UDP flow, since it is netfilter that we defer to.
const PEER_LIFETIME: u64 = 30 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Masqueraded {
    Nobody,
    Agent,
    AnotherPod,
}

/// After MASQUERADE, nothing else tells an agent's datagram from another pod's.
#[inline(never)]
pub(crate) fn mark_agents_datagram(hook: &Hook, packet: &Packet) {
    if !packet.is_tcp() && hook.role().is_pod() && frontends::is_agents(hook.ifindex) {
        hook.skb.set_mark(Mark::FromAgent);
    }
}

/// Notes the destination of a packet that leaves the node untranslated, if it is from a frontend.
#[inline(always)]
pub(crate) fn note_masqueraded_peer(hook: &Hook, packet: &Packet) {
    if packet.is_tcp() {
        note_connection(packet);
    } else {
        note_datagram(hook.skb, packet);
    }
}

#[inline(never)]
fn note_datagram(skb: Skb, packet: &Packet) {
    if let Some(value) = frontends::find(&packet.source) {
        let mut tuple = Tuple::default();
        copy(&mut tuple.caller, &packet.destination);
        copy(&mut tuple.peer, &packet.source);
        let peer = MasqueradedPeer {
            backend: value.backend.endpoint,
            is_agents: skb.has_mark(Mark::FromAgent).into(),
            time: now(),
        };
        let _ = MASQUERADED_PEERS.insert(&tuple, &peer, 0);
    }
}

/// A segment on the tuple of one of our connections can only be the agent's.
#[inline(never)]
fn note_connection(packet: &Packet) -> Option<()> {
    let caller = &packet.destination;
    let entry = conntrack::by_frontend(caller, &packet.source)?;
    let tracked = conntrack::by_backend(caller, entry.backend().endpoint().into())?;
    if tracked.frontend() == packet.source
        && tracked.role().get().is_outside()
        && tracked.state().get().is_established()
    {
        entry.role().set(Role::MASQUERADED);
        tracked.role().set(Role::MASQUERADED);
        conntrack::track_agent(tracked, packet, caller);
    }
    Some(())
}

/// The role in which a packet from outside is a call. If it is none, it goes on untouched.
#[inline(always)]
pub(crate) fn admit(hook: &Hook, packet: &Packet, value: &FrontendValue) -> Option<Role> {
    let masqueraded = masqueraded_to(packet, value);
    let refusal = if masqueraded == Masqueraded::AnotherPod || !is_allowed(packet) {
        Outcome::Denied
    } else if !passes_reverse_path(hook.skb, packet) {
        Outcome::Spoofed
    } else if masqueraded == Masqueraded::Agent {
        return Some(Role::MASQUERADED);
    } else {
        return Some(Role::OUTSIDE);
    };
    if masqueraded == Masqueraded::Nobody {
        frontends::count(&packet.destination, refusal);
    }
    None
}

/// Who has just sent this datagram's source one from this frontend.
#[inline(never)]
fn masqueraded_to(packet: &Packet, value: &FrontendValue) -> Masqueraded {
    if packet.is_tcp() {
        return Masqueraded::Nobody;
    }
    let tuple = Tuple {
        caller: packet.source,
        peer: packet.destination,
    };
    let peer = MASQUERADED_PEERS.entry(&tuple).filter(|peer| {
        peer.backend() == value.backend.endpoint && now() < peer.time().get() + PEER_LIFETIME
    });
    match peer.map(|peer| peer.is_agents().get()) {
        None => Masqueraded::Nobody,
        Some(0) => Masqueraded::AnotherPod,
        Some(_) => Masqueraded::Agent,
    }
}

#[inline(never)]
fn is_allowed(packet: &Packet) -> bool {
    let key = AllowedKey {
        frontend: packet.destination,
        caller: packet.source.address,
    };
    ALLOWED.get(&Key::new(AllowedKey::BITS, key)).is_some()
}

/// Whether a reply to the packet's source would leave the node. It would not for the node's own
/// addresses, for its pods, or for the unused part of its pod range. Routes do not tell the last two
/// where one device leads to the pods of all nodes, as with Cilium and Open vSwitch.
#[inline(never)]
fn passes_reverse_path(skb: Skb, packet: &Packet) -> bool {
    let source = &packet.source.address;
    let leads_outside =
        |ifindex| maps::interface(ifindex).is_none_or(|interface| interface.role == Role::OUTSIDE);
    skb.route_to(source).is_some_and(leads_outside)
        && !maps::is_pod_address(PodAddressKey::ANY_POD, source)
}
