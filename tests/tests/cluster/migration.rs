//! From hostPort to the redirector and back, under load.

use std::net::SocketAddr;

use lab::cluster::Worker;
use lab::{SOCKET_PROGRAMS, docs, json, wait_until};

use crate::callers::{Answer::Agent, Callers};
use crate::site::{RELEASE, Site, count};

#[test]
fn a_cluster_migrates_off_host_port_and_back_under_load() {
    let site = Site::start();
    for node in &site.nodes {
        node.sh("mount -t bpf bpf /sys/fs/bpf");
    }
    let callers = Callers::start(&site);
    assert_eq!(site.nodes.each_ref().map(has_host_ports), [true; 2]);
    callers.assert_none_failed();

    observe(&site);
    callers.assert_none_failed();

    redirect_beside_host_port(&site);
    callers.assert_none_failed();

    site.strip_host_ports();
    assert_eq!(site.nodes.each_ref().map(has_host_ports), [false; 2]);
    callers.wait_for_new_agents();
    site.assert_backends_are_from_the_runtime();

    replace_the_loaders(&site);
    callers.assert_none_failed();

    bad_rules_stall_an_upgrade(&site);
    callers.assert_none_failed();

    follow_a_node_port_service(&site, &callers);
    callers.assert_none_failed();

    // The way back: hostPorts first.
    let [restore, uninstall] = docs::commands("migrate.md", "Roll back");
    site.follow(&restore).ok();
    assert_eq!(site.nodes.each_ref().map(has_host_ports), [true; 2]);
    callers.wait_for_new_agents();

    site.follow(&uninstall).ok();
    site.assert_uninstalled();
    callers.assert_none_failed();
}

fn observe(site: &Site) {
    site.install(&json!({"mode": "observe"}));
    for node in &site.nodes {
        let status = site.wait_for_status(node, |status| count(status, node, "would_redirect") > 0);
        assert_eq!(count(&status, node, "would_refuse"), 0);
        assert_eq!(count(&status, node, "redirected"), 0);
        assert_eq!(node.cgroup_programs(), SOCKET_PROGRAMS);
        assert_eq!(site.loader(node)["spec"]["serviceAccountName"], RELEASE);
    }
}

fn redirect_beside_host_port(site: &Site) {
    site.install(&json!({"mode": "redirect"}));
    for node in &site.nodes {
        site.wait_for_status(node, |status| count(status, node, "redirected") > 0);
        site.exec(&site.loader(node), &["consul-redirect", "doctor"])
            .ok();
    }
}

/// A rolling update, with nothing but the redirects to carry the calls.
fn replace_the_loaders(site: &Site) {
    let uid = |node| site.loader(node)["metadata"]["uid"].clone();
    let before = site.nodes.each_ref().map(uid);
    site.install(&json!({"logFormat": "json"}));
    for (node, before) in site.nodes.iter().zip(before) {
        assert_ne!(uid(node), before);
        assert_eq!(node.cgroup_programs(), SOCKET_PROGRAMS);
    }
}

/// The first new loader ends with the reason, and its node keeps the redirects that it had.
fn bad_rules_stall_an_upgrade(site: &Site) {
    site.apply(&json!({"rules": [{"name": "consul", "selector": "app in (consul"}]}));
    wait_until("a loader to report the selector", || {
        site.nodes.iter().any(|node| {
            let statuses = site.loader(node)["status"]["containerStatuses"].to_string();
            statuses.contains("error: ") && statuses.contains("selector")
        })
    });
}

fn follow_a_node_port_service(site: &Site, callers: &Callers) {
    let service = json!({"metadata": {"name": "consul-client"}, "spec": {
        "type": "NodePort",
        "selector": {"component": "client"},
        "ports": [{"port": 8500, "targetPort": "http"}],
    }});
    let spec = &site
        .api()
        .create("/api/v1/namespaces/consul/services", &service)["spec"];
    let cluster_ip = spec["clusterIP"].as_str().unwrap().parse().unwrap();
    let node_port = u16::try_from(spec["ports"][0]["nodePort"].as_u64().unwrap()).unwrap();
    let addresses =
        |node: &Worker| [(cluster_ip, 8500), (node.ip(), node_port)].map(SocketAddr::from);

    // Left to kube-proxy, a node's calls go to both agents.
    let [a, b] = &site.nodes;
    let agents = [a, b].map(|node| Agent(site.agent(node)));
    for address in addresses(a) {
        wait_until("kube-proxy to balance", || {
            let answers = callers.call(a, address);
            agents.iter().all(|agent| answers.contains(agent))
        });
    }

    let rule = json!({"name": "consul", "service": "consul/consul-client", "ports": [8500]});
    site.install(&json!({"logFormat": "json", "rules": [rule]}));
    for (node, agent) in site.nodes.iter().zip(agents) {
        let status = site.wait_for_status(node, |status| {
            status.frontend(cluster_ip, 8500)["state"] == "redirected"
        });
        assert_eq!(status["warnings"][0]["code"], "node_port_balanced");
        for address in addresses(node) {
            assert_eq!(callers.call(node, address), std::slice::from_ref(&agent));
        }
    }
}

/// Whether the CNI's portmap plugin translates the agent's port.
fn has_host_ports(node: &Worker) -> bool {
    node.sh("iptables-save -t nat")
        .contains("--dport 8500 -j DNAT")
}
