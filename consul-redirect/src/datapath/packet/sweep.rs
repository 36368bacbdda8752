//! Removes established connections whose ends vanished without closing them.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use aya::maps::{HashMap, MapData};
use consul_redirect_ebpf::{ConntrackEntry, Tuple};
use rustix::time::ClockId;

use crate::node::devices::Devices;

/// As long as conntrack keeps an established connection.
const IDLE_LIMIT: Duration = Duration::from_hours(5 * 24);
/// For a connection that is half closed, or whose pod is no longer a backend.
const DRAINING_LIMIT: Duration = Duration::from_hours(1);
/// A walk starts again when the kernel deletes the key that it stands on, so it is bounded.
const MOST_STEPS: usize = 1 << 18;

pub type Connections = HashMap<MapData, Tuple, ConntrackEntry>;

pub fn sweep(connections: &mut Connections, devices: &Devices, backends: &BTreeSet<IpAddr>) {
    let now = crate::system::read_clock(ClockId::Monotonic);
    let is_live = |flow: ConntrackEntry| {
        let is_draining = flow.caller_fin | flow.agent_fin != 0
            || !backends.contains(&flow.backend.endpoint.address.into());
        let limit = if is_draining {
            DRAINING_LIMIT
        } else {
            IDLE_LIMIT
        };
        // With its entries gone, the caller's next segment meets the node, which resets it.
        let veth = flow.backend.veth;
        devices.contains_key(&flow.arrival)
            && (veth == 0 || devices.contains_key(&veth))
            && now.saturating_sub(Duration::from_nanos(flow.last_seen)) < limit
    };
    // Of a connection's two entries, only the backend's is kept up.
    let is_dead = |(key, flow): &(Tuple, ConntrackEntry)| {
        let backend = flow.backend.endpoint;
        let kept_up = Tuple {
            caller: ConntrackEntry::hairpin_snat(&key.caller, &backend, flow.role),
            peer: backend,
        };
        !connections.get(&kept_up, 0).is_ok_and(is_live)
    };
    let dead: Vec<_> = connections
        .iter()
        .take(MOST_STEPS)
        .flatten()
        .filter(is_dead)
        .collect();
    for (key, _) in dead {
        let _ = connections.remove(&key);
    }
}
