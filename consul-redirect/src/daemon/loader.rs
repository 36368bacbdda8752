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
    datapath::Datapath,
    plan::{Entry, Facts, Plan},
    record::Record,
    rules::Rule,
};

/// A first start that fails on bad input does so within this time, and has then pinned nothing.
const PROBATION: Duration = Duration::from_secs(4);

pub struct Loader {
    pub cluster: Cluster,
    pub datapath: Datapath,
    api_server: ApiServer,
    rules: Vec<Rule>,
    /// Reloaded rules. They take over once their watches have listed.
    next_rules: Option<Vec<Rule>>,
    record: Record,
    /// The record as it is in the pin directory.
    stored: Option<Arc<Record>>,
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
        rules: Vec<Rule>,
    ) -> Self {
        let last = datapath
            .stored()
            .as_deref()
            .and_then(Record::from_bytes)
            .unwrap_or_default();
        if let Some(plan) = &last.plan {
            info!(
                "keeping the {} frontends of the last plan until the first view",
                plan.entries.len()
            );
        }
        let mut cluster = Cluster::new(access.clone());
        cluster.follow(rules.iter());
        Self {
            cluster,
            datapath,
            api_server,
            rules,
            next_rules: None,
            record: Record {
                version: crate::VERSION.to_owned(),
                node: access.node_name.clone(),
                config_error: None,
                apply_error: None,
                ..last
            },
            stored: None,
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
        self.record.config_error = rules.as_ref().err().cloned();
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
        if let Some(view) = self.cluster.view(&self.rules) {
            let last = self.record.plan.as_ref();
            let plan = Plan::new(&self.rules, &view, &Facts::now(self.api_server, last));
            changes::log_plan(last.filter(|_| self.has_view), &plan);
            if last != Some(&plan) {
                self.record.plan = Some(plan);
                self.is_dirty = true;
            }
            if self.record.rules != self.rules {
                self.record.rules.clone_from(&self.rules);
            }
            self.has_view = true;
        } else if !self.has_view {
            self.cluster.check_setup()?;
        }

        let mut view = self.cluster.freshness();
        if !self.has_view {
            // The plan is still the last loader's, and as old as its view.
            view.heard = self.record.view.heard;
        }
        self.record.view = view;
        Ok(())
    }

    /// Looks for damage. Fails only if another loader has taken over.
    pub fn audit(&mut self) -> Result<()> {
        self.datapath.keep_lock()?;
        if let Err(error) = self.datapath.audit() {
            self.apply_errors += 1;
            warn!("cannot repair: {error:#}");
        }
        if self.datapath.stored().is_none() {
            self.stored = None;
        }
        self.is_dirty = true;
        Ok(())
    }

    pub fn network_changed(&mut self) {
        self.is_dirty = true;
    }

    /// Stores the record and applies the plan. A failure is recorded, and the next audit retries.
    pub fn commit(&mut self) {
        // The record goes first. Were it behind the maps, a successor would put an old backend back.
        self.store();
        // With no plan, whatever is attached is left alone.
        if std::mem::take(&mut self.is_dirty)
            && let Some(plan) = &self.record.plan
        {
            let redirects: Vec<_> = plan.entries.iter().filter_map(Entry::redirect).collect();
            let applied = self.datapath.apply(&redirects);
            self.apply_errors += u64::from(applied.is_err());
            self.record.apply_error = applied.err().map(|error| format!("{error:#}"));
            self.record.interfaces = self.datapath.interfaces();
            self.store();
        }
    }

    fn store(&mut self) {
        let is_on_probation = self.record.plan.is_none() && self.started.elapsed() < PROBATION;
        if is_on_probation || self.stored.as_deref() == Some(&self.record) {
            return;
        }
        changes::log_warnings(
            self.stored.as_deref().unwrap_or(&Record::default()),
            &self.record,
        );
        let stored = serde_json::to_vec(&self.record)
            .map_err(Into::into)
            .and_then(|bytes| self.datapath.store(&bytes));
        if let Err(error) = stored {
            self.apply_errors += 1;
            warn!("cannot store the plan for `status`: {error:#}");
        }
        self.stored = Some(Arc::new(self.record.clone()));
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut waiting_for = Vec::new();
        if !self.has_view {
            waiting_for.push(format!(
                "the first view of: {}",
                self.record.view.waiting_for.join(", ")
            ));
            waiting_for.extend(
                self.record
                    .view
                    .errors
                    .iter()
                    .map(|error| format!("the API server: {error}")),
            );
        }
        if !self.datapath.is_attached() {
            waiting_for.push("the programs to be attached".to_owned());
        }
        waiting_for.extend(
            self.record
                .apply_error
                .iter()
                .map(|error| format!("the plan to be applied: {error}")),
        );
        Snapshot {
            record: self
                .stored
                .clone()
                .unwrap_or_else(|| Arc::new(self.record.clone())),
            api_failures: self.cluster.failures(),
            repairs: self.datapath.repairs(),
            apply_errors: self.apply_errors,
            waiting_for,
        }
    }
}
