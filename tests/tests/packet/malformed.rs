//! Broken and unrelated packets, put through the attached programs by the kernel's test run.

use std::net::{IpAddr, SocketAddr};

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use fastrand::Rng;
use lab::Host;
use lab::bpf::{Hook, Program};

use crate::kernel::programs;
use crate::raw::{self, Kind};
use crate::site::{STATS, STATS_TARGET, Site, ip_like, on_every_site};

const SEED: u64 = 8501;
const ROUNDS: usize = 2000;
const ETHERNET: usize = 14;
/// TC_ACT_UNSPEC.
const NEXT: i32 = -1;

/// One of the programs on one interface, and a sound frame that it translates.
struct Case {
    program: Program,
    ifindex: u32,
    kind: Kind,
    from: SocketAddr,
    to: SocketAddr,
}

fn frame(kind: Kind, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let ether_type = if to.is_ipv4() {
        [0x08, 0x00]
    } else {
        [0x86, 0xdd]
    };
    [
        &[2; 12][..],
        &ether_type,
        &raw::packet(kind, from, to, b"some payload"),
    ]
    .concat()
}

impl Case {
    fn sound(&self) -> Vec<u8> {
        frame(self.kind, self.from, self.to)
    }

    /// The offset of the TCP or UDP header.
    fn transport(&self) -> usize {
        ETHERNET + if self.to.is_ipv4() { 20 } else { 40 }
    }

    fn changes(&self, frame: &[u8]) -> bool {
        match self.program.test_run(self.ifindex, frame) {
            Ok((verdict, output)) => verdict != NEXT || output != frame,
            // Newer kernels do not run a frame that ends within the IP header.
            Err(_) if frame.len() < self.transport() => false,
            Err(error) => panic!("{error} for {frame:02x?}"),
        }
    }

    #[track_caller]
    fn assert_leaves_alone(&self, frame: &[u8]) {
        assert!(!self.changes(frame), "{frame:02x?} was changed");
    }
}

/// Checks a call and its reply, for each caller, family and protocol. Each comes out byte for byte
/// as if it had been built with the other address, so `check` has programs that do act.
fn for_each_case(site: &Site, check: impl Fn(&Case, &mut Rng) + Sync) {
    let agent = site.serve();
    let callers: [(&Host, _); 2] = [(&site.pod, site.pod.interface()), (&site.outside, "eth0")];
    let mut rng = Rng::with_seed(SEED);
    for (caller, interface) in callers {
        let ifindex = site.node.ifindex(interface);
        let [arriving, leaving] =
            [Hook::Ingress, Hook::Egress].map(|hook| programs(&site.node, interface, hook)[0].id);
        for frontend in site.frontends(STATS) {
            let own = SocketAddr::new(ip_like(caller, frontend.ip()), 40_000);
            let backend = SocketAddr::new(ip_like(&agent, frontend.ip()), STATS_TARGET);
            for kind in [Kind::Syn, Kind::Datagram] {
                for (id, [from, to], [new_from, new_to]) in [
                    (leaving, [backend, own], [frontend, own]),
                    (arriving, [own, frontend], [own, backend]),
                ] {
                    let case = Case {
                        program: Program::with_id(id),
                        ifindex,
                        kind,
                        from,
                        to,
                    };
                    site.node.run(|| {
                        // The call opens the flow that the reply needs.
                        Program::with_id(arriving)
                            .test_run(ifindex, &frame(kind, own, frontend))
                            .unwrap();
                        let (verdict, output) =
                            case.program.test_run(ifindex, &case.sound()).unwrap();
                        let expected = frame(kind, new_from, new_to);
                        assert_eq!(
                            (verdict, &output[ETHERNET..]),
                            (NEXT, &expected[ETHERNET..])
                        );
                        check(&case, &mut rng);
                    });
                }
            }
        }
    }
}

#[test]
fn truncated_packets_and_impossible_headers_come_out_unchanged() {
    on_every_site(|site| {
        for_each_case(site, |case, rng| {
            let sound = case.sound();
            for length in ETHERNET..sound.len() {
                case.assert_leaves_alone(&sound[..length]);
            }
            for _ in 0..ROUNDS / 10 {
                let mut broken = sound.clone();
                let (offset, bytes) = impossible_field(case, rng);
                broken[offset..offset + bytes.len()].copy_from_slice(&bytes);
                case.assert_leaves_alone(&broken);
            }
        });
    });
}

