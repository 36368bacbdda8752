//! The size of the image.

use std::fs;
use std::path::{Path, PathBuf};

use lab::{json, tools};

use crate::report::{Report, mebibytes};

pub fn find() -> Result<PathBuf, String> {
    let version = env!("CARGO_PKG_VERSION");
    let path = tools::dist_path(&format!("consul-redirect-{version}-image.tar"));
    if !path.is_file() {
        return Err(format!(
            "{} is missing; run `cargo xtask dist`",
            path.display()
        ));
    }
    Ok(path)
}

/// The archive holds the compressed layer and a few KiB of manifests: what a node pulls.
pub fn measure(archive: &Path, report: &mut Report) {
    let bytes = fs::metadata(archive).unwrap().len();
    let met = bytes <= 6 << 20;
    report.target("Image, compressed", "at most 6 MiB", &mebibytes(bytes), met);
    *report.figure(&["image", "bytes"]) = json!(bytes);
}
