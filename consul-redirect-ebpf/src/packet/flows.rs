//! The flow table, in two tiers so that a flood of new flows cannot push out a live connection.

use aya_ebpf::{
    btf_maps::{HashMap, LruHashMap},
    macros::btf_map,
};
use consul_redirect_ebpf::{
    Backend, Endpoint, Flow, FlowKey, Outcome, Phase, Protocol, Role,
    kernel::{self, ON_DEMAND, SECOND, now},
};

use crate::{
    parse::{Packet, TcpFlags},
    stack::copy,
};

/// For all but established TCP. As long as conntrack keeps an answered UDP flow, or TIME_WAIT.
const LIFETIME: u64 = 120 * SECOND;

/// UDP, and TCP that is opening or closed. Losing one of these costs a retransmission at most.
#[btf_map(name = "flows")]
static FLOWS: LruHashMap<FlowKey, Flow, 32_768> = LruHashMap::new();

/// Established TCP. Nothing is evicted; the loader sweeps up after callers that vanish.
#[btf_map(name = "connections")]
static CONNECTIONS: HashMap<FlowKey, Flow, 131_072, ON_DEMAND> = HashMap::new();

/// Where a caller's packet came in.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub ifindex: u32,
    pub role: Role,
}

impl Arrival {
    /// A caller outside may move between uplinks. A pod has one interface.
    #[inline(always)]
    pub fn matches(&self, flow: &Flow) -> bool {
        self.ifindex == flow.arrival || (self.role == Role::OUTSIDE && flow.role == Role::OUTSIDE)
    }
}

/// [`Flow::seen_as`], in place.
#[inline(never)]
pub fn see_caller(caller: &mut Endpoint, backend: &Endpoint, role: Role) {
    if Flow::is_hairpin(caller, backend, role) {
        caller.address = Flow::hairpin(&caller.address);
    }
}

#[inline(always)]
fn find(caller: &Endpoint, peer: &Endpoint) -> Option<&'static mut Flow> {
    let mut key = FlowKey::default();
    set_key(&mut key, caller, peer);
    let established = if peer.protocol == Protocol::TCP {
        CONNECTIONS.get_ptr_mut(&key)
    } else {
        None
    };
    // SAFETY: the memory stays a `Flow` while the program runs. The two directions may run on two
    // CPUs at once, so each field is one that is written whole, by one direction or idempotently.
    established
        .or_else(|| FLOWS.get_ptr_mut(&key))
        .map(|flow| unsafe { &mut *flow })
}

/// The flow between a backend and a caller, as the agent sees the caller.
#[inline(never)]
pub fn by_backend(seen: &Endpoint, backend: &Endpoint) -> Option<&'static mut Flow> {
    find(seen, backend).filter(|flow| flow.backend.endpoint == *backend)
}

/// The entry that says which backend a TCP connection began with.
#[inline(never)]
pub fn by_frontend(caller: &Endpoint, frontend: &Endpoint) -> Option<&'static Flow> {
    find(caller, frontend)
        .filter(|flow| flow.frontend == *frontend)
        .map(|flow| &*flow)
}

/// Records a SYN or a datagram on its way from `packet.source`, seen as `seen`, to `backend`.
#[inline(never)]
pub fn open(packet: &Packet, seen: &Endpoint, backend: &Backend, arrival: &Arrival) -> Outcome {
    let mut phase = Phase::OPENING;
    if let Some(flow) = by_backend(seen, &backend.endpoint) {
        let is_same = flow.frontend == packet.destination && arrival.matches(flow);
        if flow.phase.is_established() {
            if !is_same {
                return Outcome::Collision;
            }
            // Only the agent knows whether the old connection is still there. Its answer will tell.
            flow.phase = Phase::REOPENING;
            return Outcome::Redirected;
        }
        let is_whole = !packet.is_tcp()
            || by_frontend(&packet.source, &packet.destination)
                .is_some_and(|entry| entry.backend.endpoint == backend.endpoint);
        if is_same && is_whole && flow.phase != Phase::CLOSED {
            flow.last_seen = now();
            return Outcome::Redirected;
        }
        if flow.phase == Phase::CLOSED {
            phase = Phase::REUSING;
        }
    }
    // The caller is reusing the port of a connection to an earlier backend.
    if packet.is_tcp()
        && let Some(earlier) = by_frontend(&packet.source, &packet.destination)
        && earlier.phase.is_established()
    {
        if !arrival.matches(earlier) {
            return Outcome::Collision;
        }
        remove_established(&packet.source, earlier);
    }
    record(packet, seen, backend, arrival, phase)
}