/// An offset in the sound frame, and what cannot be right there.
fn impossible_field(case: &Case, rng: &mut Rng) -> (usize, Vec<u8>) {
    let (transport, is_v4) = (case.transport(), case.to.is_ipv4());
    // IPv4's length counts its own header, and IPv6's does not.
    let (length_field, counted) = if is_v4 {
        (ETHERNET + 2, 20)
    } else {
        (ETHERNET + 4, 0)
    };
    let room = (case.sound().len() - transport) as u16;
    let word = |offset, value: u16| (offset, value.to_be_bytes().to_vec());
    match (rng.u8(..6), case.kind) {
        // The version, and then the length of the IPv4 header.
        (0, _) => (
            ETHERNET,
            vec![case.sound()[ETHERNET] ^ (rng.u8(1..16) << 4)],
        ),
        (1, _) => (ETHERNET, vec![0x40 | rng.u8(..5)]),
        // A packet longer than its frame, or too short for a transport header.
        (2, _) => word(length_field, rng.u16(counted + room + 1..)),
        (3, _) => word(length_field, rng.u16(..counted + 8)),
        // A transport header that claims too little, or too much.
        (4, Kind::Syn) => (transport + 12, vec![rng.u8(..5) << 4]),
        (_, Kind::Syn) => (transport + 12, vec![rng.u8(room as u8 / 4 + 1..16) << 4]),
        (4, Kind::Datagram) => word(transport + 4, rng.u16(..8)),
        (_, Kind::Datagram) => word(transport + 4, rng.u16(room + 1..)),
    }
}

#[test]
fn a_packet_with_random_damage_is_changed_only_if_it_is_still_a_sound_call_or_reply() {
    on_every_site(|site| {
        for_each_case(site, |case, rng| {
            let (sound, mut changed) = (case.sound(), 0);
            for _ in 0..ROUNDS {
                let mut damaged = sound.clone();
                for _ in 0..rng.u8(1..4) {
                    damaged[rng.usize(ETHERNET - 2..sound.len())] = rng.u8(..);
                }
                if case.changes(&damaged) {
                    changed += 1;
                    assert!(is_ours(case, &damaged), "{damaged:02x?} was changed");
                }
            }
            assert!((1..ROUNDS).contains(&changed), "{changed} were changed");
        });
    });
}

/// Whether an independent parser finds the frontend as the destination, or the backend as the source.
fn is_ours(case: &Case, frame: &[u8]) -> bool {
    let Ok(packet) = SlicedPacket::from_ethernet(frame) else {
        return false;
    };
    let ips: [IpAddr; 2] = match &packet.net {
        Some(NetSlice::Ipv4(ip)) => {
            [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)
        }
        Some(NetSlice::Ipv6(ip)) => {
            [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)
        }
        _ => return false,
    };
    let ports = match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) => [tcp.source_port(), tcp.destination_port()],
        Some(TransportSlice::Udp(udp)) => [udp.source_port(), udp.destination_port()],
        // The parser looks no further into a fragment.
        None if packet.is_ip_payload_fragmented() => [case.from.port(), case.to.port()],
        _ => return false,
    };
    let [from, to] = [0, 1].map(|side| SocketAddr::new(ips[side], ports[side]));
    if case.to.port() == STATS {
        to == case.to
    } else {
        (from, to) == (case.from, case.to)
    }
}

#[test]
fn unrelated_packets_come_out_unchanged() {
    on_every_site(|site| {
        for_each_case(site, |case, rng| {
            let other_ip = |rng: &mut Rng| match case.to {
                SocketAddr::V4(_) => IpAddr::from([192, 168, rng.u8(..), rng.u8(..)]),
                SocketAddr::V6(_) => IpAddr::from([0xfd01, 0, 0, 0, 0, 0, 0, rng.u16(..)]),
            };
            let protocol_field = ETHERNET + if case.to.is_ipv4() { 9 } else { 6 };
            for _ in 0..ROUNDS / 10 {
                let other_port = SocketAddr::new(case.to.ip(), rng.u16(10_000..40_000));
                case.assert_leaves_alone(&frame(case.kind, case.from, other_port));
                let other_host = SocketAddr::new(other_ip(rng), case.to.port());
                case.assert_leaves_alone(&frame(case.kind, case.from, other_host));

                let mut noise = case.sound();
                rng.fill(&mut noise[ETHERNET + 1..]);
                case.assert_leaves_alone(&noise);
            }
            for protocol in (0..=u8::MAX).filter(|protocol| ![6, 17].contains(protocol)) {
                let mut other = case.sound();
                other[protocol_field] = protocol;
                case.assert_leaves_alone(&other);
            }
            // ARP, a VLAN tag, and MPLS.
            for ether_type in [0x0806_u16, 0x8100, 0x8847] {
                let mut other = case.sound();
                other[ETHERNET - 2..ETHERNET].copy_from_slice(&ether_type.to_be_bytes());
                case.assert_leaves_alone(&other);
            }
        });
    });
}
