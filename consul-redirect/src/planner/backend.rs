//! Chooses the pod behind a frontend, or says why there is none.

use std::{cmp::Reverse, net::SocketAddr};

use super::{
    frontends::Claim,
    placement::{Placement, Placements},
};
use crate::{
    model::{
        plan::{Backend, Decision, Frontend, Note},
        view::{Pod, View},
    },
    rules::{Namespace, Protocol, Selector, TargetPort},
};

const MOST_NAMED: usize = 3;

/// The pods of this node, as one rule sees them.
pub struct Agents<'a> {
    namespace: &'a Namespace,
    matching: Vec<&'a Pod>,
    /// Best first, or why there are none.
    usable: Result<Vec<(&'a Pod, Placement)>, Note>,
    /// Other pods that hold a hostPort.
    port_holders: Vec<(&'a Namespace, &'a Pod)>,
}

impl<'a> Agents<'a> {
    pub fn find(
        namespace: &'a Namespace,
        selector: &Selector,
        view: &'a View,
        placements: &mut Placements<'_>,
    ) -> Self {
        let (matching, mut port_holders): (Vec<_>, Vec<_>) = (view.all_pods())
            .partition(|(home, pod)| *home == namespace && selector.matches(&pod.labels));
        let [matching, others] = [&matching, &port_holders]
            .map(|pods| pods.iter().map(|&(_, pod)| pod).collect::<Vec<_>>());
        port_holders.retain(|(_, pod)| {
            pod.ports.iter().any(|port| port.host_port.is_some()) && placements.has_address(pod)
        });

        let mut usable = Vec::new();
        let mut faults = Vec::new();
        for &pod in &matching {
            match placements.place(pod, &others) {
                Ok(placement) => usable.push((pod, placement)),
                Err(fault) => faults.push(format!("{} {fault}", pod.name)),
            }
        }
        // Readiness ranks and does not gate: an agent with no leader still does useful work.
        usable
            .sort_by_key(|(pod, _)| (!pod.ready, pod.terminating, Reverse(pod.created), &pod.uid));

        let usable = if !usable.is_empty() {
            Ok(usable)
        } else if faults.is_empty() {
            Err(no_match(namespace, selector, view))
        } else {
            Err(Note::new(
                "no_usable_pod",
                format!(
                    "no matching pod in namespace {namespace} can serve: {}",
                    some_of(faults)
                ),
            ))
        };
        Self {
            namespace,
            matching,
            usable,
            port_holders,
        }
    }

    /// Whether an agent has the claim's target among its container ports. `None` with no agent.
    pub fn declare(&self, claim: &Claim) -> Option<bool> {
        let protocol = claim.frontend.protocol;
        let declares = |pod: &&Pod| {
            let number = port_number(pod, &claim.target, protocol);
            (pod.ports.iter()).any(|port| (Some(port.number), port.protocol) == (number, protocol))
        };
        (!self.matching.is_empty()).then(|| self.matching.iter().any(declares))
    }

    /// A hostPort in the agents' own namespace takes the frontend, as a Consul server's may. One
    /// elsewhere does so only if the agent has no such port, or anyone who can create a pod in any
    /// watched namespace could take the agent's calls.
    pub fn decide(&self, claim: &Claim, is_declared: bool, warnings: &mut Vec<Note>) -> Decision {
        let holder = (self.port_holders.iter())
            .filter(|(_, pod)| claim.is_on_node && holds(pod, claim.frontend))
            .min_by_key(|(home, pod)| (*home != self.namespace, home, &pod.name));
        if let Some((home, pod)) = holder {
            const FIX: &str = "move that pod's port, or take it out of the rule";
            let holder = format!("pod {home}/{}", pod.name);
            if *home == self.namespace || !is_declared {
                let message = format!("{holder} holds this port as a hostPort; {FIX}");
                return Decision::Leave(Note::new("host_port_held", message));
            }
            let message = format!(
                "{holder} has {} as a hostPort, and gets none of the calls that the agent takes; {FIX}",
                claim.frontend
            );
            warnings.push(Note::new("host_port_shadowed", message));
        }
        let pods = match &self.usable {
            Ok(pods) => pods,
            Err(reason) => return Decision::Refuse(reason.clone()),
        };
        let choice = (pods.iter())
            .map(|(pod, placement)| self.reach(pod, placement, claim))
            .reduce(|best, next| match best {
                Decision::Refuse(_) if !matches!(next, Decision::Refuse(_)) => next,
                _ => best,
            });
        choice.expect("the list of usable pods is not empty")
    }

