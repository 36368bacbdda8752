//! Other tc programs on the same interfaces.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use lab::bpf::{Hook, Kind, Program};
use lab::{Reached, Shape, Status, Value, eventually};

use crate::kernel::{entries, programs};
use crate::site::{Attach, GOSSIP, STATS, Site, on_every_site};

/// The length of an IPv4 UDP payload that the other program drops.
const FORBIDDEN: usize = 1000;
const HEADERS: usize = 14 + 20 + 8;
const TC_ACT_OK: i32 = 0;
const TC_ACT_SHOT: i32 = 2;

/// Puts a program on the ingress of the pod's interface, as a CNI would. It drops frames of one
/// length, and accepts the others in the way that lets no later program run.
fn install(site: &Site, name: &str, attach: Attach) -> Option<OwnedFd> {
    let length = (0, (HEADERS + FORBIDDEN) as i32);
    let program = Program::comparing(Kind::CLASSIFIER, name, length, [TC_ACT_SHOT, TC_ACT_OK]);
    let interface = site.pod.interface();
    if attach == Attach::Tcx {
        return Some(program.attach(&site.node, site.node.ifindex(interface), Hook::Ingress));
    }
    site.node.sh(&format!(
        "tc qdisc replace dev {interface} clsact
         tc filter add dev {interface} ingress bpf direct-action object-pinned {}",
        program.pin().display()
    ));
    None
}

fn names(site: &Site) -> Vec<String> {
    let programs = programs(&site.node, site.pod.interface(), Hook::Ingress);
    programs.into_iter().map(|program| program.name).collect()
}

#[test]
fn another_program_runs_after_ours_and_outlasts_it() {
    on_every_site(|site| {
        let _earlier = install(site, "earlier", site.attach);
        let agent = site.serve();
        let _later = install(site, "later", Attach::Clsact);
        assert_eq!(names(site)[0], "redirect_in");

        site.assert_served_by(&agent);
        let (sender, received) = (
            site.calls_from(&site.pod, STATS)[0].connected(),
            agent.server().datagrams(),
        );
        sender.socket.send(&[0; FORBIDDEN]).unwrap();
        sender.ask(5);
        assert_eq!(agent.server().datagrams(), received + 1);

        site.loader().terminate();
        site.node.cli(&["uninstall"]).ok();
        let mut left = names(site);
        left.sort();
        assert_eq!(left, ["earlier", "later"]);
    });
}

/// The `bandwidth` plugin cannot add its `ingress` qdisc to an interface that has clsact.
#[test]
fn a_new_pods_interface_gets_no_qdisc_while_its_cni_may_be_at_work() {
    on_every_site(|site| {
        let (agent, began) = (site.serve(), Instant::now());
        let pod = site.node.sandbox();

        site.calls_from(&pod, STATS)[0].wait_for_udp(agent.id());
        let took = began.elapsed();

        let qdiscs = site
            .node
            .sh(&format!("tc qdisc show dev {}", pod.interface()));
        assert_eq!(qdiscs.contains("clsact"), site.attach == Attach::Clsact);
        assert!(site.attach == Attach::Tcx || took >= Duration::from_secs(1));
    });
}

/// The frontends that carry the warning `unsupported`, by protocol.
fn unsupported(status: &Status) -> Vec<String> {
    let is_warned = |frontend: &&Value| {
        frontend["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|warning| warning["code"] == "unsupported")
    };
    let warned = status.frontends().iter().filter(is_warned);
    warned
        .map(|frontend| frontend["protocol"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn a_cni_that_forwards_with_ebpf_makes_packet_path_frontends_unsupported() {
    on_every_site(|site| {
        let agent = site.agent().create();
        let launch = site
            .bare_launch(&site.node)
            .args(["--port=8301", "--port=8301/udp"]);
        let _harmless = install(site, "bandwidth", Attach::Clsact);
        let loader = launch.start();
        assert!(unsupported(&site.node.status()).is_empty());

        // Cilium uses tcx where it can, and Calico may use clsact, whichever way we attach.
        let (name, attach) = match site.node.shape() {
            Shape::Bridged => ("cil_from_container", Attach::Tcx),
            Shape::Routed => ("cali_tc_preamble", Attach::Clsact),
        };
        let _cni = install(site, name, attach);

        eventually(
            || unsupported(&site.node.status()),
            vec!["udp".to_owned(); 2],
        );
        eventually(|| loader.metrics().sum("unsupported_frontends", &[]), 2.0);
        assert!(site.node.cli(&["status"]).ok().contains(&name[..15]));
        let doctor = launch.doctor();
        assert!(
            doctor
                .stdout
                .lines()
                .any(|line| !line.starts_with("ok") && line.contains(&name[..15])),
            "{doctor:#?}"
        );
        // The socket path does not depend on the CNI.
        for call in site.calls_from(&site.pod, GOSSIP) {
            assert_eq!(call.connect().greeting.id, agent.id());
        }
    });
}

#[test]
fn pods_keep_the_socket_path_where_the_packet_path_would_not_serve_them() {
    for is_bypassed in [true, false] {
        let site = &Site::new(Shape::Routed, Attach::Tcx);
        let _cni = is_bypassed.then(|| install(site, "cil_from_container", Attach::Tcx));
        let roles = (!is_bypassed).then_some("--pod-interfaces=none*");
        let agent = site.agent().create();
        site.launch().args(roles).start();

        for call in site.calls_from(&site.pod, STATS) {
            assert_eq!(call.dial(), Reached(agent.id()), "{call}");
        }
        // Only the packet path tracks connections.
        assert_eq!(entries(&site.node, "flows"), 0);
    }
}
