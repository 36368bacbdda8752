//! What the build script says on a machine that lacks its tools.

use std::{
    fs,
    os::unix::fs::PermissionsExt as _,
    path::Path,
    process::{Command, Output},
};

fn complaint(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_missing_tool_is_named_with_the_command_that_installs_it() {
    let empty = Path::new(env!("CARGO_TARGET_TMPDIR")).join("missing-tools");
    fs::create_dir_all(&empty).unwrap();
    let script = empty.join("build-script");
    let compiled = Command::new("rustc")
        .args(["--edition=2024", "build.rs", "-o"])
        .arg(&script)
        .status();
    assert!(compiled.unwrap().success());

    let said = complaint(Command::new(&script).env("PATH", &empty).output().unwrap());
    assert!(said.contains("bpf-linker is not on PATH"), "{said}");
    assert!(said.contains("cargo install bpf-linker"), "{said}");

    let rustc = empty.join("rustc-without-sources");
    let wrapper = "#!/bin/sh\nexec rustc --sysroot \"$(dirname \"$0\")\" \"$@\"\n";
    fs::write(&rustc, wrapper).unwrap();
    fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755)).unwrap();

    let said = complaint(Command::new(&script).env("RUSTC", &rustc).output().unwrap());
    assert!(said.contains("rust-src is not installed"), "{said}");
    assert!(said.contains("rustup component add rust-src"), "{said}");
}
