//! The socket path: rewrites the destination of `connect`, and restores it in `getpeername`.
//!
//! The programs are attached to the node's root cgroup and to each of its children, so most calls
//! meet them twice. The child's `connect` runs first, and leaves a [`Dial`] on the socket, by which
//! the root's knows that the call is dealt with.
//!
//! Needs Linux 5.8. `getpeername` on an MPTCP socket needs 5.19.

#![no_std]
#![no_main]

use core::{
    ffi::c_void,
    mem::offset_of,
    net::{Ipv4Addr, Ipv6Addr},
    ptr,
};

use aya_ebpf::{
    Global,
    bindings::{BPF_SK_STORAGE_GET_F_CREATE, bpf_sock_addr},
    btf_maps::{HashMap, ProgramArray, SkStorage},
    helpers::{
        bpf_get_netns_cookie, bpf_sk_storage_delete, bpf_sk_storage_get, bpf_skc_to_mptcp_sock,
    },
    macros::{btf_map, cgroup_sock_addr},
    programs::SockAddrContext,
};
use consul_redirect_ebpf::{
    Address, Dial, Endpoint, Flags, Outcome, Port, Protocol, REPORT_PIECE, Target, context,
    kernel::{self, SECOND},
};

const PROCEED: i32 = 1;
/// Fails the call with EPERM. Only the loader's own probes get this verdict.
const DENY: i32 = 0;

/// Release 0.1.0 attaches its programs just after it has written the frontends. This is ample.
const HANDOVER: u64 = 10 * SECOND;

const SOCK_STREAM: u32 = 1;
const IPPROTO_TCP: u32 = 6;

/// The kernel frees a socket's entry with the socket.
#[btf_map(name = "dials")]
static DIALS: SkStorage<Dial> = SkStorage::new();

/// The frontends of the sockets that release 0.1.0 redirected. Socket storage cannot be migrated.
#[btf_map(name = "origins")]
static ORIGINS: SkStorage<Endpoint> = SkStorage::new();

/// Each holds `connect4` or `connect6`, for the root's program to jump to. A plain attachment lasts
/// until it is detached, but the kernel empties a program array when its pin goes. So removing the
/// pins turns off the root's programs, as it does the children's links.
#[btf_map(name = "jump4")]
static JUMP4: ProgramArray<1> = ProgramArray::new();
#[btf_map(name = "jump6")]
static JUMP6: ProgramArray<1> = ProgramArray::new();

/// The loader's own record, in pieces. No program reads it; it is here to be created and checked
/// with the other maps.
#[btf_map(name = "report")]
static REPORT: HashMap<[u32; 2], [u8; REPORT_PIECE], 8192, { kernel::ON_DEMAND }> = HashMap::new();

/// Set by the loader if the kernel has `bpf_skc_to_mptcp_sock`.
#[unsafe(no_mangle)]
static HAS_MPTCP_HELPER: Global<u8> = Global::new(0);

#[cgroup_sock_addr(connect4)]
fn connect4(ctx: SockAddrContext) -> i32 {
    connect(&Call::<false>(ctx))
}

#[cgroup_sock_addr(connect6)]
fn connect6(ctx: SockAddrContext) -> i32 {
    connect(&Call::<true>(ctx))
}

#[cgroup_sock_addr(connect4)]
fn root_connect4(ctx: SockAddrContext) -> i32 {
    connect_once(&Call::<false>(ctx), &JUMP4)
}

#[cgroup_sock_addr(connect6)]
fn root_connect6(ctx: SockAddrContext) -> i32 {
    connect_once(&Call::<true>(ctx), &JUMP6)
}

