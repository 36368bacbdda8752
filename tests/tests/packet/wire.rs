//! What is hard about rewriting packets: fragments, path MTU, options and checksums.

use std::net::IpAddr;
use std::os::fd::AsRawFd;

use ipnet::IpNet;
use lab::{Cgroup, Host, Pod, Refused, Shape, eventually, set_option};

use crate::call::Call;
use crate::site::{GOSSIP, STATS, Site, allow, on_every_site};

/// Makes every host compute and verify checksums. A veth otherwise carries packets that have none.
fn turn_offload_off(site: &Site, agent: &Pod) {
    let off = |interface: &str| format!("ethtool -K {interface} tx off rx off >/dev/null\n");
    for host in [&**site.pod, &***agent, &site.outside] {
        host.sh(&off("eth0"));
    }
    site.node
        .sh(&["eth0", site.pod.interface(), agent.interface()]
            .map(off)
            .concat());
}

#[test]
fn large_datagrams_go_both_ways() {
    on_every_site(|site| {
        let agent = site.serve();

        for call in [site.calls(GOSSIP), site.calls(STATS)].concat() {
            let sender = call.connected();
            // Also each side of the sizes at which a call and then its answer stop fitting the MTU.
            for length in [8192, 8192, 60_000, 0].into_iter().chain(1420..1480) {
                assert_eq!(sender.ask(length).id, agent.id());
            }
        }
    });
}

#[test]
fn a_batch_of_datagrams_in_one_send_is_delivered_as_each() {
    on_every_site(|site| {
        let agent = site.serve();

        for (earlier, call) in site.calls(STATS).iter().enumerate() {
            let sender = call.connected();
            set_option(
                &sender.socket,
                libc::SOL_UDP,
                libc::UDP_SEGMENT,
                &1000_i32.to_ne_bytes(),
            );
            sender.socket.send(&[0; 8000]).unwrap();
            eventually(|| agent.server().datagrams(), 8 * (earlier + 1));
        }
    });
}

#[test]
fn checksums_are_right_with_offload_off() {
    on_every_site(|site| {
        let agent = site.serve();
        turn_offload_off(site, &agent);

        for port in [GOSSIP, STATS] {
            for call in [site.calls(port), site.calls_from(&agent, port)].concat() {
                call.expect(call.connect().echo(200_000));
                for length in [0, 1, 1001, 8192] {
                    assert_eq!(call.connected().ask(length).id, agent.id());
                }
            }
        }

        agent.delete_object();
        site.node.wait_for_no_backend();
        site.calls(STATS)
            .iter()
            .for_each(|call| assert_eq!(call.dial(), Refused, "{call}"));
    });
}

#[test]
fn a_zero_udp_checksum_stays_zero() {
    on_every_site(|site| {
        let agent = site.serve();
        turn_offload_off(site, &agent);

        // IPv6 forbids it. Mended like any other, it would be wrong, and the agent would drop it.
        for call in site.calls(STATS).iter().filter(|call| call.to.is_ipv4()) {
            let sender = call.connected();
            set_option(
                &sender.socket,
                libc::SOL_SOCKET,
                libc::SO_NO_CHECK,
                &1_i32.to_ne_bytes(),
            );
            for length in [5, 8192] {
                assert_eq!(sender.ask(length).id, agent.id());
            }
        }
    });
}

/// Has a socket send padding as IPv4 options, or as two IPv6 extension headers.
fn add_options(call: &Call, socket: &impl AsRawFd) {
    if call.to.is_ipv4() {
        set_option(
            socket,
            libc::IPPROTO_IP,
            libc::IP_OPTIONS,
            &[libc::IPOPT_NOOP; 12],
        );
    } else {
        let padded = [0, 0, 1, 4, 0, 0, 0, 0];
        set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_HOPOPTS, &padded);
        set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, &padded);
    }
}

#[test]
fn ip_options_and_extension_headers_are_skipped() {
    on_every_site(|site| {
        let agent = site.serve();
        turn_offload_off(site, &agent);

        for call in site.calls(STATS) {
            let (socket, sender) = (call.tcp_socket(0), call.connected());
            add_options(&call, &socket);
            add_options(&call, &sender.socket);

            call.expect(call.expect(call.connect_with(socket)).echo(100_000));
            for length in [5, 8192] {
                assert_eq!(sender.ask(length).id, agent.id());
            }
        }
    });
}

/// A host behind the outside host, which forwards no more than 1,280 bytes towards it.
/// Its own interface has the usual MTU, so TCP's handshake gives no hint.
fn behind_a_narrow_path(site: &Site) -> Host {
    let parse = |ips: [&str; 2]| ips.map(|ip| ip.parse::<IpAddr>().unwrap());
    let (ips, gateways) = (
        parse(["192.168.2.2", "fd00:cccc::2"]),
        parse(["192.168.2.1", "fd00:cccc::1"]),
    );
    let (far, router) = (
        Host::new(Cgroup::threaded("far"), ips.to_vec()),
        &site.outside,
    );
    router.sysctl("net/ipv4/ip_forward", "1");
    router.sysctl("net/ipv6/conf/all/forwarding", "1");
    router.ip_batch(&format!(
        "link add far up type veth peer name eth0 netns {}",
        far.netns_path()
    ));
    far.ip_batch("link set eth0 up\nlink show dev eth0");
    for ((ip, gateway), next_hop) in ips.iter().zip(gateways).zip(router.ips()) {
        router.ip_batch(&format!(
            "link show dev far\naddress add {gateway} dev far\nroute add {ip} dev far mtu lock 1280"
        ));
        far.ip_batch(&format!(
            "address add {ip} dev eth0\nroute add default via {gateway} dev eth0 onlink"
        ));
        site.node
            .ip_batch(&format!("route add {ip} via {next_hop}"));
    }
    far
}

fn knows_the_mtu(host: &Host, towards: IpAddr) -> bool {
    host.sh(&format!("ip route get {towards}"))
        .contains("mtu 1280")
}

#[test]
fn the_agent_learns_of_a_smaller_mtu_on_the_way_back() {
    on_every_site(|site| {
        let (agent, far) = (site.agent().create(), behind_a_narrow_path(site));
        turn_offload_off(site, &agent);
        site.launch()
            .args(allow(far.ips().iter().map(|&ip| IpNet::from(ip))))
            .start();

        for call in site.calls_from(&far, STATS) {
            call.expect(call.connect().echo(4 << 20));
            assert!(knows_the_mtu(&agent, call.from()));

            // And from a datagram alone, which is lost in the process.
            agent.sh("ip route flush cache; ip -6 route flush cache");
            call.connected().socket.send(&[0; 1400]).unwrap();
            eventually(|| knows_the_mtu(&agent, call.from()), true);
            assert_eq!(call.connected().ask(8192).id, agent.id());
        }
    });
}

#[test]
fn the_caller_learns_of_a_smaller_mtu_on_the_way_in() {
    on_every_site(|site| {
        let agent = site.serve();
        turn_offload_off(site, &agent);
        let interface = match site.node.shape() {
            Shape::Bridged => "cni0",
            Shape::Routed => agent.interface(),
        };
        for ip in agent.ips() {
            site.node
                .ip_batch(&format!("route replace {ip} dev {interface} mtu lock 1280"));
        }

        for call in site.calls_from(&site.outside, STATS) {
            call.expect(call.connect().echo(4 << 20));
            assert!(knows_the_mtu(&site.outside, call.to.ip()));
            assert_eq!(call.connected().ask(8192).id, agent.id());
        }
    });
}
