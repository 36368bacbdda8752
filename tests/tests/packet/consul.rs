//! Real Consul agents behind the packet path.

use std::net::IpAddr;

use lab::{Consul, Host, Pod, Value, eventually, json, wait_until};

use crate::site::{Site, allow, on_every_site};

/// What memberlist logs when a probe is answered only over TCP, or not at all.
const COMPLAINTS: [&str; 3] = [
    "other probes failed",
    "no acks received",
    "Refuting a suspect",
];
const ALIVE: u64 = 1;

fn gossip_timing() -> Value {
    json!({"probe_interval": "1500ms", "probe_timeout": "1400ms"})
}

/// A client that advertises its node's address, as the chart's `exposeGossipPorts` has it.
fn start_client(site: &Site, family: usize) -> (Pod, Consul) {
    let pod = site.node.agent().silent().unready().start();
    let client = Consul::on(&pod)
        .name("client")
        .set("node_id", json!("11111111-2222-3333-4444-555555555555"))
        .set("bind_addr", json!(pod.ips()[family]))
        .set("advertise_addr", json!(site.node.ips()[family]))
        .set("gossip_lan", gossip_timing())
        .client_of(site.outside.ips()[family])
        .start();
    (pod, client)
}

/// The status and address of each member, as the agent on `host` has them.
fn members(host: &Host) -> Vec<(IpAddr, u64)> {
    let list = host
        .http_get("http://127.0.0.1:8500/v1/agent/members")
        .unwrap()
        .json();
    let member = |member: &Value| {
        (
            member["Addr"].as_str().unwrap().parse().unwrap(),
            member["Status"].as_u64().unwrap(),
        )
    };
    let mut members: Vec<_> = list.as_array().unwrap().iter().map(member).collect();
    members.sort();
    members
}

/// Waits until the server has sent `count` more datagrams: probes, acknowledgements and gossip.
fn wait_for_datagrams(server: &Host, count: u64) {
    let sent = || -> u64 {
        let counter = server.sh("nft --json list counter inet gossip sent");
        serde_json::from_str::<Value>(&counter).unwrap()["nftables"][1]["counter"]["packets"]
            .as_u64()
            .unwrap()
    };
    let goal = sent() + count;
    wait_until("more gossip", || sent() >= goal);
}

fn a_server_outside_keeps_a_client_alive(site: &Site, family: usize) {
    let (node_ip, server_ip) = (site.node.ips()[family], site.outside.ips()[family]);
    site.outside.sh("nft 'table inet gossip { counter sent { }; chain output { type filter hook output priority 0; udp dport 8301 counter name sent; }; }'");
    site.launch().start();
    let server = Consul::on(&site.outside)
        .server()
        .set("bind_addr", json!(server_ip))
        .set("gossip_lan", gossip_timing())
        .start();

    for _ in 0..2 {
        let (pod, client) = start_client(site, family);
        let both_alive = vec![(node_ip, ALIVE), (server_ip, ALIVE)];
        eventually(|| members(&pod), both_alive.clone());
        eventually(|| members(&site.outside), both_alive.clone());
        // Probes that began before the client did are no steady state.
        wait_for_datagrams(&site.outside, 6);
        let marks = [&server, &client].map(|consul| (consul, consul.log().len()));

        wait_for_datagrams(&site.outside, 12);

        for (consul, mark) in marks {
            let log = &consul.log()[mark..];
            assert!(!COMPLAINTS.iter().any(|text| log.contains(text)), "{log}");
        }
        assert_eq!(members(&site.outside), both_alive);
        // A join is gossip over TCP.
        let url = format!(
            "http://127.0.0.1:8500/v1/agent/join/{}",
            std::net::SocketAddr::new(node_ip, 8301)
        );
        let joined = site.outside.http_put(&url, "").unwrap();
        assert_eq!(joined.status, 200, "{}", joined.body);

        drop(client);
        pod.delete();
    }
}

#[test]
fn a_server_outside_keeps_an_unready_client_and_its_successor_alive_over_ipv4() {
    on_every_site(|site| a_server_outside_keeps_a_client_alive(site, 0));
}

#[test]
fn a_server_outside_keeps_an_unready_client_and_its_successor_alive_over_ipv6() {
    on_every_site(|site| a_server_outside_keeps_a_client_alive(site, 1));
}

#[test]
fn dig_is_answered_at_the_dns_port() {
    on_every_site(|site| {
        let pod = site.node.agent().silent().create();
        let consul = Consul::on(&pod).set("client_addr", json!("::")).start();
        site.launch()
            .args(["--port=8600", "--port=8600/udp"])
            .start();
        let dig = |caller: &Host, options: &str| {
            caller.sh(&format!(
                "dig +short +tries=1 +time=20 {options} {}.node.consul",
                consul.name()
            ))
        };
        let answer = format!("{}\n", pod.ip());
        eventually(|| dig(&pod, "@127.0.0.1 -p 8600"), answer.clone());

        for call in site.calls(8600) {
            for transport in ["+notcp", "+tcp"] {
                let options = format!("{transport} @{} -p 8600", call.to.ip());
                assert_eq!(dig(&call.caller, &options), answer, "{call}");
            }
        }
    });
}

#[test]
fn a_controller_on_another_node_registers_a_service_with_this_nodes_agent_only() {
    on_every_site(|site| {
        let other = site.second_node();
        let agents = [&site.node, &other].map(|node| {
            let pod = node.agent().silent().create();
            site.bare_launch(node)
                .args(allow(site.lab.node_ranges()))
                .start();
            (
                Consul::on(&pod).set("client_addr", json!("::")).start(),
                pod,
            )
        });
        let controller = other.pod();

        for (to, name) in site.frontends(8500).iter().zip(["four", "six"]) {
            let url = format!("http://{to}/v1/agent/service/register");
            let response = controller
                .http_put(&url, &json!({"Name": name}).to_string())
                .unwrap();
            assert_eq!(response.status, 200, "{}", response.body);
        }

        let services = agents.each_ref().map(|(_, pod)| {
            let services = pod
                .http_get("http://127.0.0.1:8500/v1/agent/services")
                .unwrap()
                .json();
            services
                .as_object()
                .unwrap()
                .keys()
                .cloned()
                .collect::<Vec<_>>()
        });
        assert_eq!(services, [vec!["four", "six"], vec![]]);
    });
}
