//! The `bpf` commands that aya 0.14 does not offer: it cannot update, detach or inspect a pinned link.

use std::{
    ffi::CString,
    io, mem,
    os::{
        fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
};

pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{BPF_F_BEFORE, bpf_attr, bpf_cmd, bpf_link_info, bpf_link_type};

/// What a link is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anchor {
    Cgroup { id: u64 },
    Interface { index: u32 },
}

#[derive(Clone, Copy, Debug)]
pub struct LinkInfo {
    pub program_id: u32,
    /// `None` once the link is detached, or its cgroup or interface is gone.
    pub anchor: Option<Anchor>,
    pub attach_type: u32,
}

/// Runs `command` on a zeroed attribute that `fill` has filled in.
///
/// # Safety
///
/// Pointers that `fill` stores must be valid for what the command does with them.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: the attribute is a union of integers.
    let mut attr: bpf_attr = unsafe { mem::zeroed() };
    fill(&mut attr);
    // SAFETY: the size is the attribute's, and the caller vouches for its pointers.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as i32,
            &raw mut attr,
            size_of::<bpf_attr>(),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

fn raw(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` outlives the call.
    unsafe {
        bpf(bpf_cmd::BPF_OBJ_PIN, |attr| {
            attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
            attr.__bindgen_anon_4.bpf_fd = raw(object);
        })
    }
    .map(drop)
}

/// `None` if nothing is pinned there.
pub fn open_pin(path: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` outlives the call, and the result is a new descriptor.
    let opened = unsafe {
        bpf(bpf_cmd::BPF_OBJ_GET, |attr| {
            attr.__bindgen_anon_4.pathname = path.as_ptr() as u64
        })
        .map(|fd| OwnedFd::from_raw_fd(fd))
    };
    match opened {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn create_link(
    program: BorrowedFd<'_>,
    target: u32,
    attach_type: AttachType,
    flags: u32,
) -> io::Result<OwnedFd> {
    // SAFETY: there are no pointers, and the result is a new descriptor.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_CREATE, |attr| {
            attr.link_create.__bindgen_anon_1.prog_fd = raw(program);
            attr.link_create.__bindgen_anon_2.target_fd = target;
            attr.link_create.attach_type = attach_type as u32;
            attr.link_create.flags = flags;
        })
        .map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

/// Links stand beside the cgroup's other programs.
pub fn link_to_cgroup(
    program: BorrowedFd<'_>,
    cgroup: BorrowedFd<'_>,
    attach_type: AttachType,
) -> io::Result<OwnedFd> {
    create_link(program, raw(cgroup), attach_type, 0)
}

/// Attaches with tcx, ahead of the interface's other programs.
pub fn link_to_interface(
    program: BorrowedFd<'_>,
    ifindex: u32,
    attach_type: AttachType,
) -> io::Result<OwnedFd> {
    create_link(program, ifindex, attach_type, BPF_F_BEFORE)
}

/// Swaps the link's program, with no moment at which neither runs.
pub fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_UPDATE, |attr| {
            attr.link_update.link_fd = raw(link);
            attr.link_update.__bindgen_anon_1.new_prog_fd = raw(program);
        })
    }
    .map(drop)
}

/// Detaches now, whoever else holds the link.
pub fn detach_link(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_DETACH, |attr| {
            attr.link_detach.link_fd = raw(link)
        })
    }
    .map(drop)
}

pub fn link_info(link: BorrowedFd<'_>) -> io::Result<LinkInfo> {
    const CGROUP: u32 = bpf_link_type::BPF_LINK_TYPE_CGROUP as u32;
    const TCX: u32 = bpf_link_type::BPF_LINK_TYPE_TCX as u32;

    // SAFETY: `info` is made of integers, and the kernel writes no more than its size. The link's
    // type says which member of the union was written.
    unsafe {
        let mut info: bpf_link_info = mem::zeroed();
        let address = &raw mut info as u64;
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = raw(link);
            attr.info.info = address;
            attr.info.info_len = size_of::<bpf_link_info>() as u32;
        })?;
        let (cgroup, tcx) = (info.__bindgen_anon_1.cgroup, info.__bindgen_anon_1.tcx);
        let (anchor, attach_type) = match info.type_ {
            CGROUP if cgroup.cgroup_id != 0 => (
                Some(Anchor::Cgroup {
                    id: cgroup.cgroup_id,
                }),
                cgroup.attach_type,
            ),
            TCX if tcx.ifindex != 0 => (
                Some(Anchor::Interface { index: tcx.ifindex }),
                tcx.attach_type,
            ),
            _ => (None, 0),
        };
        Ok(LinkInfo {
            program_id: info.prog_id,
            anchor,
            attach_type,
        })
    }
}

/// The cookie of this thread's network namespace, or 0 before Linux 5.14.
pub fn netns_cookie() -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;

    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut size) = (0_u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: `cookie` has `size` bytes. On failure it is left as it was.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut size,
        )
    };
    Ok(cookie)
}
