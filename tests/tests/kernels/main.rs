//! The core scenarios of both paths: on this machine's kernel, and again on older ones in qemu.

mod core;

/// The packet path falls back to clsact here.
#[test]
fn linux_6_1() {
    passes_on("6.1");
}

#[test]
fn linux_6_12() {
    passes_on("6.12");
}

fn passes_on(series: &str) {
    let output = lab::vm::run(series, "core::");
    println!("{output}");
    assert!(output.starts_with(&format!("Linux {series}.")));
    for module in ["harm", "loader", "packet", "socket"] {
        assert!(output.contains(&format!("test core::{module}::")));
    }
}
