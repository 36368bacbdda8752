//! What a release of the chart puts in force.

use std::{fmt, str::FromStr};

use anyhow::{Error, Result, bail};

use super::{rules::Rule, scheduling::NodeFilter};

/// The default is no release at all.
#[derive(Clone, Default)]
pub(crate) struct Release {
    pub rules: Vec<Rule>,
    /// Where its loaders run.
    pub nodes: NodeFilter,
    pub stripping: Stripping,
}

/// The chart's `stripHostPorts`. It is `Never` on a cluster that has no mutating policies.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Stripping {
    /// Where Pod Security would reject the pod.
    Auto,
    Always,
    #[default]
    Never,
}

impl FromStr for Stripping {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => bail!("{text:?} is no way to strip hostPorts; use auto, always or never"),
        }
    }
}

/// The number by which Helm knows one install, upgrade or rollback.
#[derive(Clone, Copy)]
pub(crate) struct Revision(pub u32);

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
