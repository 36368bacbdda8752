//! Somebody else's eBPF programs, small enough to write as instructions.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lab::{Failed, Node, Pod, ask, scratch};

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
        // BPF_PROG_TYPE_CGROUP_SOCK_ADDR at BPF_CGROUP_INET4_CONNECT; `user_port` is at 24.
        let connect_pin = load(18, 10, compare(24, FORBIDDEN_PORT.to_be().into(), 0, 1));
        let (cgroup, pin) = (node.root_cgroup().path().display(), connect_pin.display());
        node.bpftool(&format!(
            "cgroup attach {cgroup} connect4 pinned {pin} multi"
        ));

        // BPF_PROG_TYPE_SCHED_CLS; `len` is at 0. The verdicts are TC_ACT_SHOT and TC_ACT_UNSPEC.
        let filter = load(
            3,
            0,
            compare(0, (HEADERS + FORBIDDEN_PAYLOAD) as i32, 2, -1),
        );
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

/// `return context[offset] == value ? equal : otherwise`
fn compare(offset: i16, value: i32, equal: i32, otherwise: i32) -> [u64; 5] {
    let instruction = |code: u8, registers: u8, offset: i16, constant: i32| {
        u64::from(code)
            | u64::from(registers) << 8
            | u64::from(offset as u16) << 16
            | u64::from(constant as u32) << 32
    };
    [
        instruction(0x61, 0x12, offset, 0), // r2 = *(u32 *)(r1 + offset)
        instruction(0xb7, 0x00, 0, equal),  // r0 = equal
        instruction(0x15, 0x02, 1, value),  // if r2 == value, skip one
        instruction(0xb7, 0x00, 0, otherwise), // r0 = otherwise
        instruction(0x95, 0x00, 0, 0),      // exit
    ]
}

/// Loads a program and pins it in the lab's bpffs.
fn load(kind: u64, attach_type: u64, instructions: [u64; 5]) -> PathBuf {
    const BPF_PROG_LOAD: libc::c_int = 5;
    // `union bpf_attr` as 64-bit words: type and length, instructions, licence, name, attach type.
    let mut attributes = [0; 9];
    attributes[0] = kind | (instructions.len() as u64) << 32;
    attributes[1] = instructions.as_ptr().expose_provenance() as u64;
    attributes[2] = c"GPL".as_ptr().expose_provenance() as u64;
    attributes[6] = u64::from_le_bytes(*b"foreign\0");
    attributes[8] = attach_type << 32;
    // SAFETY: the call returns a new descriptor, which nothing else owns.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(BPF_PROG_LOAD, &attributes)) };
    let path = scratch::bpffs().join(scratch::unique("foreign"));
    pin(&program, &path);
    path
}

fn pin(object: &OwnedFd, path: &Path) {
    const BPF_OBJ_PIN: libc::c_int = 6;
    let path = CString::new(path.as_os_str().as_bytes()).unwrap();
    bpf(
        BPF_OBJ_PIN,
        &[
            path.as_ptr().expose_provenance() as u64,
            object.as_raw_fd() as u64,
        ],
    );
}

fn bpf(command: libc::c_int, attributes: &[u64]) -> libc::c_int {
    // SAFETY: both commands only read the attributes, and what the callers keep alive behind them.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(attributes),
        )
    };
    assert!(
        result >= 0,
        "bpf({command}): {}",
        io::Error::last_os_error()
    );
    result as libc::c_int
}