#[inline(never)]
fn record(
    packet: &Packet,
    seen: &Endpoint,
    backend: &Backend,
    arrival: &Arrival,
    phase: Phase,
) -> Outcome {
    let mut flow = Flow {
        arrival: arrival.ifindex,
        role: arrival.role,
        phase,
        last_seen: now(),
        ..Flow::default()
    };
    copy(&mut flow.backend, backend);
    copy(&mut flow.frontend, &packet.destination);

    let mut key = FlowKey::default();
    set_key(&mut key, seen, &backend.endpoint);
    let mut stored = FLOWS.insert(&key, &flow, 0);
    if packet.is_tcp() {
        set_key(&mut key, &packet.source, &packet.destination);
        stored = stored.and(FLOWS.insert(&key, &flow, 0));
    }
    if stored.is_ok() {
        Outcome::Redirected
    } else {
        Outcome::Failed
    }
}

/// A SYN or a datagram that goes on untranslated ends the flow that its port had with that backend
/// or frontend, which would capture the rest of the call. An established connection stays.
#[inline(never)]
pub fn yield_to_untranslated(packet: &Packet, role: Role) {
    let mut key = FlowKey::default();
    set_key(&mut key, &packet.source, &packet.destination);
    // SAFETY: as in `find`.
    let gives_way = unsafe { FLOWS.get(&key) }.is_some_and(|flow| {
        !flow.phase.is_established() && (role != Role::OUTSIDE || flow.role == Role::OUTSIDE)
    });
    if gives_way {
        let _ = FLOWS.remove(&key);
    }
}

/// Nothing but eviction removes a flow from the lower tier, and its addresses may be others' by now.
#[inline(always)]
pub fn has_lapsed(flow: &Flow, time: u64) -> bool {
    !flow.phase.is_established() && time >= flow.last_seen + LIFETIME
}

/// Follows a TCP segment from the caller, other than its SYN.
#[inline(always)]
pub fn track_caller(flow: &mut Flow, packet: &Packet) {
    if packet.flags.has(TcpFlags::FIN) {
        flow.caller_fin = 1;
    }
    // Only a caller that saw the agent's SYN can acknowledge it, so forged floods stay evictable.
    let completes = flow.phase == Phase::ANSWERED
        && packet.flags.has(TcpFlags::ACK)
        && packet
            .acknowledged
            .wrapping_sub(flow.agent_syn)
            .wrapping_sub(1)
            <= u16::MAX.into();
    if is_over(flow, packet) {
        close(flow, &packet.source);
    } else if completes {
        establish(flow, &packet.source);
    }
}

