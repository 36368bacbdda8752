//! What the rendered manifests of the Consul chart say about its clients and their callers.

use super::yaml::{Node, Stream};

const GOSSIP_PORT: &str = "8301";

/// A DaemonSet of Consul client agents.
#[derive(Clone, Copy)]
pub(super) struct Clients<'s>(pub Node<'s>);

/// A container port that has a `hostPort`.
#[derive(Clone, Copy)]
pub(super) struct HostPort<'s>(pub Node<'s>);

/// The objects of a kind whose pods are this component of Consul. Only the pod template's labels
/// count: in chart 0.34 the DaemonSet itself has no `component`.
fn workloads<'s>(stream: &'s Stream<'s>, kind: &str, component: &str) -> Vec<Node<'s>> {
    let objects = stream
        .documents()
        .flat_map(|object| object.items("items").chain([object]));
    let matches = |object: &Node<'_>| {
        let label = |name| object.get("spec.template.metadata.labels")?.text_at(name);
        // The chart's nameOverride changes `app`.
        let consul = label("app") == Some("consul") || label("chart") == Some("consul-helm");
        object.text_at("kind") == Some(kind) && consul && label("component") == Some(component)
    };
    objects.filter(matches).collect()
}

pub(super) fn clients<'s>(stream: &'s Stream<'s>) -> Vec<Clients<'s>> {
    workloads(stream, "DaemonSet", "client")
        .into_iter()
        .map(Clients)
        .collect()
}

/// Whether there is a mesh from before chart 1.0, whose injector dials the agent of each pod's node.
/// The manifests carry no chart version, but 1.0 dropped `-envoy-image` and the node's agent address.
pub(super) fn has_agent_mesh(stream: &Stream<'_>) -> bool {
    let injectors = workloads(stream, "Deployment", "connect-injector");
    let mut containers = injectors
        .iter()
        .flat_map(|injector| injector.items("spec.template.spec.containers"));
    containers.any(|container| {
        let mut words = container.items("command").chain(container.items("args"));
        words.any(|word| {
            word.text()
                .is_some_and(|word| word.contains("-envoy-image"))
        }) || container.items("env").any(|variable| {
            variable.text_at("name") == Some("CONSUL_HTTP_ADDR")
                && variable
                    .text_at("value")
                    .is_some_and(|value| value.contains("HOST_IP"))
        })
    })
}

impl<'s> Clients<'s> {
    pub(super) fn name(self) -> &'s str {
        self.0.text_at("metadata.name").unwrap_or("with no name")
    }

    pub(super) fn namespace(self) -> &'s str {
        self.0.text_at("metadata.namespace").unwrap_or("consul")
    }

    pub(super) fn selector(self) -> String {
        let app = self.0.text_at("spec.template.metadata.labels.app");
        format!("app={},component=client", app.unwrap_or("consul"))
    }

    pub(super) fn on_host_network(self) -> bool {
        let value = self
            .0
            .text_at("spec.template.spec.hostNetwork")
            .unwrap_or_default();
        ["true", "yes", "on", "y"]
            .iter()
            .any(|yes| value.eq_ignore_ascii_case(yes))
    }

    pub(super) fn host_ports(self) -> impl Iterator<Item = HostPort<'s>> {
        let containers = self.0.items("spec.template.spec.containers");
        containers
            .chain(self.0.items("spec.template.spec.initContainers"))
            .flat_map(|container| container.items("ports"))
            .filter(|port| port.get("hostPort").is_some())
            .map(HostPort)
    }
}

impl HostPort<'_> {
    pub(super) fn is_gossip(self) -> bool {
        self.0.text_at("containerPort") == Some(GOSSIP_PORT)
            || self
                .0
                .text_at("name")
                .is_some_and(|name| name.starts_with("serflan"))
    }

    /// As an item of a rule's `ports`.
    pub(super) fn in_rule(self) -> String {
        let host = self.0.text_at("hostPort").unwrap_or_default();
        let target = match self.0.text_at("containerPort") {
            Some(target) if target != host => format!(":{target}"),
            _ => String::new(),
        };
        let udp = self
            .0
            .text_at("protocol")
            .is_some_and(|name| name.eq_ignore_ascii_case("udp"));
        let port = format!("{host}{target}{}", if udp { "/udp" } else { "" });
        // YAML 1.1 reads a plain 8500:53 as a number in base 60.
        if target.is_empty() {
            port
        } else {
            format!("\"{port}\"")
        }
    }
}
