//! `check release`: the hook in front of each install, upgrade, rollback and uninstall of the chart.
//!
//! All that it says goes to stderr. Helm prints the pod's log, in which two streams come in any order.

use anyhow::{Context as _, Result, anyhow, bail};
use clap::Parser;

use super::{check::StripFlags, cluster, progress, run::RunFlags};
use crate::{
    check::{self, Verdict},
    model::{
        release::{Release, Revision, Stripping},
        scheduling::NodeFilter,
    },
};

pub(super) const UNKNOWN: &str =
    "what this would cut off is not known (the chart's checks.preflight=false skips this check)";

#[derive(clap::Args)]
#[group(id = "preflight")]
pub(super) struct Flags {
    /// What Helm is about to do
    #[arg(long)]
    action: Action,
    /// The chart's stripHostPorts, as it would take effect
    #[arg(long, value_name = "WHERE", default_value = "never")]
    strip_host_ports: Stripping,
    /// The loaders' nodeSelector and affinity
    #[arg(long, value_name = "JSON", default_value = "{}")]
    #[arg(value_parser = |text: &str| serde_json::from_str::<NodeFilter>(text))]
    nodes: NodeFilter,
    #[command(flatten)]
    strip: StripFlags,
    /// The loaders' arguments. With none, no loader would be left
    #[arg(last = true)]
    loader: Vec<String>,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Action {
    Upgrade,
    Rollback,
    Uninstall,
}

/// The loaders' command line.
#[derive(Parser)]
enum Loader {
    Run(RunFlags),
}

impl Flags {
    pub(super) async fn run(self) -> Result<()> {
        let mut revision = None;
        let objection = match self.judge(&mut revision).await {
            Ok(verdict) => {
                progress(&verdict);
                if verdict.safe {
                    progress("This change cuts off no call.");
                    return Ok(());
                }
                "for the failures above".to_owned()
            }
            Err(error) => format!("as it cannot be judged: {error:#}"),
        };
        let (what, state) = match self.action {
            Action::Upgrade => bail!("these values are refused, {objection}\nNothing has changed."),
            Action::Rollback => ("rollback", "pending-rollback"),
            Action::Uninstall => ("uninstall", "uninstalling"),
        };
        let release = &self.strip.release;
        let (name, namespace) = (
            release.release.as_deref().unwrap_or("RELEASE"),
            &release.namespace,
        );
        let (revision, hint) = match revision {
            Some(revision) => (
                revision.to_string(),
                "If Helm has pruned that revision, take",
            ),
            None => ("REVISION".to_owned(), "For REVISION, take"),
        };
        bail!(
            "the {what} is refused, {objection}\n\
             Nothing has changed, but Helm now has the release as {state}, and will not upgrade it. To end that, run:\n\n  \
             helm rollback {name} {revision} -n {namespace} --no-hooks\n\n\
             {hint} the last that was deployed, from `helm history {name} -n {namespace}`."
        )
    }

    /// Sets `revision` to the one in force as soon as that is known.
    async fn judge(&self, revision: &mut Option<Revision>) -> Result<Verdict> {
        let reader = self.strip.cluster.connect(true).await?;
        let loaders = self.strip.release.find(&reader).await?;
        let mut installed = Release::default();
        if let Some(loaders) = &loaders {
            let stored = reader.stored_release(loaders).await.context(UNKNOWN)?;
            *revision = stored.revision;
            installed = cluster::installed(&stored, loaders).context(UNKNOWN)?;
        }
        let next = self.next(&installed)?;
        let releases = [&installed, &next];
        let (census, mut reports) =
            cluster::read_change(&reader, releases, loaders.as_ref()).await?;
        if let Some(loaders) = loaders
            .as_ref()
            .filter(|_| next.stripping == Stripping::Always)
        {
            reader.leases(loaders, &mut reports).await?;
        }
        let tolerance = self.strip.tolerance();
        Ok(check::preflight(
            releases,
            loaders.as_ref(),
            (&census, &reports),
            tolerance,
        ))
    }

    /// Reads the loaders' arguments as they will, so that `extraArgs` count too.
    fn next(&self, installed: &Release) -> Result<Release> {
        if self.loader.is_empty() {
            return Ok(Release {
                nodes: installed.nodes.clone(),
                ..Release::default()
            });
        }
        let words = [env!("CARGO_PKG_NAME")].into_iter();
        let parsed = Loader::try_parse_from(words.chain(self.loader.iter().map(String::as_str)));
        let Loader::Run(flags) = parsed.map_err(|error| {
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default();
            let cause = cause.trim_start_matches("error: ");
            anyhow!("the loaders would not start: {cause}; correct extraArgs or extraEnv")
        })?;
        Ok(Release {
            rules: flags.rules.source()?.rules()?,
            nodes: self.nodes.clone(),
            stripping: self.strip_host_ports,
        })
    }
}
