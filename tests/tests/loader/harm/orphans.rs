//! With no agent and no loader, a frontend stands aside for a hostPort that is put back.

use lab::{Host, Reached, Refused, eventually, json, scratch};

use super::{BOTH_PATHS, PORT, Site, on_both_shapes};

/// Replaces the agent by one with a hostPort, and waits until that serves.
fn restore_host_port(site: &Site, old: &lab::Pod) {
    old.delete();
    let new = site.agent().host_port(PORT).create();
    site.map_host_port(&new, PORT);
    site.wait_for_calls(Reached(new.id()));
    for caller in [&site.pod as &Host, site] {
        for &ip in site.ips() {
            assert_eq!(caller.dial_udp(ip, PORT), Reached(new.id()), "to {ip}");
        }
    }
    let status = site.status();
    assert_eq!(
        status.frontend(site.ip(), PORT)["reason"]["code"],
        "standing_aside"
    );
}

#[test]
fn with_the_loader_dead_a_restored_host_port_serves() {
    std::thread::scope(|scope| {
        for datapath in ["--datapath=socket", "--datapath=packet"] {
            scope.spawn(move || {
                on_both_shapes(|site| {
                    let old = site.agent().create();
                    site.launch()
                        .args(BOTH_PATHS)
                        .args([datapath])
                        .start()
                        .kill();
                    restore_host_port(site, &old);
                });
            });
        }
    });
}

#[test]
fn a_host_listeners_port_and_a_services_addresses_go_on_refusing() {
    on_both_shapes(|site| {
        let name = scratch::unique("agents");
        let ports = [8500, PORT].map(|port| json!({"name": format!("p{port}"), "port": port}));
        let service = json!({"metadata": {"name": name}, "spec": {
            "selector": {"component": "client"}, "ports": ports,
        }});
        let service = site
            .api()
            .create("/api/v1/namespaces/consul/services", &service);
        let cluster_ip = service["spec"]["clusterIP"].as_str().unwrap();
        let (agent, elsewhere) = (site.agent().create(), site.lab.node().agent().create());
        // What kube-proxy would make of it.
        let to = elsewhere.ip();
        site.sh(&format!(
            "iptables -t nat -A PREROUTING -d {cluster_ip} -j DNAT --to {to}"
        ));
        let flags = [&format!("--service=consul/{name}"), "--port=8500,8501"];
        let loader = site.launch().args(flags).start();
        let listener = site.serve(&[PORT]);
        loader.terminate();

        agent.stop();
        let late_listener = site.serve(&[8500]);
        eventually(
            || site.pod.dial(site.ip(), 8500),
            Reached(late_listener.id()),
        );

        site.assert_calls(Refused);
        let cluster_ip: std::net::IpAddr = cluster_ip.parse().unwrap();
        assert_eq!(site.pod.dial(cluster_ip, PORT), Refused);
        assert_eq!(listener.connections() + elsewhere.server().connections(), 0);
    });
}
