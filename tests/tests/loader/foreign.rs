//! Somebody else's eBPF programs.

use std::io::ErrorKind;
use std::path::PathBuf;

use lab::bpf::{Kind, Program};
use lab::{Failed, Node, Pod, ask};

const FORBIDDEN_PORT: u16 = 9;
/// The length of a UDP payload that the filter drops, and of the headers before it.
const FORBIDDEN_PAYLOAD: usize = 1000;
const HEADERS: usize = 14 + 20 + 8;

/// A firewall for one pod's node: one program on the node's cgroup, and one on the pod's interface.
pub struct Firewall {
    node: Node,
    pod: Pod,
    pub connect_pin: PathBuf,
}

impl Firewall {
    pub fn install(node: &Node, pod: &Pod) -> Self {
        // `user_port` is at offset 24 of the context, and the verdict 0 gives EPERM.
        let port = (24, FORBIDDEN_PORT.to_be().into());
        let connect_pin = Program::comparing(Kind::CONNECT4, "foreign", port, [0, 1]).pin();
        let (cgroup, pin) = (node.root_cgroup().path().display(), connect_pin.display());
        node.bpftool(&format!(
            "cgroup attach {cgroup} connect4 pinned {pin} multi"
        ));

        // `len` is at offset 0. The verdicts are TC_ACT_SHOT and TC_ACT_UNSPEC.
        let length = (0, (HEADERS + FORBIDDEN_PAYLOAD) as i32);
        let filter = Program::comparing(Kind::CLASSIFIER, "foreign", length, [2, -1]).pin();
        let (interface, pin) = (pod.interface(), filter.display());
        node.sh(&format!(
            "tc qdisc replace dev {interface} clsact
             tc filter add dev {interface} ingress bpf direct-action object-pinned {pin}"
        ));
        Self {
            node: node.clone(),
            pod: pod.clone(),
            connect_pin,
        }
    }

    /// Asserts that both programs still act.
    #[track_caller]
    pub fn assert_works(&self) {
        assert_eq!(
            self.pod.dial(self.node.ip(), FORBIDDEN_PORT),
            Failed(ErrorKind::PermissionDenied)
        );

        let (server, to) = (self.node.serve(&[7]), (self.node.ip(), 7).into());
        let socket = self.pod.udp_socket(self.node.ip());
        socket.send_to(&[0; FORBIDDEN_PAYLOAD], to).unwrap();
        ask(&socket, to, b"allowed").unwrap();
        assert_eq!(server.datagrams(), 1);
    }
}
