//! `rules` for agents that are stripped, that are several, or whose selector matches others too.

use lab::installed::{DaemonSet, host_ports};
use lab::{Node, Pod, Value, assert_says, json};

use crate::site::{NOTHING, Site, config};

const RECORD: &str = "consul-redirect/host-ports";

fn consul_labels() -> Value {
    json!({"app": "consul", "component": "client"})
}

fn patch_template(site: &Site, namespace: &str, name: &str, metadata: Value) {
    let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}");
    let patch = json!({"spec": {"template": {"metadata": metadata}}});
    site.api().patch(&path, &patch);
}

/// A pod in the namespace `otel` that a workload of this kind controls.
fn pod_of(node: &Node, kind: &str, name: &str, labels: Value) -> Pod {
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true});
    let pod = node.workload().namespace("otel").edit(move |pod| {
        pod["metadata"]["labels"] = labels;
        pod["metadata"]["ownerReferences"] = json!([owner]);
    });
    pod.create()
}

#[test]
fn a_stripped_daemon_set_gets_its_rules_from_the_record() {
    let site = Site::empty();
    let ports = json!([
        {"containerPort": 8600, "protocol": "UDP"},
        {"containerPort": 4317, "hostIP": "127.0.0.1"},
    ]);
    let agents = DaemonSet::with_ports(site.api(), "dns", "a", json!({"app": "a"}), ports);
    let record = |ports| json!({"annotations": {RECORD: ports}});
    let derive = || site.run(&["rules", "--daemonset=dns/a"]);
    let pod = agents.pod(&site.node()).create();

    pod.patch(json!({"metadata": record("54:8600/UDP")}));
    let from_pod = derive();
    assert_says(
        &from_pod.stderr,
        &["54:8600/udp is from the record on pod dns/"],
    );
    assert_says(&from_pod.ok(), &[r#"ports: ["54:8600/udp"]"#]);

    patch_template(&site, "dns", "a", record("53:8600/UDP,4317/TCP"));
    assert_says(
        &derive().ok(),
        &[
            r#"ports: ["53:8600/udp"]"#,
            "ports: [4317]\n    addresses: [127.0.0.1/32]",
        ],
    );
}

#[test]
fn several_daemon_sets_get_rules_with_names_of_their_own() {
    let site = Site::empty();
    for (namespace, name, port) in [("x", "a", 8301), ("y", "a", 2), ("y", "a-2", 3)] {
        let labels = json!({"app": name});
        let agents =
            DaemonSet::with_ports(site.api(), namespace, name, labels, host_ports(&[port]));
        agents.pod(&site.node()).create();
    }
    let flags = ["y/a-2", "y/a", "x/a", "y/a"].map(|name| ["--daemonset", name]);
    let rules = site.run(&[&["rules"], flags.as_flattened()].concat()).ok();
    assert_eq!(rules.matches("- name: ").count(), 3);
    // Port 8301 is gossip only in Consul's clients.
    assert_says(
        &rules,
        &["name: a\n    namespace: x", "[8301]", "[2]", "[3]"],
    );
    assert_eq!(site.found(&["check", "rules", &config(&rules)]), NOTHING);
}

#[test]
fn consul_gets_its_three_ports_even_if_it_was_stripped_with_no_record() {
    let site = Site::empty();
    let ports = json!([{"containerPort": 8502}]);
    DaemonSet::with_ports(site.api(), "consul", "a", consul_labels(), ports);
    let plain = site.run(&["rules", "--daemonset=consul/a"]);
    assert_says(&plain.stderr, &["no record", "--gossip-from"]);
    assert!(plain.ok().ends_with("ports: [8500, 8501, 8502]\n"));

    let gossip = site.run(&["rules", "--daemonset=consul/a", "--gossip-from=10.0.0.0/8"]);
    assert_says(
        &gossip.ok(),
        &["ports: [8301, 8301/udp]\n    allowFrom: [10.0.0.0/8]"],
    );
}

#[test]
fn a_port_that_consul_lacks_and_another_pod_has_can_be_taken_out() {
    let site = Site::empty();
    let node = site.node();
    DaemonSet::consul_clients(site.api()).pod(&node).create();
    let labels = json!({"app": "serving"});
    let other = DaemonSet::with_ports(site.api(), "models", "serving", labels, host_ports(&[8501]));
    other.pod(&node).create();

    let derived = site.run(&["rules", "--daemonset=consul/consul-client"]);
    assert_says(
        &derived.stderr,
        &["also covers 8501,", "take that port out of the rule"],
    );
    let rules = derived.ok();
    assert_says(
        &site.refusal(&["check", "rules", &config(&rules)]),
        &[
            "would take 8501/tcp from pod models/",
            "take it out of the rule",
        ],
    );
    let rules = rules.replace(" 8501,", "");
    assert_eq!(site.found(&["check", "rules", &config(&rules)]), NOTHING);
}

#[test]
fn the_selector_is_narrowed_to_the_agents_by_what_outlasts_an_upgrade() {
    let site = Site::empty();
    let node = site.node();
    let agents = DaemonSet::with_ports(
        site.api(),
        "otel",
        "agent",
        json!({"app": "otel"}),
        host_ports(&[4317]),
    );
    let derive = || site.run(&["rules", "--daemonset=otel/agent"]);
    let assert_selects = |selector: &str| {
        let rules = derive().ok();
        assert_says(&rules, &[&format!("selector: {selector}\n")]);
        assert_eq!(site.found(&["check", "rules", &config(&rules)]), NOTHING);
    };
    let labels =
        json!({"labels": {"component": "agent", "chart": "otel-1.2.3", "version": "latest"}});
    patch_template(&site, "otel", "agent", labels.clone());
    let agent = agents.pod(&node).create();
    assert_selects("app=otel");

    // Until the rollout has replaced it, the agent's pod lacks the template's new labels.
    pod_of(
        &node,
        "ReplicaSet",
        "receiver-abc",
        json!({"app": "otel", "pod-template-hash": "abc"}),
    );
    assert_selects(r#""!pod-template-hash,app=otel""#);
    agent.patch(json!({"metadata": labels}));
    assert_selects("app=otel,component=agent");

    pod_of(
        &node,
        "DaemonSet",
        "twin",
        json!({"app": "otel", "component": "agent"}),
    );
    let warned = derive();
    assert_says(
        &warned.stderr,
        &["also matches the pods of DaemonSet otel/twin"],
    );
    assert_says(&warned.ok(), &["selector: app=otel,component=agent\n"]);
}
