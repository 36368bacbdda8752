//! `cargo xtask dist`: the files of a release. The same binary and sources give the same bytes.

mod archive;
pub mod image;

use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use anyhow::Result;
use oci_spec::image::Arch;
use xshell::Shell;

use self::archive::{Archive, gzip, sha256};
use crate::{build, host};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(sh: &Shell) -> Result<()> {
    let directory = package(sh, &build::binary(sh)?)?;
    for file in sh.read_dir(directory)? {
        println!("{:>9} {}", file.metadata()?.len(), file.display());
    }
    Ok(())
}

/// Writes the files, and returns their directory.
pub fn package(sh: &Shell, binary: &Path) -> Result<PathBuf> {
    let program = sh.read_binary_file(binary)?;
    let workspace = sh.current_dir();
    // The binary goes beside the post-renderer's script, which looks for it there.
    let bundle = |top: &str| -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        archive.program(format!("{top}/consul-redirect"), program.clone());
        archive.copy(top, &workspace.join("deploy/post-renderer"))?;
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            archive.copy(format!("{top}/{licence}"), &workspace.join(licence))?;
        }
        gzip(&archive.tar()?)
    };

    let release = format!("consul-redirect-{VERSION}");
    let platform = format!("{release}-linux-{}", Arch::default());
    let files = [
        (
            format!("{release}-image.tar"),
            image::archive(&program, VERSION)?,
        ),
        (format!("{platform}.tar.gz"), bundle(&platform)?),
        (format!("{release}.tgz"), chart(&workspace)?),
        (
            format!("strip-host-ports-{VERSION}.tgz"),
            bundle("strip-host-ports")?,
        ),
    ];

    let directory = host::target_dir(sh)?.join("dist");
    sh.remove_path(&directory)?;
    let mut sums = String::new();
    for (name, bytes) in files {
        writeln!(sums, "{}  {name}", sha256(&bytes))?;
        sh.write_file(directory.join(name), bytes)?;
    }
    sh.write_file(directory.join("SHA256SUMS"), sums)?;
    Ok(directory)
}

/// The packaged chart of a source tree.
pub fn chart(workspace: &Path) -> Result<Vec<u8>> {
    let mut chart = Archive::default();
    chart.copy("consul-redirect", &workspace.join("deploy/chart"))?;
    gzip(&chart.tar()?)
}