#[cgroup_sock_addr(getpeername4)]
fn getpeername4(ctx: SockAddrContext) -> i32 {
    restore(&Call::<false>(ctx));
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
fn getpeername6(ctx: SockAddrContext) -> i32 {
    restore(&Call::<true>(ctx));
    PROCEED
}

#[inline(always)]
fn connect<const V6: bool>(call: &Call<V6>) -> i32 {
    if !call.is_tcp() {
        return PROCEED;
    }
    let (owner, frontend) = (call.owner(), call.peer());
    if let Some(last) = owner.dial() {
        if last.frontend.is_none() {
            if last.destination.is_none() {
                last.destination = frontend;
            }
            return DENY;
        }
        // A socket can connect again, and then the record of its last call is wrong.
        owner.forget();
    }
    if let Some(target) = kernel::target(&frontend)
        && !is_handed_over(target)
        && (!target.flags.contains(Flags::NODE_SOCKETS_ONLY) || call.is_on_node(target))
        && let Some(outcome) = kernel::decide(target)
    {
        let destination = match outcome {
            Outcome::Redirected => target.backend.endpoint,
            Outcome::Refused => nowhere(&frontend),
            _ => frontend,
        };
        call.set_peer(&destination);
        let is_recorded = outcome == Outcome::Refused
            || owner.record(&Dial {
                frontend,
                destination,
            });
        kernel::count(
            &frontend,
            if is_recorded {
                outcome
            } else {
                Outcome::Failed
            },
        );
    }
    PROCEED
}

/// On the root: does the work of [`connect`], unless a child's program has just done it.
#[inline(always)]
fn connect_once<const V6: bool>(call: &Call<V6>, jump: &ProgramArray<1>) -> i32 {
    if call.is_tcp() && (call.owner().dial()).is_none_or(|dial| dial.destination != call.peer()) {
        // SAFETY: nothing here needs to be dropped if the jump does not return.
        unsafe { jump.tail_call(&call.0, 0) };
    }
    PROCEED
}

/// Whether release 0.1.0 has taken the frontend back. It knows nothing of these programs, so neither
/// its loader nor its `uninstall` would ever remove them.
#[inline(always)]
fn is_handed_over(target: &Target) -> bool {
    !target.flags.contains(Flags::CHILD_HOOKS)
        && kernel::HEARTBEAT.get_ptr_mut(0).is_some_and(|beat| {
            let now = kernel::now();
            // SAFETY: the value lives as long as the map. CPUs that race write much the same time.
            unsafe {
                if (*beat).rolled_back == 0 {
                    (*beat).rolled_back = now;
                }
                now > (*beat).rolled_back + HANDOVER
            }
        })
}

#[inline(always)]
fn restore<const V6: bool>(call: &Call<V6>) {
    if let Some(dial) = Socket(call.socket()).dial() {
        // A call that was only observed may have been translated by someone else.
        if dial.destination != dial.frontend {
            call.set_peer(&dial.frontend);
        }
    } else if let Some(frontend) = call.origin() {
        call.set_peer(frontend);
    }
}

/// Nothing can listen on port 0, so the caller's own stack answers with ECONNREFUSED.
#[inline(always)]
fn nowhere(frontend: &Endpoint) -> Endpoint {
    let loopback = if frontend.address.is_v4() {
        Address::from_v4(Ipv4Addr::LOCALHOST)
    } else {
        Address::from_v6(Ipv6Addr::LOCALHOST)
    };
    Endpoint::new(loopback, Port::new(0), Protocol::TCP)
}

/// A system call on an `AF_INET` or `AF_INET6` socket.
struct Call<const V6: bool>(SockAddrContext);

macro_rules! offset {
    ($field:ident $([$word:literal])?) => {
        offset_of!(bpf_sock_addr, $field) $(+ 4 * $word)?
    };
}

macro_rules! field {
    ($call:ident.$($field:tt)+) => {
        // SAFETY: this is the program's context, and the offset is a field's.
        unsafe { context::read::<_, { offset!($($field)+) }>($call.0.sock_addr) }
    };
}

macro_rules! set_field {
    ($call:ident.$field:ident $([$word:literal])?, $value:expr) => {{
        let value = $value;
        // SAFETY: as for reading, and these hooks may write the peer's address.
        unsafe { context::write::<_, { offset!($field $([$word])?) }>($call.0.sock_addr, value) }
    }};
}

impl<const V6: bool> Call<V6> {
    /// MPTCP counts too: the hook runs on its first subflow, which is a TCP socket.
    #[inline(always)]
    fn is_tcp(&self) -> bool {
        field!(self.type_) == SOCK_STREAM && field!(self.protocol) == IPPROTO_TCP
    }

    #[inline(always)]
    fn peer(&self) -> Endpoint {
        let address = if V6 {
            Address([
                field!(self.user_ip6[0]),
                field!(self.user_ip6[1]),
                field!(self.user_ip6[2]),
                field!(self.user_ip6[3]),
            ])
        } else {
            Address::from_v4_word(field!(self.user_ip4))
        };
        Endpoint::new(
            address,
            Port::from_wire(field!(self.user_port) as u16),
            Protocol::TCP,
        )
    }

    #[inline(always)]
    fn set_peer(&self, peer: &Endpoint) {
        if V6 {
            set_field!(self.user_ip6[0], peer.address.0[0]);
            set_field!(self.user_ip6[1], peer.address.0[1]);
            set_field!(self.user_ip6[2], peer.address.0[2]);
            set_field!(self.user_ip6[3], peer.address.0[3]);
        } else {
            set_field!(self.user_ip4, peer.address.v4_word());
        }
        set_field!(self.user_port, peer.port.wire().into());
    }

    #[inline(always)]
    fn is_on_node(&self, target: &Target) -> bool {
        // SAFETY: the helper takes this context, or null for the initial namespace.
        unsafe {
            let node = match target.node_netns {
                0 => bpf_get_netns_cookie(ptr::null_mut()),
                cookie => cookie,
            };
            bpf_get_netns_cookie(self.0.sock_addr.cast()) == node
        }
    }

    #[inline(always)]
    fn socket(&self) -> *mut c_void {
        // SAFETY: this is the program's context, and that union holds `sk`.
        unsafe { context::read_pointer::<_, _, { offset!(__bindgen_anon_1) }>(self.0.sock_addr) }
    }

    /// The socket that `getpeername` will be called on: this one, or its parent if it is an MPTCP
    /// subflow.
    #[inline(always)]
    fn owner(&self) -> Socket {
        let socket = self.socket();
        if HAS_MPTCP_HELPER.load() == 0 {
            return Socket(socket);
        }
        // SAFETY: the helper takes any socket, and gives null unless it is a subflow.
        let parent = unsafe { bpf_skc_to_mptcp_sock(socket) };
        Socket(if parent.is_null() {
            socket
        } else {
            parent.cast()
        })
    }

    #[inline(always)]
    fn origin(&self) -> Option<&Endpoint> {
        // SAFETY: the record, if any, lives as long as the socket.
        unsafe { ORIGINS.get_ptr_mut(&self.0).as_ref() }
    }
}

/// A full socket, which is locked while the program runs. aya's methods on socket storage reach the
/// context's own socket only, and not its MPTCP parent.
#[derive(Clone, Copy)]
struct Socket(*mut c_void);

impl Socket {
    #[inline(always)]
    fn dial<'a>(self) -> Option<&'a mut Dial> {
        // SAFETY: the record, if any, lives until the program has returned.
        unsafe {
            bpf_sk_storage_get(dials(), self.0, ptr::null_mut(), 0)
                .cast::<Dial>()
                .as_mut()
        }
    }

    #[inline(always)]
    fn record(self, dial: &Dial) -> bool {
        let initial = ptr::from_ref(dial).cast_mut().cast();
        let create = BPF_SK_STORAGE_GET_F_CREATE.into();
        // SAFETY: the helper only reads `initial`.
        !unsafe { bpf_sk_storage_get(dials(), self.0, initial, create) }.is_null()
    }

    #[inline(always)]
    fn forget(self) {
        // SAFETY: the helper takes any full socket.
        unsafe { bpf_sk_storage_delete(dials(), self.0) };
    }
}

#[inline(always)]
fn dials() -> *mut c_void {
    ptr::from_ref(&DIALS).cast_mut().cast()
}
