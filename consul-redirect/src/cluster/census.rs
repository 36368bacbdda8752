//! Lists a whole cluster, and keeps only what its checks need.

use std::{collections::BTreeMap, sync::Arc};

use kube::core::params::ListParams;

use super::{
    reader::{Kind, Reader},
    service_of, wire,
};
use crate::model::{
    census::{Census, DaemonSet, Host, Loaders, Reports, Resident},
    reason::Reason,
    report,
    rules::{Namespace, Rule},
};

const NODES: Kind = Kind("/api/v1", "nodes");
pub(super) const PODS: Kind = Kind("/api/v1", "pods");
const SERVICES: Kind = Kind("/api/v1", "services");
const CONFIG_MAPS: Kind = Kind("/api/v1", "configmaps");
const DAEMON_SETS: Kind = Kind("/apis/apps/v1", "daemonsets");
const LEASES: Kind = Kind("/apis/coordination.k8s.io/v1", "leases");
const POLICIES: Kind = Kind("/apis/networking.k8s.io/v1", "networkpolicies");

/// The key of the rules in the chart's ConfigMap.
const RULES_FILE: &str = "rules.yaml";

impl Reader {
    pub(crate) async fn daemon_sets(
        &self,
        namespace: Option<&Namespace>,
    ) -> Result<Vec<DaemonSet>, Reason> {
        let mut found = Vec::new();
        let keep = |it: wire::DaemonSet, _| found.extend(it.into_model());
        (self.list(DAEMON_SETS, namespace, ListParams::default(), keep)).await?;
        Ok(found)
    }

    /// The text of a release's rules.
    pub(crate) async fn rules_file(&self, loaders: &Loaders) -> Result<String, Reason> {
        let mut map: wire::ConfigMap =
            (self.get(CONFIG_MAPS, &loaders.namespace, &loaders.config_map)).await?;
        Ok(map.data.remove(RULES_FILE).unwrap_or_default())
    }

    /// All that it takes to judge `rules`. If `loaders` are given, also their pods, for [`Self::leases`].
    pub(crate) async fn census(
        &self,
        rules: &[&Rule],
        loaders: Option<&Loaders>,
    ) -> Result<(Census, Reports), Reason> {
        let mut census = Census::default();
        for name in rules.iter().copied().filter_map(service_of) {
            let params = ListParams::default().fields(&format!("metadata.name={}", name.name));
            let keep = |it: wire::Service, _| {
                census.services.insert(name.clone(), Arc::new(it.into()));
            };
            (self.list(SERVICES, Some(&name.namespace), params, keep)).await?;
        }
        let agents: Vec<_> = (rules.iter())
            .filter_map(|rule| Some((rule.source.namespace(), census.selector(rule)?)))
            .collect();
        let matters = |Resident { workload, pod, .. }: &Resident| {
            pod.ports.iter().any(|port| port.host_port.is_some())
                || (agents.iter()).any(|(namespace, selector)| {
                    **namespace == workload.namespace && selector.matches(&pod.labels)
                })
        };

        let mut reports = Reports::default();
        let mut residents = BTreeMap::<_, Vec<_>>::new();
        let pods = self.live_pods(None, ListParams::default(), |node, resident| {
            if loaders.is_some_and(|loaders| is_loader(loaders, &resident)) {
                reports.pods.entry(node).or_default().push(resident.pod);
            } else if matters(&resident) {
                residents.entry(node).or_default().push(resident);
            }
        });
        let mut nodes = BTreeMap::new();
        let keep_node = |it: wire::Node, _| drop(nodes.insert(it.metadata.name.clone(), it.into()));
        let keep_policy = |it: wire::Policy, _| census.policies.extend(it.into_model());
        (census.daemon_sets, ..) = tokio::try_join!(
            self.daemon_sets(None),
            self.list(NODES, None, ListParams::default(), keep_node),
            self.list(POLICIES, None, ListParams::default(), keep_policy),
            pods,
        )?;

        // A pod whose Node is gone, or is newer than the list, is on a host with no address.
        for (name, pods) in residents {
            let host = Host {
                pods,
                ..Host::default()
            };
            census.hosts.insert(name, host);
        }
        for (name, node) in nodes {
            census.hosts.entry(name).or_default().node = node;
        }
        for (name, host) in &mut census.hosts {
            host.has_loader = reports.pods.contains_key(name);
        }
        Ok((census, reports))
    }

    /// What `loaders` report, with no right outside their namespace.
    pub(crate) async fn reports(&self, loaders: &Loaders) -> Result<Reports, Reason> {
        let mut reports = Reports::default();
        let params = ListParams::default().labels(&loaders.selector.to_string());
        self.live_pods(Some(&loaders.namespace), params, |node, resident| {
            reports.pods.entry(node).or_default().push(resident.pod);
        })
        .await?;
        self.leases(loaders, &mut reports).await?;
        Ok(reports)
    }

    /// Those that are on a node and have not finished.
    async fn live_pods(
        &self,
        namespace: Option<&Namespace>,
        params: ListParams,
        mut keep: impl FnMut(String, Resident),
    ) -> Result<(), Reason> {
        self.list(PODS, namespace, params, |pod: wire::Pod, _| {
            if let Some((node, resident)) = pod.into_resident()
                && !(node.is_empty() || resident.pod.finished)
            {
                keep(node, resident);
            }
        })
        .await
    }

    /// To be read last, so that no report is older than the pods that it is compared with.
    pub(crate) async fn leases(
        &self,
        loaders: &Loaders,
        reports: &mut Reports,
    ) -> Result<(), Reason> {
        let label = format!("{}={}", report::LABEL, loaders.daemon_set);
        let keep = |it: wire::Lease, now| reports.leases.extend([it.into_model(now)]);
        let params = ListParams::default().labels(&label);
        (self.list(LEASES, Some(&loaders.namespace), params, keep)).await
    }
}

fn is_loader(loaders: &Loaders, resident: &Resident) -> bool {
    resident.workload.namespace == loaders.namespace
        && loaders.selector.matches(&resident.pod.labels)
}
