//! Compiling and linting the workspace.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use crate::{host, setup};

/// Builds the static release binary, and returns its path.
pub fn binary(sh: &Shell) -> Result<PathBuf> {
    setup::toolchain::ensure(sh)?;
    // Given to the last crate alone, the flag spares build scripts and macros, which cannot be static.
    cmd!(
        sh,
        "cargo rustc --locked --release -p consul-redirect --bin consul-redirect"
    )
    .args(["--", "-C", "target-feature=+crt-static"])
    .run()?;
    Ok(host::target_dir(sh)?.join("release/consul-redirect"))
}

/// Runs every check, also when one fails.
pub fn lint(sh: &Shell) -> Result<()> {
    setup::toolchain::ensure(sh)?;
    for (command, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        let present = cmd!(sh, "cargo {command} --version").ignore_stderr().read();
        if present.is_err() {
            host::say(format!("installing {component} with rustup"));
            cmd!(sh, "rustup component add {component}")
                .run()
                .with_context(|| format!("install {component} for your Rust toolchain"))?;
        }
    }
    let format = cmd!(sh, "cargo fmt --all --check");
    let host = cmd!(
        sh,
        "cargo clippy --locked --workspace --all-targets -- -D warnings"
    );
    let ebpf = cmd!(
        sh,
        "cargo clippy --locked -p consul-redirect-ebpf --features programs"
    )
    .args(["--lib", "--bins", "--profile", "ebpf"])
    .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core"])
    .args(["--", "-D", "warnings"])
    .env("RUSTC_BOOTSTRAP", "1");

    let checks = [
        ("rustfmt", format),
        ("clippy", host),
        ("clippy on eBPF", ebpf),
    ];
    let failed: Vec<_> = checks
        .into_iter()
        .filter_map(|(name, check)| check.run().is_err().then_some(name))
        .collect();
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
