//! `strip-host-ports`: takes `hostPort` off the Consul clients, unless that would cut callers off.

use anyhow::{Context as _, Result, bail, ensure};

use super::manifests::{self, Clients, HostPort};
use super::yaml::Stream;

pub(super) fn strip(text: &str, off_node_callers_allowed: bool) -> Result<String> {
    let body = text.trim_start_matches('\u{feff}');
    let byte_order_mark = &text[..text.len() - body.len()];
    let stream = Stream::parse(body).context("the manifests are not valid YAML")?;

    let all_clients = manifests::clients(&stream);
    ensure!(
        !all_clients.is_empty(),
        "the manifests have no Consul client DaemonSet (pod labels app=consul, component=client). \
         Pipe in the rendered Consul chart; since chart 1.0 it has clients only with client.enabled=true"
    );
    let mesh = manifests::has_agent_mesh(&stream);
    let mut ports = Vec::new();
    for clients in all_clients {
        clients.0.refuse_merge_keys()?;
        ensure!(
            !clients.on_host_network(),
            "DaemonSet {} is on the host network, where every container port becomes a hostPort again. \
             Set client.hostNetwork=false",
            clients.name()
        );
        if !off_node_callers_allowed {
            refuse_off_node_callers(clients, mesh)?;
        }
        ports.extend(clients.host_ports().map(|port| port.0));
    }
    Ok(format!(
        "{byte_order_mark}{}",
        stream.without(&ports, "hostPort")?
    ))
}

/// hostPort lets in anyone, and a rule only its `allowFrom` ranges. Fails with the rules that are needed.
fn refuse_off_node_callers(clients: Clients<'_>, mesh: bool) -> Result<()> {
    let (gossip, api): (Vec<_>, Vec<_>) = clients.host_ports().partition(|port| port.is_gossip());
    let mesh = mesh && !api.is_empty();
    if !mesh && gossip.is_empty() {
        return Ok(());
    }
    let mut reasons = String::new();
    let mut ranges = None;
    if mesh {
        reasons += "  - the mesh is from before chart 1.0, so its injector dials the agents of other nodes\n";
        ranges = Some("POD_CIDR, NODE_CIDR");
    }
    let mut rules = rule(clients, "consul", &api, ranges);
    if !gossip.is_empty() {
        reasons += "  - gossip is exposed, so servers and other agents dial each node's IP\n";
        let ranges = Some("POD_CIDR, NODE_CIDR, SERVER_CIDR");
        rules += &rule(clients, "consul-gossip", &gossip, ranges);
    }
    bail!(
        "DaemonSet {} needs callers from off the node, which no rule lets in by default:\n{reasons}\
         Set these values of the consul-redirect chart, with your own ranges:\n\n\
         rules:\n{rules}\n\
         Then confirm with --off-node-callers-allowed (for Helm: --post-renderer-args=--off-node-callers-allowed)",
        clients.name()
    )
}

fn rule(clients: Clients<'_>, name: &str, ports: &[HostPort<'_>], ranges: Option<&str>) -> String {
    if ports.is_empty() {
        return String::new();
    }
    let ports: Vec<_> = ports.iter().map(|port| port.in_rule()).collect();
    let allow_from = ranges.map(|ranges| format!("    allowFrom: [{ranges}]\n"));
    format!(
        "  - name: {name}\n    namespace: {}\n    selector: {}\n    ports: [{}]\n{}",
        clients.namespace(),
        clients.selector(),
        ports.join(", "),
        allow_from.unwrap_or_default()
    )
}
