//! The root file system of a virtual machine.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, str};

use super::guest;
use crate::{Authority, finish, scratch, tools, variant};

/// Each is loaded after those that it depends on.
const MODULES: [&str; 6] = [
    "virtio_pci",
    "virtio_net",
    "veth",
    "bridge",
    "sch_ingress",
    "cls_bpf",
];

/// Packs this test binary, the product, their tools, and the kernel's modules from `modules`.
pub(super) fn build(modules: &Path, authority: &Authority) -> PathBuf {
    let root = Root(scratch::directory("root"));
    for directory in ["dev", "proc", "sys", "tmp"] {
        fs::create_dir(root.0.join(directory)).unwrap();
    }
    root.write("init", include_bytes!("init.sh"));
    root.write(guest::AUTHORITY, authority.export().as_bytes());
    root.program("bin/busybox", &tools::find("busybox"));
    symlink("busybox", root.0.join("bin/sh")).unwrap();
    root.program("usr/bin/scenarios", &env::current_exe().unwrap());
    root.program("usr/bin/consul-redirect", &tools::product());
    root.program(guest::VARIANT, variant());
    for tool in ["ip", "bpftool", "nice", "setpriv"] {
        root.program(&format!("usr/bin/{tool}"), &tools::find(tool));
    }
    let mut added = Vec::new();
    for name in MODULES {
        root.module(modules, name, &mut added);
    }

    let archive = scratch::path("initramfs");
    let mut pack = command("sh");
    pack.args(["-c", r#"find . | cpio --quiet -o -H newc > "$0""#]);
    finish(pack.arg(&archive).current_dir(&root.0)).ok();
    archive
}

struct Root(PathBuf);

impl Root {
    fn write(&self, path: &str, contents: &[u8]) {
        let path = self.0.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }

    /// Adds a program and its shared libraries.
    fn program(&self, path: &str, source: &Path) {
        self.write(path, &fs::read(source).unwrap());
        let libraries = finish(command("ldd").arg(source)).stdout;
        for library in libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
        {
            self.write(library, &fs::read(library).unwrap());
        }
    }

    /// Adds a module after its dependencies. One with no file is built into the kernel.
    fn module(&self, modules: &Path, name: &str, added: &mut Vec<String>) {
        if added.iter().any(|other| other == name) {
            return;
        }
        let pattern = format!("{}.ko*", name.replace(['_', '-'], "[_-]"));
        let found = finish(command("find").arg(modules).args(["-name", &pattern])).ok();
        let Some(file) = found.lines().next() else {
            return;
        };
        // With --force, a file that is not compressed passes through.
        let mut unpack = command("xz");
        let code = unpack
            .args(["--decompress", "--force", "--stdout", file])
            .output()
            .unwrap();
        assert!(code.status.success(), "cannot unpack {file}");
        let mut strings = code.stdout.split(|byte| *byte == 0);
        let dependencies = strings.find_map(|string| string.strip_prefix(b"depends="));
        for dependency in str::from_utf8(dependencies.unwrap())
            .unwrap()
            .split_terminator(',')
        {
            self.module(modules, dependency, added);
        }
        self.write(
            &format!("modules/{:02}-{name}.ko", added.len()),
            &code.stdout,
        );
        added.push(name.into());
    }
}

fn command(program: &str) -> Command {
    let mut command = Command::new(tools::find(program));
    command.env("PATH", tools::path());
    command
}
