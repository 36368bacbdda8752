//! The loader goes on when bpffs is taken away, or nobody reads its log.

use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::Child;

use lab::{Reached, assert_says, eventually, scratch, wait_until};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Pid, Signal, kill_process};

use super::{BOTH_PATHS, PORT, assert_all, on_both_shapes};

pub fn mount_bpffs(path: &Path) {
    mount("bpf", path, "bpf", MountFlags::empty(), None).unwrap();
}

#[test]
fn redirects_are_held_and_followed_while_bpffs_is_away_and_pinned_again_on_its_return() {
    on_both_shapes(|site| {
        let bpffs = scratch::directory("bpffs");
        mount_bpffs(&bpffs);
        let old = site.agent().unready().create();
        let launch = site.launch().args(BOTH_PATHS).pin_dir(bpffs.join("pins"));
        let (loader, loads) = (launch.start(), site.load());

        unmount(&bpffs, UnmountFlags::DETACH).unwrap();
        eventually(|| loader.get("/readyz").unwrap().status, 503);
        assert_says(&loader.get("/readyz").unwrap().body, &["bpffs"]);
        assert_all(&loads, Reached(old.id()));
        let (new, late) = (site.agent().create(), site.node.pod());
        site.wait_for_calls(Reached(new.id()));
        eventually(|| late.dial_udp(site.ip(), PORT), Reached(new.id()));
        assert_eq!(fs::read_dir(&bpffs).unwrap().count(), 0);

        loads.iter().for_each(|load| drop(load.take()));
        mount_bpffs(&bpffs);
        loader.wait_ready();
        loader.kill();
        assert_all(&loads, Reached(new.id()));
        site.assert_hooked_once();
        for &ip in site.ips() {
            assert_eq!(late.dial_udp(ip, PORT), Reached(new.id()));
        }
    });
}

/// Is killed on drop.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_full_pipe_costs_lines_of_the_log_and_nothing_else() {
    on_both_shapes(|site| {
        let (mut reader, mut writer) = io::pipe().unwrap();
        fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
        while writer.write(b"\n").is_ok() {}
        fcntl_setfl(&writer, OFlags::empty()).unwrap();
        let old = site.agent().create();
        // Each frontend's change is a line.
        let ports = (PORT..PORT + 600).map(|port| format!("--port={port}"));
        let mut command = site.launch().args(ports).command("run");
        let mut loader = Running(command.stderr(writer).spawn().unwrap());
        site.wait_for_backend(&old);

        old.delete();
        let new = site.agent().create();
        site.wait_for_calls(Reached(new.id()));
        wait_until("dropped lines", || {
            let metrics = site.http_get("http://127.0.0.1:9851/metrics").unwrap().body;
            lab::Metrics(metrics).sum("log_lines_dropped_total", &[]) > 0.0
        });

        kill_process(Pid::from_child(&loader.0), Signal::TERM).unwrap();
        eventually(
            || loader.0.try_wait().unwrap().map(|end| end.success()),
            Some(true),
        );
        drop(command);
        let mut log = String::new();
        reader.read_to_string(&mut log).unwrap();
        assert_eq!(log.trim(), "", "the pipe was full throughout");
    });
}