    fn reach(&self, pod: &Pod, placement: &Placement, claim: &Claim) -> Decision {
        let Frontend { address, protocol } = claim.frontend;
        let name = format!("{}/{}", self.namespace, pod.name);
        let Some(port) = port_number(pod, &claim.target, protocol) else {
            let message = format!(
                "pod {name} has no {protocol} container port named {}; correct the name",
                claim.target
            );
            return Decision::Refuse(Note::new("no_such_port", message));
        };
        if pod.host_network && claim.is_on_node && port == address.port() {
            return Decision::Leave(Note::new(
                "host_network",
                format!("pod {name} listens on the host network itself"),
            ));
        }
        let Some(&ip) = (placement.ips.iter()).find(|ip| ip.is_ipv4() == address.is_ipv4()) else {
            let family = if address.is_ipv4() { "IPv4" } else { "IPv6" };
            let message =
                format!("pod {name} has no {family} address; dial the node in the other family");
            return Decision::Refuse(Note::new("no_ip_of_family", message));
        };
        Decision::Redirect(Backend {
            pod: name,
            uid: pod.uid.clone(),
            address: SocketAddr::new(ip, port),
            ready: pod.ready,
            terminating: pod.terminating,
            veth: placement.veth.clone(),
            source: placement.source,
        })
    }
}

fn port_number(pod: &Pod, target: &TargetPort, protocol: Protocol) -> Option<u16> {
    match target {
        TargetPort::Number(number) => Some(*number),
        TargetPort::Name(name) => (pod.ports.iter())
            .find(|port| port.protocol == protocol && port.name.as_ref() == Some(name))
            .map(|port| port.number),
    }
}

fn holds(pod: &Pod, Frontend { address, protocol }: Frontend) -> bool {
    pod.ports.iter().any(|port| {
        port.host_port == Some(address.port())
            && port.protocol == protocol
            && port.host_ip.is_none_or(|ip| ip == address.ip())
    })
}

/// Names the pods that come closest, since the usual cause is one wrong label.
fn no_match(namespace: &Namespace, selector: &Selector, view: &View) -> Note {
    let pods = view.pods.get(namespace).map_or(&[][..], Vec::as_slice);
    let misses = |pod: &Pod| selector.unmet(&pod.labels).count();
    let fewest = pods.iter().map(|pod| misses(pod)).min();
    let detail = match fewest {
        None => "the namespace has no pods on this node; check the namespace, and that the agents run here".to_owned(),
        Some(fewest) if fewest > 1 && fewest == selector.requirements().len() => "none comes close; check the selector".to_owned(),
        Some(fewest) => {
            let near = pods.iter().filter(|pod| misses(pod) == fewest).map(|pod| {
                let unmet: Vec<_> = selector.unmet(&pod.labels).map(|want| shortfall(pod, want)).collect();
                format!("{} ({})", pod.name, unmet.join(", "))
            });
            format!("nearest: {}", some_of(near.collect()))
        }
    };
    Note::new(
        "no_pod_matches",
        format!("no pod in namespace {namespace} on this node matches {selector}; {detail}"),
    )
}

fn shortfall(pod: &Pod, want: &kube::core::Expression) -> String {
    use kube::core::Expression::{DoesNotExist, Equal, Exists, In, NotEqual, NotIn};

    let (Equal(key, _)
    | NotEqual(key, _)
    | In(key, _)
    | NotIn(key, _)
    | Exists(key)
    | DoesNotExist(key)) = want;
    pod.labels.get(key).map_or_else(
        || format!("has no label {key}"),
        |value| format!("has {key}={value}"),
    )
}

pub fn some_of(mut items: Vec<String>) -> String {
    items.sort();
    if items.len() > MOST_NAMED {
        items.truncate(MOST_NAMED);
        items.push("and more".to_owned());
    }
    items.join(", ")
}
