//! `cargo xtask test`: the test targets, what each needs, and a summary.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::setup::{self, Need};
use crate::{host, lab};

#[derive(clap::Args)]
pub struct Options {
    /// Run only this target
    target: Option<Target>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Arguments for the test harness, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Target {
    /// Unit and property tests, which need no root
    Unit,
    /// The Helm chart, the manifests, strip-host-ports and the archives
    Chart,
    /// The socket path
    Socket,
    /// Watches, faults, upgrades and repair
    Loader,
    /// The command line, status and metrics
    Operator,
    /// The packet path
    Packet,
    /// Real kubelets, with the image installed by Helm
    Cluster,
    /// Linux 6.1 and 6.12 in qemu
    Kernels,
    /// The watch scenarios of `loader` against kube-apiserver 1.21
    OldApi,
}

impl Target {
    fn name(self) -> String {
        let value = self.to_possible_value().expect("no target is hidden");
        value.get_name().to_owned()
    }

    fn needs(self) -> &'static [Need] {
        match self {
            Self::Unit => &[],
            Self::Chart => &[Need::Lab, Need::Helm, Need::OldHelm],
            Self::Socket | Self::Loader | Self::Operator | Self::Packet => {
                &[Need::Lab, Need::Clients]
            }
            Self::Cluster => &[Need::Lab, Need::NodePrograms, Need::Containers, Need::Helm],
            Self::Kernels => &[Need::Lab, Need::Clients, Need::Vm],
            Self::OldApi => &[Need::Lab, Need::Clients, Need::OldApiServer],
        }
    }

    fn run(self, sh: &Shell, options: &Options) -> Result<()> {
        let mut filter = options.filter.clone();
        let cargo = match self {
            Self::Unit => cmd!(sh, "cargo test --locked --workspace --lib --bins"),
            Self::OldApi => {
                filter = Some(format!("watch::{}", filter.unwrap_or_default()));
                // Set on the shell, from where it is handed through sudo.
                let _old = sh.push_env("LAB_APISERVER", setup::conda::OLD_APISERVER.ensure(sh)?);
                lab::cargo(sh, "test")?.args(["--test", "loader"])
            }
            _ => lab::cargo(sh, "test")?.args(["--test", &self.name()]),
        };
        let cargo = cargo.args(["--no-fail-fast", "--"]);
        Ok(cargo.args(filter).args(&options.harness).quiet().run()?)
    }
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let targets = match &options.target {
        Some(target) => std::slice::from_ref(target),
        None => Target::value_variants(),
    };
    if targets == [Target::Unit] {
        setup::toolchain::ensure(sh)?;
    } else {
        let needs = targets.iter().flat_map(|target| target.needs());
        lab::prepare(sh, &needs.copied().collect::<Vec<_>>())?;
    }
    if targets.contains(&Target::Chart) || targets.contains(&Target::Cluster) {
        lab::package(sh)?;
    }

    let mut summary = Vec::new();
    let mut failed = Vec::new();
    for target in targets {
        host::say(format!("testing {}", target.name()));
        let start = Instant::now();
        let verdict = match target.run(sh, options) {
            Ok(()) => "ok",
            Err(error) => {
                host::say(format!("{error:#}"));
                failed.push(target.name());
                "FAILED"
            }
        };
        let seconds = start.elapsed().as_secs();
        summary.push(format!("{:<10}{verdict:<8}{seconds:>4} s", target.name()));
    }
    summary.into_iter().for_each(host::say);
    ensure!(
        failed.is_empty(),
        "failed: {}. Run one again with `cargo xtask test TARGET [FILTER]`",
        failed.join(", ")
    );
    Ok(())
}
