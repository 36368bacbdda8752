//! A tunnel whose interfaces have no link header, like those of WireGuard and IP-in-IP.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::thread;

use lab::Host;

/// A TUN interface `tun0` on each of two hosts, with a route to the other's addresses.
pub struct Tunnel([Host; 2]);

impl Tunnel {
    /// `far` gets its addresses here.
    pub fn between(near: &Host, far: &Host) -> Self {
        let [a, b] = [near, far].map(|host| host.run(open));
        for (mut from, mut to) in [(&a, &b), (&b, &a)]
            .map(|(from, to)| (from.try_clone().unwrap(), to.try_clone().unwrap()))
        {
            thread::spawn(move || {
                let mut packet = [0; 2048];
                // Reading fails once the interface is deleted.
                while let Ok(length) = from.read(&mut packet) {
                    let _ = to.write(&packet[..length]);
                }
            });
        }
        let each = |host: &Host, command: &str| -> String {
            host.ips()
                .iter()
                .map(|ip| format!("{command} {ip} dev tun0\n"))
                .collect()
        };
        far.ip_batch(&format!(
            "link set tun0 up\n{}{}",
            each(far, "address add"),
            each(near, "route add")
        ));
        near.ip_batch(&format!("link set tun0 up\n{}", each(far, "route add")));
        Self([near.clone(), far.clone()])
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        for host in &self.0 {
            let _ = host.command("ip").args(["link", "delete", "tun0"]).status();
        }
    }
}

fn open() -> File {
    let device = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")
        .unwrap();
    // SAFETY: the struct is made of integers, and an empty name lets the kernel choose `tun0`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF takes an `ifreq`.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    assert_eq!(result, 0, "TUNSETIFF: {}", io::Error::last_os_error());
    device
}
