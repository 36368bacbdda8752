//! The loader's state, and the one step that brings the kernel in line with it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tracing::{info, warn};

use super::{Snapshot, changes};
use crate::{
    cluster::{Access, ApiServer, Cluster},
    datapath::{Datapath, Redirect},
    model::{
        checkpoint::{Checkpoint, Stored},
        plan::{Entry, Plan},
    },
    node::{Listeners, Sandboxes},
    planner::{self, Facts},
    rules::Rule,
    system,
};

/// A first start that fails on bad input does so within this time, and has then pinned nothing.
const PROBATION: Duration = Duration::from_secs(4);
/// The kernel takes milliseconds to list its sockets.
const LISTENER_PERIOD: Duration = Duration::from_secs(30);

pub struct Loader {
    pub cluster: Cluster,
    pub sandboxes: Sandboxes,
    pub datapath: Datapath,
    api_server: ApiServer,
    rules: Vec<Rule>,
    /// Reloaded rules. They take over once their watches have listed.
    next_rules: Option<Vec<Rule>>,
    checkpoint: Checkpoint,
    /// The checkpoint as it is in the pin directory.
    stored: Option<Arc<Checkpoint>>,
    /// Why the last loader's checkpoint, and what is attached, are left alone until the first view.
    hands_off: Option<String>,
    /// Why the node's own facts cannot be read.
    node_error: Option<String>,
    listeners: (Listeners, Instant),
    has_view: bool,
    is_dirty: bool,
    apply_errors: u64,
    started: Instant,
}

impl Loader {
    /// Starts from the last loader's plan, which holds until the API server gives a whole view.
    pub fn new(
        access: &Access,
        api_server: ApiServer,
        datapath: Datapath,
        stored: Stored,
        sandboxes: Sandboxes,
        rules: Vec<Rule>,
    ) -> Self {
        let (last, hands_off) = match stored {
            Stored::Absent => (Checkpoint::default(), None),
            Stored::Unreadable(error) => (Checkpoint::default(), Some(error)),
            Stored::Found(last) if last.unknown_entries > 0 => {
                let cause = format!("release {} has frontends of an unknown kind", last.version);
                (*last, Some(cause))
            }
            Stored::Found(last) => (*last, None),
        };
        match (&hands_off, &last.plan) {
            (Some(cause), _) => warn!(
                "the stored plan cannot be read ({cause}); leaving it and the redirects as they are until the first view"
            ),
            (None, Some(plan)) => info!(
                "keeping the {} frontends of the last plan until the first view",
                plan.entries.len()
            ),
            (None, None) => {}
        }
        let last_node = last.last_node(&access.node_name, sandboxes.local());
        let mut cluster = Cluster::new(access.clone(), last_node.clone());
        cluster.follow(rules.iter());
        Self {
            checkpoint: Checkpoint {
                version: crate::VERSION.to_owned(),
                node: access.node_name.clone(),
                config_error: None,
                apply_error: None,
                addresses: last_node.unwrap_or_default(),
                cgroup: Some(datapath.cgroup()),
                hook_faults: Vec::new(),
                unknown_entries: 0,
                ..last
            },
            cluster,
            sandboxes,
            datapath,
            api_server,
            rules,
            next_rules: None,
            stored: None,
            hands_off,
            node_error: None,
            listeners: (Listeners::read(), Instant::now()),
            has_view: false,
            is_dirty: true,
            apply_errors: 0,
            started: Instant::now(),
        }
    }

    pub fn reload(&mut self, rules: Result<Vec<Rule>, String>) {
        match &rules {
            Ok(rules) => info!("the config file has changed, and has {} rules", rules.len()),
            Err(error) => warn!("keeping the old rules: {error}"),
        }
        self.checkpoint.config_error = rules.as_ref().err().cloned();
        if let Ok(rules) = rules {
            self.cluster.follow(self.rules.iter().chain(&rules));
            self.next_rules = Some(rules);
        }
    }

    /// Plans from the view, if it is whole. Fails only if the first view can never come.
    pub fn replan(&mut self) -> Result<()> {
        if let Some(rules) = self
            .next_rules
            .take_if(|rules| self.cluster.view(rules).is_some())
        {
            self.cluster.follow(rules.iter());
            self.rules = rules;
        }
        self.refresh_node();
        // By facts that are known to be wrong, a live agent could pass for gone.
        if self.node_error.is_none()
            && let Some(plan) = self.next_plan()?
            && self.checkpoint.plan.as_ref() != Some(&plan)
        {
            self.checkpoint.plan = Some(plan);
            self.is_dirty = true;
        }

        let mut view = self.cluster.freshness();
        if !self.has_view {
            // The plan is still the last loader's, and as old as its view.
            view.heard = self.checkpoint.view.heard;
        }
        self.checkpoint.view = view;
        Ok(())
    }

