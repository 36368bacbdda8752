//! Lists the pods that a selector matches.

use kube::core::params::ListParams;

use super::{census::PODS, reader::Reader, wire};
use crate::model::{
    census::Resident,
    reason::Reason,
    rules::{Namespace, Selector},
};

impl Reader {
    /// The pods that a selector matches, also those that wait for a node or have finished: their
    /// workloads may run on any node later.
    pub(crate) async fn selected_pods(
        &self,
        namespace: &Namespace,
        selector: &Selector,
    ) -> Result<Vec<Resident>, Reason> {
        let mut pods = Vec::new();
        let keep = |pod: wire::Pod, _| pods.extend(pod.into_resident().map(|(_node, pod)| pod));
        let params = ListParams::default().labels(&selector.to_string());
        self.list(PODS, Some(namespace), params, keep).await?;
        Ok(pods)
    }
}
