//! The socket path: rewrites the destination of `connect`, and restores it in `getpeername`.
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
    btf_maps::{HashMap, SkStorage},
    helpers::{
        bpf_get_netns_cookie, bpf_sk_storage_delete, bpf_sk_storage_get, bpf_skc_to_mptcp_sock,
    },
    macros::{btf_map, cgroup_sock_addr},
    programs::SockAddrContext,
};
use consul_redirect_ebpf::{
    Address, Endpoint, Flags, Outcome, Port, Protocol, REPORT_PIECE, Target, context, kernel,
};

/// The only verdict. The other one would fail the call with EPERM.
const PROCEED: i32 = 1;

const SOCK_STREAM: u32 = 1;
const IPPROTO_TCP: u32 = 6;

/// The frontend that a redirected socket dialled. The kernel frees it with the socket.
#[btf_map(name = "origins")]
static ORIGINS: SkStorage<Endpoint> = SkStorage::new();

/// The loader's own record, in pieces. No program reads it; it is here to be created and checked
/// with the other maps.
#[btf_map(name = "report")]
static REPORT: HashMap<[u32; 2], [u8; REPORT_PIECE], 8192, { kernel::ON_DEMAND }> = HashMap::new();

/// Set by the loader if the kernel has `bpf_skc_to_mptcp_sock`.
#[unsafe(no_mangle)]
static HAS_MPTCP_HELPER: Global<u8> = Global::new(0);

#[cgroup_sock_addr(connect4)]
fn connect4(ctx: SockAddrContext) -> i32 {
    connect(&Call::<false>(ctx));
    PROCEED
}

#[cgroup_sock_addr(connect6)]
fn connect6(ctx: SockAddrContext) -> i32 {
    connect(&Call::<true>(ctx));
    PROCEED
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
fn connect<const V6: bool>(call: &Call<V6>) {
    if !call.is_tcp() {
        return;
    }
    // A socket can connect again, and then the record of its last call is wrong.
    call.forget_origin();

    let frontend = call.peer();
    let Some(target) = kernel::target(&frontend) else {
        return;
    };
    if target.flags.contains(Flags::NODE_SOCKETS_ONLY) && !call.is_on_node(target) {
        return;
    }
    let outcome = Outcome::of(target);
    kernel::count(&frontend, outcome);
    match outcome {
        Outcome::Redirected => {
            if !call.record_origin(&frontend) {
                kernel::count(&frontend, Outcome::Failed);
            }
            call.set_peer(&target.backend.endpoint);
        }
        Outcome::Refused => call.set_peer(&nowhere(&frontend)),
        _ => {}
    }
}

#[inline(always)]
fn restore<const V6: bool>(call: &Call<V6>) {
    if let Some(frontend) = call.origin() {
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

    /// The socket that `getpeername` will be called on, if this one is its MPTCP subflow.
    #[inline(always)]
    fn mptcp_parent(&self) -> Option<*mut c_void> {
        if HAS_MPTCP_HELPER.load() == 0 {
            return None;
        }
        // SAFETY: the helper takes any socket, and gives null unless it is a subflow.
        let parent = unsafe { bpf_skc_to_mptcp_sock(self.socket()) };
        (!parent.is_null()).then_some(parent.cast())
    }

    #[inline(always)]
    fn origin(&self) -> Option<&Endpoint> {
        // SAFETY: the record, if any, lives as long as the socket.
        unsafe { ORIGINS.get_ptr_mut(&self.0).as_ref() }
    }

    #[inline(always)]
    fn record_origin(&self, frontend: &Endpoint) -> bool {
        let socket = self.mptcp_parent().unwrap_or(self.socket());
        let initial = ptr::from_ref(frontend).cast_mut().cast();
        let create = BPF_SK_STORAGE_GET_F_CREATE.into();
        // SAFETY: the socket is a full one, and the helper only reads `initial`.
        !unsafe { bpf_sk_storage_get(origins(), socket, initial, create) }.is_null()
    }

    #[inline(always)]
    fn forget_origin(&self) {
        let socket = self.mptcp_parent().unwrap_or(self.socket());
        // Few sockets have a record, and deleting costs two atomic operations even if there is none.
        // SAFETY: the socket is a full one.
        unsafe {
            if !bpf_sk_storage_get(origins(), socket, ptr::null_mut(), 0).is_null() {
                bpf_sk_storage_delete(origins(), socket);
            }
        }
    }
}

/// aya's methods reach the context's own socket only, and not its MPTCP parent.
#[inline(always)]
fn origins() -> *mut c_void {
    ptr::from_ref(&ORIGINS).cast_mut().cast()
}
