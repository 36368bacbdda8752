//! `status`, metrics and `--observe` on the packet path.

use lab::json;

use crate::site::{GOSSIP, STATS, on_every_site};

#[test]
fn status_and_metrics_count_each_datagram_and_each_connection_once() {
    on_every_site(|site| {
        site.serve();

        for call in site.calls(STATS) {
            call.expect(call.connect().echo(100_000));
            let sender = call.connected();
            sender.ask(5);
            sender.ask(8192);
        }

        let metrics = site.loader().metrics();
        site.loader().kill();
        let status = site.node.status();
        for address in site.frontends(STATS) {
            let (tcp, udp) = (
                status.frontend(address.ip(), STATS),
                status.udp_frontend(address.ip(), STATS),
            );
            assert_eq!(
                [&tcp["paths"], &udp["paths"]],
                [&json!(["socket", "packet"]), &json!(["packet"])]
            );
            for (frontend, protocol, calls) in [(tcp, "tcp", 3), (udp, "udp", 6)] {
                assert_eq!(frontend["counters"]["redirected"], calls, "{frontend}");
                let labels = [("frontend", &*address.to_string()), ("protocol", protocol)];
                assert_eq!(
                    metrics.sum("calls_total", &labels),
                    f64::from(calls),
                    "{labels:?}"
                );
            }
        }
        let interfaces = status["interfaces"].as_array().unwrap();
        for (name, role) in [
            ("lo", "node"),
            ("eth0", "outside"),
            (site.pod.interface(), "pod"),
        ] {
            assert!(
                interfaces
                    .iter()
                    .any(|found| found["name"] == name && found["role"] == role),
                "{interfaces:?}"
            );
        }
    });
}

#[test]
fn observing_counts_calls_and_changes_none() {
    on_every_site(|site| {
        let (agent, listener) = (site.agent().create(), site.node.serve(&[GOSSIP]));
        site.answer_from_the_node_address();
        site.launch().args(["--observe"]).start();
        let call_all = || {
            site.calls(GOSSIP)
                .iter()
                .for_each(|call| call.assert_reaches(listener.id()))
        };
        let counts = |outcome| [site.count("tcp", outcome), site.count("udp", outcome)];

        call_all();
        assert_eq!(counts("would_redirect"), [6, 6]);

        agent.delete_object();
        site.node.wait_for_no_backend();
        call_all();
        assert_eq!(counts("would_refuse"), [6, 6]);
        assert_eq!([counts("redirected"), counts("refused")], [[0, 0]; 2]);
    });
}
