//! This node's view of the cluster: its Node, its Pods, and the Services that rules name.

mod api;
mod watch;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, bail};
pub use api::{Access, ApiServer, FailureKind, connect};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use self::{
    api::Subject,
    watch::{Health, Watch, Watched},
};
use crate::{
    model::view::{Node, Pod, Service, View},
    rules::{Namespace, Rule, ServiceName, Source},
    system::Uptime,
};

/// RBAC that was created with the loader's pod may take a moment to reach every API server.
const REFUSALS_BEFORE_GIVING_UP: u32 = 4;

impl Watched for Node {
    type Spec = wire::Unread;
    type Status = wire::NodeStatus;
}

impl Watched for Pod {
    type Spec = wire::PodSpec;
    type Status = wire::PodStatus;
}

impl Watched for Service {
    type Spec = wire::ServiceSpec;
    type Status = wire::Unread;
}

/// How well the view is being kept up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Freshness {
    /// The last response on the watch that has been quiet for longest.
    pub heard: Option<Uptime>,
    /// A sound watch is never quiet for longer than this.
    pub patience: Duration,
    pub errors: Vec<String>,
    /// Watches that have not had their first list.
    pub waiting_for: Vec<String>,
}

impl Freshness {
    /// Whether a change in the cluster would have been heard of.
    pub fn is_current(&self) -> bool {
        self.errors.is_empty() && (self.heard).is_some_and(|heard| heard.elapsed() <= self.patience)
    }
}

pub struct Shared {
    access: Access,
    changed: Notify,
    failures: [AtomicU64; FailureKind::NAMES.len()],
}

impl Shared {
    fn count(&self, kind: FailureKind) {
        self.failures[kind as usize].fetch_add(1, Ordering::Relaxed);
    }
}

pub struct Cluster {
    shared: Arc<Shared>,
    node: Watch<Node>,
    /// Outlasts a deleted Node object, which the kubelet will register again.
    last_node: Option<Node>,
    pods: BTreeMap<Namespace, Watch<Pod>>,
    services: BTreeMap<ServiceName, Watch<Service>>,
}

impl Cluster {
    /// `last_node` holds the addresses that the Node had under an earlier loader.
    pub fn new(access: Access, last_node: Option<Node>) -> Self {
        let subject = Subject::Node(access.node_name.clone());
        let shared = Arc::new(Shared {
            access,
            changed: Notify::new(),
            failures: Default::default(),
        });
        Self {
            node: Watch::start(subject, Arc::clone(&shared)),
            shared,
            last_node,
            pods: BTreeMap::new(),
            services: BTreeMap::new(),
        }
    }

    /// Starts the watches that `rules` need, and stops all others.
    pub fn follow<'a>(&mut self, rules: impl Iterator<Item = &'a Rule> + Clone) {
        let namespaces: BTreeSet<_> = rules.clone().map(|rule| rule.source.namespace()).collect();
        let services: BTreeSet<_> = rules.filter_map(service_of).collect();
        self.pods
            .retain(|namespace, _| namespaces.contains(namespace));
        self.services.retain(|name, _| services.contains(name));
        for namespace in namespaces {
            let subject = self.pods_subject(namespace);
            (self.pods.entry(namespace.clone()))
                .or_insert_with(|| Watch::start(subject, Arc::clone(&self.shared)));
        }
        for name in services {
            let subject = Subject::Service(name.clone());
            (self.services.entry(name.clone()))
                .or_insert_with(|| Watch::start(subject, Arc::clone(&self.shared)));
        }
    }

    /// Completes when a view or its freshness may have changed since the last call.
    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    /// `None` until every watch that `rules` need has listed.
    pub fn view(&mut self, rules: &[Rule]) -> Option<View> {
        if let Some(node) = listed(&self.node)?.pop() {
            self.last_node.get_or_insert_default().update(&node);
        }
        let mut view = View {
            node: self.last_node.clone()?,
            ..View::default()
        };
        for rule in rules {
            let namespace = rule.source.namespace();
            if !view.pods.contains_key(namespace) {
                view.pods
                    .insert(namespace.clone(), listed(self.pods.get(namespace)?)?);
            }
            if let Some(name) = service_of(rule) {
                view.services.extend(
                    listed(self.services.get(name)?)?
                        .pop()
                        .map(|found| (name.clone(), found)),
                );
            }
        }
        Some(view)
    }

    /// Fails if the first view will never come without the operator's help.
    pub fn check_setup(&self) -> Result<()> {
        for (subject, health) in self.health() {
            if let Some(failure) = &health.failure
                && health.only_forbidden
                && health.failures >= REFUSALS_BEFORE_GIVING_UP
            {
                bail!(subject.explain(failure));
            }
        }
        if self.last_node.is_none() && self.node_is_missing() {
            bail!(
                "node {} was not found; set --node-name or NODE_NAME to this node's name in `kubectl get nodes`",
                self.shared.access.node_name
            );
        }
        Ok(())
    }

    pub fn freshness(&self) -> Freshness {
        let watches: Vec<_> = self.health().collect();
        let mut errors: Vec<_> = (watches.iter())
            .filter_map(|(subject, health)| Some(subject.explain(health.failure.as_ref()?)))
            .collect();
        if self.node_is_missing() {
            errors.push(format!(
                "node {} was not found",
                self.shared.access.node_name
            ));
        }
        Freshness {
            heard: watches.iter().filter_map(|(_, health)| health.heard).min(),
            patience: Duration::from_secs(self.shared.access.watch_timeout.into()) + watch::GRACE,
            errors,
            waiting_for: (watches.iter())
                .filter(|(_, health)| health.heard.is_none())
                .map(|(subject, _)| subject.to_string())
                .collect(),
        }
    }

    /// In the order of [`FailureKind::NAMES`].
    pub fn failures(&self) -> [u64; FailureKind::NAMES.len()] {
        self.shared
            .failures
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed))
    }

    fn node_is_missing(&self) -> bool {
        listed(&self.node).is_some_and(|nodes| nodes.is_empty())
    }

    fn pods_subject(&self, namespace: &Namespace) -> Subject {
        Subject::Pods {
            namespace: namespace.clone(),
            node: self.shared.access.node_name.clone(),
        }
    }

    fn health(&self) -> impl Iterator<Item = (Subject, Health)> {
        let node = (
            Subject::Node(self.shared.access.node_name.clone()),
            self.node.cache().health.clone(),
        );
        let pods = (self.pods.iter())
            .map(|(namespace, watch)| (self.pods_subject(namespace), watch.cache().health.clone()));
        let services = (self.services.iter())
            .map(|(name, watch)| (Subject::Service(name.clone()), watch.cache().health.clone()));
        [node].into_iter().chain(pods).chain(services)
    }
}

fn service_of(rule: &Rule) -> Option<&ServiceName> {
    match &rule.source {
        Source::Service(name) => Some(name),
        Source::Pods { .. } => None,
    }
}

fn listed<T: Watched>(watch: &Watch<T>) -> Option<Vec<Arc<T>>> {
    let cache = watch.cache();
    cache
        .health
        .heard
        .map(|_| cache.objects.values().cloned().collect())
}
