//! Chooses the pod behind a frontend, or says why there is none.

use std::{cmp::Reverse, net::SocketAddr};

use k8s_openapi::jiff::SignedDuration;

use super::{Backend, Decision, Facts, Frontend, Note, frontends::Claim};
use crate::{
    cluster::{Pod, View},
    rules::{Namespace, Protocol, Selector, TargetPort},
};

/// Allows for the clock being set after boot.
pub(super) const BOOT_MARGIN: SignedDuration = SignedDuration::from_secs(30);
const MOST_PODS_NAMED: usize = 3;

/// The pods of this node, as one rule sees them.
pub struct Agents<'a> {
    namespace: &'a Namespace,
    /// Best first, or why there are none.
    usable: Result<Vec<&'a Pod>, Note>,
    /// Other pods that declare a hostPort.
    port_holders: Vec<(&'a Namespace, &'a Pod)>,
}

impl<'a> Agents<'a> {
    pub fn find(
        namespace: &'a Namespace,
        selector: Selector,
        view: &'a View,
        facts: &Facts,
    ) -> Self {
        let everyone = || {
            view.pods
                .iter()
                .flat_map(|(namespace, pods)| pods.iter().map(move |pod| (namespace, &**pod)))
        };
        let is_agent =
            |(home, pod): &(&Namespace, &Pod)| *home == namespace && selector.matches(&pod.labels);

        let mut usable = Vec::new();
        let mut faults = Vec::new();
        for (_, pod) in everyone().filter(is_agent) {
            let strangers = everyone()
                .filter(|other| !is_agent(other))
                .map(|(_, other)| other);
            match fault(pod, facts).or_else(|| lost_its_ip(pod, strangers, facts)) {
                Some(fault) => faults.push(format!("{} {fault}", pod.name)),
                None => usable.push(pod),
            }
        }
        // Readiness ranks and does not gate: an agent with no leader still does useful work.
        usable.sort_by_key(|pod| (!pod.ready, pod.terminating, Reverse(pod.created), &pod.uid));

        let usable = if !usable.is_empty() {
            Ok(usable)
        } else if faults.is_empty() {
            Err(no_match(namespace, &selector, view))
        } else {
            Err(Note::new(
                "no_usable_pod",
                format!(
                    "no matching pod in namespace {namespace} can serve: {}",
                    some_of(faults)
                ),
            ))
        };
        let holds_a_port = |(_, pod): &(_, &Pod)| {
            !pod.finished && pod.ports.iter().any(|port| port.host_port.is_some())
        };
        let port_holders = everyone()
            .filter(holds_a_port)
            .filter(|pod| !is_agent(pod))
            .collect();
        Self {
            namespace,
            usable,
            port_holders,
        }
    }

    pub fn decide(&self, claim: &Claim) -> Decision {
        if claim.is_on_node
            && let Some((namespace, pod)) = self
                .port_holders
                .iter()
                .filter(|(_, pod)| holds(pod, claim.frontend))
                .min_by_key(|(namespace, pod)| (namespace, &pod.name))
        {
            let message = format!(
                "pod {namespace}/{} holds this port as a hostPort; move that pod's port, or take it out of the rule",
                pod.name
            );
            return Decision::Leave(Note::new("host_port_held", message));
        }
        let pods = match &self.usable {
            Ok(pods) => pods,
            Err(reason) => return Decision::Refuse(reason.clone()),
        };
        let choice =
            pods.iter()
                .map(|pod| self.reach(pod, claim))
                .reduce(|best, next| match best {
                    Decision::Refuse(_) if !matches!(next, Decision::Refuse(_)) => next,
                    _ => best,
                });
        choice.expect("the list of usable pods is not empty")
    }

    fn reach(&self, pod: &Pod, claim: &Claim) -> Decision {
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
        let Some(&ip) = pod.ips.iter().find(|ip| ip.is_ipv4() == address.is_ipv4()) else {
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
        })
    }
}

/// Why a pod's status names no address that is its own now.
fn fault(pod: &Pod, facts: &Facts) -> Option<&'static str> {
    // A step of the clock moves the boot time, and must not take away a working backend.
    let is_stale = pod
        .last_activity
        .is_some_and(|time| facts.boot.duration_since(time) > BOOT_MARGIN)
        && !facts.accepted.contains(&pod.uid);
    if pod.finished {
        Some("has finished")
    } else if pod.ips.is_empty() {
        Some("has no IP yet")
    } else if is_stale {
        Some("has a stale status from before the node booted")
    } else {
        None
    }
}

/// A pod's status can lag behind the release of its IP, and then two pods report it.
fn lost_its_ip<'a>(
    pod: &Pod,
    mut strangers: impl Iterator<Item = &'a Pod>,
    facts: &Facts,
) -> Option<&'static str> {
    let recency = |pod: &Pod| {
        (
            !pod.terminating,
            pod.last_activity.unwrap_or(pod.created).max(pod.created),
        )
    };
    let has_taken_it = |other: &Pod| {
        other.ips.iter().any(|ip| pod.ips.contains(ip))
            && fault(other, facts).is_none()
            && recency(other) >= recency(pod)
    };
    (!pod.host_network && strangers.any(has_taken_it))
        .then_some("reports an IP that a later pod has")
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

fn some_of(mut items: Vec<String>) -> String {
    items.sort();
    if items.len() > MOST_PODS_NAMED {
        items.truncate(MOST_PODS_NAMED);
        items.push("and more".to_owned());
    }
    items.join(", ")
}
