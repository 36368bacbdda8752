//! Which addresses and ports are claimed, and which are left alone.

use std::net::IpAddr;

use lab::{API_PORT, API_V4, Family, Lab, Node, Reached, Refused, Shape};

fn wait_until_left_alone(node: &Node, ip: IpAddr, port: u16, reason: &str) {
    node.wait_for_status(reason, |status| {
        let frontend = status.frontend(ip, port);
        frontend["state"] == "left_alone" && frontend["reason"]["code"] == reason
    });
}

#[test]
fn a_v4_mapped_address_reaches_the_agent_of_an_ipv4_node() {
    let lab = Lab::start();
    for family in [Family::V4, Family::Dual] {
        let node = lab.node_with(Shape::Bridged, family).redirecting();
        let (agent, pod) = (node.agent().start(), node.pod());
        let mapped: IpAddr = format!("::ffff:{}", node.ip()).parse().unwrap();
        let call = pod.connect(mapped, 8501).unwrap();

        assert_eq!(
            (call.greeting.id, call.greeting.peer.ip()),
            (agent.id(), pod.ip())
        );
        assert_eq!(call.stream.peer_addr().unwrap(), (mapped, 8501).into());
    }
}

#[test]
fn the_nodes_addresses_are_followed() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let (agent, pod) = (node.agent().start(), node.pod());
    // A cloud's external address is on no interface of the node.
    let outside = lab.outside();
    let (external, owner) = (outside.ip(), outside.serve(&[8501]));

    node.set_addresses(node.ips(), &[external]);
    node.wait_for_status("the new address", |status| {
        !status.frontend(external, 8501).is_null()
    });
    assert_eq!(pod.dial(external, 8501), Reached(agent.id()));

    node.set_addresses(node.ips(), &[]);
    node.wait_for_status("its removal", |status| {
        status.frontend(external, 8501).is_null()
    });
    lab::eventually(|| pod.dial(external, 8501), Reached(owner.id()));
    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn a_port_can_lead_to_another_number_or_to_a_name() {
    let lab = Lab::start();
    let flags = [
        "--port=1:9001",
        "--port=65535:grpc/tcp",
        "--port=8501:missing",
    ];
    let node = lab.node().redirecting_with(&flags);
    let agent = node
        .agent()
        .ports(&[])
        .named_port("grpc", 9002)
        .silent()
        .start();
    let servers = [9001, 9002, 8501, 8500].map(|port| agent.serve(&[port]));
    let pod = node.pod();

    for (port, server) in [1, 65535].into_iter().zip(&servers) {
        let call = pod.connect(node.ip(), port).unwrap();
        assert_eq!(call.greeting.id, server.id());
        assert_eq!(call.stream.peer_addr().unwrap().port(), port);
    }
    assert_eq!(pod.dial(node.ip(), 8501), Refused);
    assert_eq!(
        pod.dial(node.ip(), 8500),
        Refused,
        "the default ports are replaced"
    );
}

#[test]
fn a_host_network_agent_needs_no_translation() {
    let lab = Lab::start();
    let node = lab
        .node()
        .redirecting_with(&["--port=8501", "--port=443:8501"]);
    let (agent, pod) = (node.agent().host_network().start(), node.pod());
    wait_until_left_alone(&node, node.ip(), 8501, "host_network");

    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));
    assert_eq!(pod.dial(node.ip(), 443), Reached(agent.id()));
}

#[test]
fn a_host_port_of_another_pod_is_left_to_it_while_it_lives() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let (agent, pod) = (node.agent().start(), node.pod());
    let portmap = node.serve(&[8502]);
    let labels = [("app", "consul"), ("component", "server")];
    let server = node.agent().labels(&labels).host_port(8502).create();

    wait_until_left_alone(&node, node.ip(), 8502, "host_port_held");
    assert_eq!(pod.dial(node.ip(), 8502), Reached(portmap.id()));
    assert_eq!(pod.dial(node.ip(), 8501), Reached(agent.id()));

    server.delete();
    node.wait_for_status("the port", |status| {
        status.frontend(node.ip(), 8502)["state"] == "redirected"
    });
    assert_eq!(pod.dial(node.ip(), 8502), Reached(agent.id()));
}

#[test]
fn the_agents_own_host_port_is_no_conflict() {
    let lab = Lab::start();
    let node = lab.node().redirecting();
    let agent = node.agent().host_port(8501).start();

    assert_eq!(node.pod().dial(node.ip(), 8501), Reached(agent.id()));
}

#[test]
fn the_api_servers_own_address_is_never_claimed() {
    let lab = Lab::start();
    let node = lab.node();
    // As on a control-plane node.
    node.set_addresses(&[node.ip(), API_V4], &[]);
    let node = node.redirecting_with(&[&format!("--port={API_PORT}:8501")]);
    let agent = node.agent().start();
    wait_until_left_alone(&node, API_V4, API_PORT, "api_server");

    let url = format!("https://{API_V4}:{API_PORT}/version");
    assert_eq!(
        node.https_get(&url, lab.api().authority()).unwrap().status,
        200
    );
    assert_eq!(node.dial(node.ip(), API_PORT), Reached(agent.id()));
}

#[test]
fn a_loader_is_ready_with_no_agent_and_listens_where_it_is_told() {
    let lab = Lab::start();
    let node = lab.node();
    let loader = node.launch().listen(9000).start();

    assert_eq!(loader.get("/healthz").unwrap().status, 200);
    assert_eq!(loader.get("/readyz").unwrap().status, 200);
    assert_eq!(node.dial([127, 0, 0, 1], 9851), Refused);
    assert_eq!(node.pod().dial(node.ip(), 9000), Refused);
}
