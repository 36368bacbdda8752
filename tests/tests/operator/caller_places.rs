//! Where hostPort's callers are, and what they dial, beyond the Node's addresses and its plain pods.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use ipnet::IpNet;
use lab::{Cgroup, Family, Host, Lab, Node, Reached, Shape, eventually, json, scratch};

use crate::callers::{
    HOST_PORTS, agent_with_host_ports, allow_from, line, outline, seen, wait_until_listening,
};
use crate::{wait_for_frontend, wait_for_release};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_caller_of_a_local_route_is_named_and_served_but_one_of_a_cluster_ip_is_not_named() {
    let (lab, config) = (
        Lab::start(),
        scratch::file("rules", "[{name: a, ports: [8501]}]"),
    );
    let node = lab.node_with(Shape::Bridged, Family::Dual);
    let single = ["198.18.100.7", "2001:db8:100::7"].map(ip);
    let in_prefix = ["198.18.101.7", "2001:db8:101::7"].map(ip);
    node.ip_batch(
        "route add local 198.18.100.7 dev eth0\nroute add local 2001:db8:101::/64 dev lo",
    );
    node.launch().args(["--config"]).args([&config]).start();
    node.ip_batch(
        "route add local 2001:db8:100::7 dev eth0\nroute add local 198.18.101.0/24 dev lo",
    );
    let (agent, pod) = (agent_with_host_ports(&node), node.pod());
    // As kube-proxy does, beside the route of a transparent proxy, which makes no address the node's.
    node.sh(&format!(
        "iptables -t nat -I PREROUTING -d 198.18.102.7 -j DNAT --to-destination {}
         ip route add local 198.18.102.0/24 dev lo table 100",
        agent.ip()
    ));
    wait_until_listening(&node);
    let call = |addresses: &[IpAddr]| {
        for &address in addresses {
            assert_eq!(pod.dial(address, 8501), Reached(agent.id()), "{address}");
        }
    };
    let wait_until_named = |addresses: &[IpAddr]| {
        let named = addresses.iter().map(|&address| {
            let source = pod.ips()[usize::from(address.is_ipv6())];
            let needs = format!("addresses:{}", IpNet::from(address));
            line(source, (address, 8501), &needs)
        });
        eventually(|| outline(&seen(&node)), named.collect());
    };
    let choose = |addresses| {
        let rules = json!([{"name": "a", "ports": [8501], "addresses": addresses}]);
        fs::write(&config, rules.to_string()).unwrap();
    };

    let all = [single, in_prefix].concat();
    call(&[ip("198.18.102.7")]);
    call(&all);
    wait_until_named(&all);
    choose(json!(["all"]));
    wait_until_named(&in_prefix);
    choose(json!([
        "node",
        "198.18.100.0/24",
        "2001:db8:100::/64",
        in_prefix[0],
        in_prefix[1]
    ]));
    wait_until_named(&[]);
    node.unmap_host_ports(&agent, &HOST_PORTS);
    call(&all);
}

#[test]
fn a_local_route_is_a_frontend_until_it_or_its_interface_goes() {
    let lab = Lab::start();
    let node = lab.node_with(Shape::Bridged, Family::Dual);
    let node = node.redirecting_with(&[
        "--port=8501/udp",
        "--port=8501",
        "--address=all",
        "--allow-from=0.0.0.0/0",
        "--allow-from=::/0",
    ]);
    let (agent, outside) = (node.agent().start(), lab.outside());
    node.ip_batch("link add vip up type bridge");
    let addresses = ["198.18.100.7", "2001:db8:100::7"].map(ip);
    let add = |address| {
        node.ip_batch(&format!("route add local {address} dev vip"));
        wait_for_frontend(&node, address, 8501, "redirected");
    };

    for (address, via) in addresses.into_iter().zip(node.ips()) {
        outside.ip_batch(&format!("route add {address} via {via}"));
        add(address);
        for caller in [&outside, &**node] {
            assert_eq!(caller.dial(address, 8501), Reached(agent.id()), "{address}");
            assert_eq!(
                caller.dial_udp(address, 8501),
                Reached(agent.id()),
                "{address}"
            );
        }
        node.ip_batch(&format!("route delete local {address} dev vip"));
        wait_for_release(&node, address, 8501);
    }
    // The kernel does not announce that this one goes.
    add(addresses[0]);
    node.ip_batch("link delete vip");
    wait_for_release(&node, addresses[0], 8501);
}

/// A namespace on a subnet of its own, which by default is no pod. It calls from an address that is
/// only routed to it, as a VM's is.
fn guest(node: &Node, source: &str) -> Host {
    let guest = Host::new(Cgroup::threaded("guest"), vec![ip(source)]);
    node.ip_batch(&format!(
        "link add guest0 up type veth peer name eth0 netns {}
         address add 198.18.1.1/24 dev guest0",
        guest.netns_path()
    ));
    guest.ip_batch(&format!(
        "link set eth0 up
         address add 198.18.1.2/24 dev eth0
         address replace {source} dev lo
         route add default via 198.18.1.1 src {source}"
    ));
    node.ip_batch(&format!(
        "link show dev guest0\nroute add {source} dev guest0"
    ));
    guest
}

/// Asserts that a caller that the socket path does not see is named with `needs`, while the packet
/// path is not loaded, and that it is served once the rule has that.
fn assert_advice_serves(node: &Node, flags: &[&str], caller: &Host, needs: &str) {
    let config = scratch::file("rules", "[{name: a}]");
    let launch = node.launch().args(flags).args(["--config"]).args([&config]);
    launch.start();
    let agent = agent_with_host_ports(node);
    wait_until_listening(node);
    assert_eq!(node.status()["interfaces"], json!([]));

    assert_eq!(caller.dial(node.ip(), 8501), Reached(agent.id()));
    let named = line(caller.ip(), (node.ip(), 8501), needs);
    eventually(|| outline(&seen(node)), [named].into());

    let advice = match needs.split_once(':').unwrap() {
        ("allowFrom", range) => format!("allowFrom: [{range}]"),
        (key, value) => format!("{key}: {value}"),
    };
    fs::write(&config, format!("[{{name: a, {advice}}}]")).unwrap();
    eventually(|| outline(&seen(node)), BTreeSet::new());
    node.unmap_host_ports(&agent, &HOST_PORTS);
    eventually(|| caller.dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn a_caller_behind_a_veth_that_is_no_pods_is_outside() {
    let lab = Lab::start();
    let node = lab.node();
    let caller = guest(&node, "198.18.1.2");
    assert_advice_serves(&node, &[], &caller, &allow_from(caller.ip()));
}

#[test]
fn a_recorded_pod_behind_an_interface_that_is_named_as_an_uplink_is_outside() {
    let lab = Lab::start();
    let node = lab.node();
    let pod = node.workload().recorded().create();
    let caller = pod.with_cgroup(Cgroup::threaded("sandbox"));
    let flags = ["--uplinks", pod.interface()];
    assert_advice_serves(&node, &flags, &caller, &allow_from(caller.ip()));
}

#[test]
fn whoever_is_behind_an_interface_that_is_named_as_a_pods_is_a_pod() {
    let lab = Lab::start();
    let node = lab.node();
    let caller = guest(&node, "198.18.2.2");
    let flags = ["--pod-interfaces=veth*", "--pod-interfaces=guest*"];
    assert_advice_serves(&node, &flags, &caller, "datapath:packet");
}
