//! Which changes make cargo build the eBPF objects again.

use std::{fs, path::Path, process::Command};

#[test]
fn the_build_script_watches_the_sources_the_lock_file_and_the_profile() {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("build-inputs");
    fs::create_dir_all(&scratch).unwrap();
    let script = scratch.join("build-script");
    let compiled = Command::new("rustc")
        .args(["--edition=2024", "build.rs", "-o"])
        .arg(&script)
        .status();
    assert!(compiled.unwrap().success());

    // With no tools on PATH, it names its inputs and builds nothing.
    let output = Command::new(&script).env("PATH", &scratch).output();
    let said = String::from_utf8(output.unwrap().stdout).unwrap();
    let watched: Vec<_> = (said.lines())
        .filter_map(|line| line.strip_prefix("cargo::rerun-if-changed="))
        .map(|path| fs::canonicalize(path).expect(path))
        .collect();

    let workspace = fs::canonicalize("..").unwrap();
    for input in ["consul-redirect-ebpf", "Cargo.lock", "Cargo.toml"] {
        assert!(watched.contains(&workspace.join(input)), "{input}: {said}");
    }
}
