//! Whose plan the loader has: none, its predecessor's, or its own.

use std::{sync::Arc, time::Instant};

use serde_json::Value;
use tracing::info;

use crate::model::{
    checkpoint::{Checkpoint, Stored, Uptime},
    plan::Plan,
    reason::{Code, Reason},
    rules::Rule,
};

/// Each of the first three becomes `Synced` with the first whole view, and that is the only change.
pub(super) enum Phase {
    /// There is no plan. Whatever is attached is left alone.
    Cold {
        since: Instant,
    },
    /// A later release stored the plan. It is left alone too, for that release to come back to.
    Unreadable {
        reason: Reason,
        known_part: Option<Planned>,
    },
    /// The last loader's plan is kept up, by the node's own facts alone.
    Inherited {
        planned: Planned,
        /// Those of the plan. None if a later release wrote them.
        rules: Vec<Rule>,
        heard: Option<Uptime>,
    },
    Synced(Planned),
}

pub(super) struct Planned {
    pub plan: Arc<Plan>,
    /// The rules that it was made from, as they were written.
    pub rules: Arc<Value>,
}

impl From<Stored> for Phase {
    fn from(stored: Stored) -> Self {
        let (last, cause) = match stored {
            Stored::Absent => (Checkpoint::default(), None),
            Stored::Unreadable(error) => (Checkpoint::default(), Some(error)),
            Stored::Found(last) => {
                let cause = (last.unknown_entries > 0)
                    .then(|| format!("release {} has frontends of an unknown kind", last.version));
                (*last, cause)
            }
        };
        let rules = last.known_rules().unwrap_or_default();
        let planned = last.plan.map(|plan| Planned {
            plan,
            rules: last.rules,
        });
        match (cause, planned) {
            (Some(cause), known_part) => Self::Unreadable {
                reason: Reason::new(
                    Code::PlanUnreadable,
                    format!(
                        "the stored plan cannot be read ({cause}), so it and the redirects are left as they are until the first view"
                    ),
                    "let the loader reach the API server, or use the release that stored it",
                ),
                known_part,
            },
            (None, Some(planned)) => {
                let count = planned.plan.entries.len();
                info!("keeping the {count} frontends of the last plan until the first view");
                Self::Inherited {
                    planned,
                    rules,
                    heard: last.view.heard,
                }
            }
            (None, None) => Self::Cold {
                since: Instant::now(),
            },
        }
    }
}

impl Phase {
    /// The plan that the loader keeps the kernel to.
    pub(super) fn enforced(&self) -> Option<&Planned> {
        match self {
            Self::Cold { .. } | Self::Unreadable { .. } => None,
            Self::Inherited { planned, .. } | Self::Synced(planned) => Some(planned),
        }
    }

    /// The plan that the kernel follows, as far as it is known.
    pub(super) fn known(&self) -> Option<&Planned> {
        match self {
            Self::Unreadable { known_part, .. } => known_part.as_ref(),
            _ => self.enforced(),
        }
    }

    pub(super) fn is_synced(&self) -> bool {
        matches!(self, Self::Synced(_))
    }
}