/// Follows a packet from the agent to `caller`. Returns whether it belongs to the flow.
#[inline(never)]
pub fn track_agent(flow: &mut Flow, packet: &Packet, caller: &Endpoint) -> bool {
    let time = now();
    if has_lapsed(flow, time) {
        return false;
    }
    // For TCP this is enough, as the agent acknowledges whatever its caller sends.
    flow.last_seen = time;
    if !packet.is_tcp() {
        return true;
    }
    if packet.flags.has(TcpFlags::SYN) {
        match flow.phase {
            Phase::OPENING | Phase::REUSING => flow.phase = Phase::ANSWERED,
            Phase::REOPENING => {
                (flow.phase, flow.caller_fin, flow.agent_fin) = (Phase::ESTABLISHED, 0, 0)
            }
            // The agent has accepted a direct call from this port, so our connection is gone.
            Phase::ESTABLISHED if packet.sequence != flow.agent_syn => {
                remove_established(caller, flow);
                return false;
            }
            // A call through the frontend would have opened the flow again.
            Phase::CLOSED => {
                remove_closed(packet);
                return false;
            }
            _ => {}
        }
        flow.agent_syn = packet.sequence;
    } else if flow.phase == Phase::OPENING && !packet.flags.has(TcpFlags::RST) {
        // No answer to a SYN: the caller's port already has a direct connection, which must go on.
        return false;
    }
    if packet.flags.has(TcpFlags::FIN) {
        flow.agent_fin = 1;
    }
    if is_over(flow, packet) {
        close(flow, caller);
    }
    true
}

#[inline(always)]
fn is_over(flow: &Flow, packet: &Packet) -> bool {
    packet.flags.has(TcpFlags::RST) || flow.caller_fin & flow.agent_fin != 0
}

/// Moves a flow to the upper tier. It enters one before it leaves the other, so it is always found.
#[inline(never)]
fn establish(flow: &mut Flow, caller: &Endpoint) {
    flow.phase = Phase::ESTABLISHED;
    let mut keys = Keys::default();
    keys.set(caller, flow);
    if CONNECTIONS.insert(&keys.backend, &*flow, 0).is_ok()
        && CONNECTIONS.insert(&keys.frontend, &*flow, 0).is_ok()
    {
        let _ = FLOWS.remove(&keys.backend);
        let _ = FLOWS.remove(&keys.frontend);
    } else {
        // The tier is full. The connection works from the lower one, without protection.
        keys.remove_established();
        kernel::count(&flow.frontend, Outcome::Failed);
    }
}

/// Moves a flow to the lower tier, where its last segments still find it.
#[inline(never)]
fn close(flow: &mut Flow, caller: &Endpoint) {
    let was_established = flow.phase.is_established();
    (flow.phase, flow.last_seen) = (Phase::CLOSED, now());
    if was_established {
        let mut keys = Keys::default();
        keys.set(caller, flow);
        let _ = FLOWS.insert(&keys.frontend, &*flow, 0);
        let _ = FLOWS.insert(&keys.backend, &*flow, 0);
        keys.remove_established();
    }
}

/// Removes the entry that the agent's `reply` has found.
#[inline(never)]
fn remove_closed(reply: &Packet) {
    let mut key = FlowKey::default();
    set_key(&mut key, &reply.destination, &reply.source);
    let _ = FLOWS.remove(&key);
}

#[inline(never)]
fn remove_established(caller: &Endpoint, flow: &Flow) {
    let mut keys = Keys::default();
    keys.set(caller, flow);
    keys.remove_established();
}

#[inline(always)]
fn set_key(key: &mut FlowKey, caller: &Endpoint, peer: &Endpoint) {
    copy(&mut key.caller, caller);
    copy(&mut key.peer, peer);
}

/// The two keys of a TCP flow.
#[derive(Default)]
struct Keys {
    frontend: FlowKey,
    backend: FlowKey,
}

impl Keys {
    #[inline(always)]
    fn set(&mut self, caller: &Endpoint, flow: &Flow) {
        set_key(&mut self.frontend, caller, &flow.frontend);
        set_key(&mut self.backend, caller, &flow.backend.endpoint);
        see_caller(&mut self.backend.caller, &flow.backend.endpoint, flow.role);
    }

    #[inline(always)]
    fn remove_established(&self) {
        let _ = CONNECTIONS.remove(&self.frontend);
        let _ = CONNECTIONS.remove(&self.backend);
    }
}
