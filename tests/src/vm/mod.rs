//! Other kernels: the running test binary is started again under qemu's software emulation.
//!
//! qemu runs in the hub of an API server, and one forwarded port to that server is all that the
//! virtual machine can reach.

mod guest;
mod initramfs;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use ipnet::Ipv4Net;

pub use self::guest::PortableLab;
use crate::{API_PORT, API_V4, ApiServer, Process, scratch, tools};

/// The virtual machine's address, and where it finds the API server.
const GUEST: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 51, 100, 15), 24);
const API_FORWARD: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 100), API_PORT);

/// Bounds a kernel that hangs. Scenarios have deadlines of their own.
const DEADLINE: Duration = Duration::from_secs(600);

/// Boots a kernel of `series`, such as `6.1`, and there runs the tests whose names contain `filter`.
/// Asserts that they pass, and returns their output.
pub fn run(series: &str, filter: &str) -> String {
    let root = env::var_os("LAB_VM").expect("LAB_VM is not set; run `cargo xtask test kernels`");
    let root = PathBuf::from(root);
    let release = release(&root, series);
    let server = ApiServer::start(&[]);
    let modules = root.join("lib/modules").join(&release);
    let initramfs = initramfs::build(&modules, server.api().authority());

    let mut qemu = server
        .api()
        .hub()
        .command(root.join("usr/bin/qemu-system-x86_64"));
    let libraries =
        ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|path| root.join(path));
    qemu.env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    qemu.env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap());
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    qemu.args([
        "-nodefaults",
        "-no-reboot",
        "-display",
        "none",
        "-accel",
        "tcg",
        "-m",
        "1024",
    ]);
    qemu.arg("-kernel")
        .arg(root.join(format!("boot/vmlinuz-{release}")));
    qemu.arg("-initrd").arg(initramfs).arg("-append");
    qemu.arg(format!(
        "console=ttyS0 quiet panic=-1 mitigations=off LAB_FILTER={filter}"
    ));

    let output = scratch::file("output", "");
    qemu.args([
        "-serial",
        "stdio",
        "-serial",
        &format!("file:{}", output.display()),
    ]);
    let relay = format!(
        "{} nc {API_V4} {API_PORT}",
        tools::find("busybox").display()
    );
    let network = format!("user,id=api,restrict=on,ipv6=off,net={}", GUEST.trunc());
    qemu.args([
        "-netdev",
        &format!("{network},guestfwd=tcp:{API_FORWARD}-cmd:{relay}"),
    ]);
    qemu.args(["-device", "virtio-net-pci,netdev=api,romfile="]);

    let (qemu, start) = (Process::spawn(&mut qemu), Instant::now());
    while qemu.is_running() && start.elapsed() < DEADLINE {
        sleep(Duration::from_millis(100));
    }
    let output = fs::read_to_string(output).unwrap().replace('\r', "");
    assert!(
        output.ends_with("exit status 0\n"),
        "on Linux {release}:\n{output}"
    );
    output
}

/// The full name of the kernel of `series`.
fn release(root: &Path, series: &str) -> String {
    let kernels = fs::read_dir(root.join("lib/modules")).expect("the kernels in LAB_VM");
    let mut names = kernels.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    (names.find(|name| name.starts_with(&format!("{series}."))))
        .unwrap_or_else(|| panic!("{} has no Linux {series}", root.display()))
}
