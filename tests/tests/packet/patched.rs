//! Copies of the product whose packet programs differ in one constant.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use lab::scratch;

/// How long the product keeps a flow that is not an established connection.
pub const LIFETIME: Duration = Duration::from_secs(120);

/// A copy that keeps such flows for `lifetime`. Its socket programs differ too.
pub fn with_lifetime(lifetime: Duration) -> PathBuf {
    const LDDW: u8 = 0x18;
    // That instruction, less its opcode and register.
    let operands = |time: Duration| {
        let [a, b, c, d, e, f, g, h] = (time.as_nanos() as u64).to_le_bytes();
        [0, 0, a, b, c, d, 0, 0, 0, 0, e, f, g, h]
    };
    let (mut binary, old) = (fs::read(lab::variant()).unwrap(), operands(LIFETIME));
    let found: Vec<_> = (0..binary.len() - 16)
        .filter(|&at| binary[at] == LDDW && binary[at + 2..at + 16] == old)
        .collect();
    assert!(
        !found.is_empty(),
        "the programs no longer hold {LIFETIME:?}"
    );
    for at in found {
        binary[at + 2..at + 16].copy_from_slice(&operands(lifetime));
    }
    scratch::executable("consul-redirect", binary)
}
