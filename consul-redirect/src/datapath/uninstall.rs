//! Removes what `run` left, by name, so that nothing of anyone else's goes with it.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};

use super::{
    link,
    object::SOCKET,
    packet,
    pins::{self, Pins},
    socket::HOOKS,
};

pub fn uninstall(pin_dir: &Path) -> Result<()> {
    crate::system::check_privileges()?;
    // clsact filters need no pin, so they can outlast the directory.
    if !pin_dir.exists() {
        return packet::remove_filters(pin_dir);
    }
    let pins = Pins::new(pin_dir)?;
    let _lock = pins.lock()?.with_context(|| {
        format!(
            "a loader is running on {}, and would put everything back; stop it first",
            pins.root().display()
        )
    })?;

    // The record goes first, or a loader that starts after a half-done removal would restore it.
    pins::remove_file(&pins.maps().join("report"))?;
    for (name, _) in HOOKS.iter().rev() {
        link::remove(&pins.links().join(name))?;
    }
    packet::remove(&pins)?;
    for name in SOCKET.maps {
        pins::remove_file(&pins.maps().join(name))?;
    }
    // A directory stays if it holds something that is not ours, or is the mount itself.
    for directory in [&pins.links(), &pins.maps(), &pins.layout(), pins.root()] {
        let _ = fs::remove_dir(directory);
    }
    Ok(())
}
