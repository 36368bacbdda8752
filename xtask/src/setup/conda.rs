//! Programs from conda-forge, installed for the user alone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use xshell::Shell;

use crate::host;

/// An old release of a program, in a directory of its own so that the current one can be had too.
pub struct OldRelease {
    package: &'static str,
    program: &'static str,
}

pub const OLD_APISERVER: OldRelease = OldRelease {
    package: "kubernetes-server=1.21.2",
    program: "kube-apiserver",
};

pub const OLD_HELM: OldRelease = OldRelease {
    package: "kubernetes-helm=3.19.0",
    program: "helm",
};

impl OldRelease {
    /// Installs the program if it is missing, and returns its path.
    pub fn ensure(&self, sh: &Shell) -> Result<PathBuf> {
        let prefix = host::cache()?.join(self.package.replace('=', "-"));
        let program = prefix.join("bin").join(self.program);
        if !program.exists() {
            install(sh, &prefix, [self.package].into(), &["--no-deps"])?;
        }
        Ok(program)
    }
}

pub fn install(sh: &Shell, prefix: &Path, packages: BTreeSet<&str>, flags: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let exists = prefix.join("conda-meta").is_dir();
    let prefix = prefix.to_str().context("the cache's path is not UTF-8")?;
    let packages = Vec::from_iter(packages);
    let mut arguments = vec![if exists { "install" } else { "create" }];
    arguments.extend([
        "-q",
        "-y",
        "-p",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
    ]);
    arguments.extend(flags.iter().chain(&packages));

    let installers = ["micromamba", "mamba", "conda"];
    let installer = installers.iter().find_map(|name| host::find(sh, name));
    let installer = installer.with_context(|| {
        format!(
            "some tools are missing, and none of micromamba, mamba and conda is on PATH. \
             Install one and try again, or run:\n  micromamba {}",
            arguments.join(" ")
        )
    })?;
    host::say(format!(
        "installing from conda-forge into {prefix}: {}",
        packages.join(" ")
    ));
    Ok(sh.cmd(installer).args(arguments).quiet().run()?)
}