    fn next_plan(&mut self) -> Result<Option<Plan>> {
        let (local, last) = (self.sandboxes.local(), self.checkpoint.plan.as_ref());
        let Some(view) = self.cluster.view(&self.rules) else {
            self.cluster.check_setup()?;
            return Ok(last.map(|last| planner::carry_over(last, local)));
        };
        let facts = Facts {
            api_server: self.api_server,
            boot: system::boot_time(),
            local,
            last,
        };
        let plan = planner::plan(&self.rules, &view, facts);
        changes::log_plan(last.filter(|_| self.has_view), &plan);
        self.checkpoint.rules = serde_json::to_value(&self.rules)?;
        self.checkpoint.addresses = view.node;
        (self.has_view, self.hands_off) = (true, None);
        Ok(Some(plan))
    }

    /// Returns whether anything has changed.
    fn refresh_node(&mut self) -> bool {
        let refreshed = self.sandboxes.refresh();
        let has_changed = !matches!(refreshed, Ok(false));
        self.node_error = refreshed.err().map(|error| format!("{error:#}"));
        self.is_dirty |= has_changed;
        has_changed
    }

    /// Looks for damage. Fails only if another loader has taken over.
    pub fn audit(&mut self) -> Result<()> {
        self.datapath.keep_lock()?;
        if self.refresh_node() {
            self.replan()?;
        }
        if let Err(error) = self.datapath.audit(self.sandboxes.topology.devices()) {
            self.apply_errors += 1;
            warn!("cannot repair: {error:#}");
        }
        if !self.datapath.has_checkpoint() {
            self.stored = None;
        }
        if self.listeners.1.elapsed() >= LISTENER_PERIOD {
            self.look_for_listeners();
        }
        self.is_dirty = true;
        Ok(())
    }

    /// A frontend must not stand aside for a process of the node, which would get its calls.
    pub fn look_for_listeners(&mut self) {
        self.listeners = (Listeners::read(), Instant::now());
        self.is_dirty = true;
    }

    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    /// Stores the checkpoint and applies the plan. A failure is recorded, and the next audit retries.
    pub fn commit(&mut self) {
        if self.hands_off.is_some() {
            return;
        }
        // The checkpoint goes first. Were it behind the maps, a successor would put an old backend back.
        self.store();
        // With no plan, whatever is attached is left alone.
        if std::mem::take(&mut self.is_dirty)
            && let Some(plan) = &self.checkpoint.plan
        {
            let redirect = |entry: &Entry| {
                let mut redirect = Redirect::of(entry)?;
                redirect.yields &= self.listeners.0.shadowed_by(entry.frontend).is_none();
                Some(redirect)
            };
            let redirects: Vec<_> = plan.entries.iter().filter_map(redirect).collect();
            let is_following =
                self.has_view && self.checkpoint.view.is_current() && self.node_error.is_none();
            let topology = &mut self.sandboxes.topology;
            let applied = (self.datapath.beat(is_following))
                .and_then(|()| self.datapath.apply(&redirects, topology));
            let error = applied.err().map(|error| format!("{error:#}"));
            self.checkpoint.apply_error = error.or(self.node_error.clone());
            self.apply_errors += u64::from(self.checkpoint.apply_error.is_some());
            self.checkpoint.interfaces = self.datapath.interfaces(topology.devices());
            self.checkpoint.hook_faults = self.datapath.faults();
            self.store();
        }
    }

    fn store(&mut self) {
        let is_on_probation = self.checkpoint.plan.is_none() && self.started.elapsed() < PROBATION;
        if is_on_probation || self.stored.as_deref() == Some(&self.checkpoint) {
            return;
        }
        changes::log_warnings(
            self.stored.as_deref().unwrap_or(&Checkpoint::default()),
            &self.checkpoint,
        );
        if let Err(error) = self.datapath.store(&self.checkpoint) {
            self.apply_errors += 1;
            warn!("cannot store the plan for `status`: {error:#}");
        }
        self.stored = Some(Arc::new(self.checkpoint.clone()));
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut waiting_for = Vec::new();
        if !self.has_view {
            waiting_for.push(format!(
                "the first view of: {}",
                self.checkpoint.view.waiting_for.join(", ")
            ));
            waiting_for.extend(
                self.checkpoint
                    .view
                    .errors
                    .iter()
                    .map(|error| format!("the API server: {error}")),
            );
        }
        waiting_for.extend(
            (self.hands_off.iter())
                .map(|cause| format!("a plan, as the stored one cannot be read: {cause}")),
        );
        let faults = self.datapath.grave_faults().into_iter();
        waiting_for.extend(faults.map(|fault| format!("a fault to end: {}", fault.message)));
        if !self.datapath.is_attached() {
            waiting_for.push("the programs to be attached".to_owned());
        }
        waiting_for.extend(
            self.checkpoint
                .apply_error
                .iter()
                .map(|error| format!("the plan to be applied: {error}")),
        );
        Snapshot {
            checkpoint: self
                .stored
                .clone()
                .unwrap_or_else(|| Arc::new(self.checkpoint.clone())),
            api_failures: self.cluster.failures(),
            repairs: self.datapath.repairs(),
            apply_errors: self.apply_errors,
            waiting_for,
        }
    }
}
