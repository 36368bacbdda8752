//! The images that the lab needs beside the product's.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::{Arch, finish, json, scratch, tools};

/// Holds a static busybox. It sleeps by default, and so serves as the pause image too.
pub const BUSYBOX: &str = "localhost/busybox:lab";

/// Writes `localhost/consul:lab`, for agents that may mount nothing of their node.
pub fn consul_image() -> PathBuf {
    archive("localhost/consul:lab", &["consul"])
}

/// Writes an image with busybox and these programs, in the format of `docker save`.
pub(super) fn archive(tag: &str, programs: &[&str]) -> PathBuf {
    let (directory, archive) = (scratch::directory("image"), scratch::path("image"));
    let sh = |script: &str| {
        let mut shell = Command::new("sh");
        finish(shell.args(["-ec", script]).current_dir(&directory)).ok()
    };
    fs::create_dir(directory.join("bin")).unwrap();
    for program in programs.iter().chain(&["busybox"]) {
        fs::copy(tools::find(program), directory.join("bin").join(program)).unwrap();
    }
    let digest = sh("bin/busybox --install bin; tar -cf layer.tar bin; sha256sum layer.tar");

    let config = json!({
        "architecture": Arch::NATIVE.name(),
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Entrypoint": ["sleep", "inf"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
    fs::write(directory.join("config.json"), config.to_string()).unwrap();
    fs::write(directory.join("manifest.json"), manifest.to_string()).unwrap();
    sh(&format!("tar -cf '{}' *.json layer.tar", archive.display()));
    archive
}
