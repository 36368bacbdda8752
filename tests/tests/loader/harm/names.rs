//! The kernel takes any bytes as an interface's name or alias, or as an address's label.

use std::net::IpAddr;

use lab::{Reached, eventually};

use super::{BOTH_PATHS, PORT, on_both_shapes};

/// For a shell: a byte that UTF-8 never has.
const BAD: &str = r"$(printf '\377')";

#[test]
fn text_that_is_not_utf8_hides_no_interface_and_no_address() {
    on_both_shapes(|site| {
        let agent = site.agent().create();
        let (aliased, renamed) = (&site.pod, site.node.pod());
        let (veth, name) = (renamed.interface(), format!("odd{BAD}"));
        site.sh(&format!(
            "ip link set {} alias {BAD}; ip link set {} alias {BAD}
            routes=$(ip route show dev {veth} | cut -d' ' -f1)
            ip link set {veth} down; ip link set {veth} name {name}; ip link set {name} up
            for route in $routes; do ip route add $route dev {name}; done",
            agent.interface(),
            aliased.interface(),
        ));
        let launch = site.launch().args(BOTH_PATHS).args(["--address=all"]);
        launch.start();

        for caller in [aliased, &renamed] {
            eventually(|| caller.dial_udp(site.ip(), PORT), Reached(agent.id()));
        }
        let status = site.status();
        let backend = &status.frontend(site.ip(), PORT)["backend"];
        assert_eq!(backend["interface"], agent.interface());

        let labelled = IpAddr::from([198, 18, 200, 1]);
        site.sh(&format!("ip address add {labelled} dev lo label lo:{BAD}"));
        eventually(|| aliased.dial(labelled, PORT), Reached(agent.id()));
        site.assert_ready(&launch);
    });
}
