//! What the plan needs besides the rules and the cluster's objects.

use k8s_openapi::jiff::Timestamp;

use crate::model::{plan::Plan, sandbox::Local, view::ApiServer};

#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub api_server: ApiServer,
    pub boot: Timestamp,
    pub local: &'a Local,
    pub last: Option<&'a Plan>,
}
