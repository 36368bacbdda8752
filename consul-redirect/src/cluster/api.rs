//! Requests to the API server, and what their failures mean.

use std::{
    env, fmt, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use futures_util::{AsyncBufRead, TryStreamExt as _};
use http_body_util::BodyExt as _;
use kube::{
    Client, Config,
    client::Body,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    core::{
        Request,
        params::{ListParams, VersionMatch, WatchParams},
    },
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    reply,
    wire::{List, Unread},
};
use crate::model::{
    reason::{Code, Reason},
    rules::{Namespace, ServiceName},
    view::ApiServer,
};

/// Has a list come from the API server's cache as it is. A lagging replica's could name a dead pod.
pub(super) const ANY_VERSION: &str = "0";
const PROXY_FIX: &str = "write HTTPS_PROXY like http://proxy:3128";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// A client for the cluster in `kubeconfig`, or for the one that this pod runs in.
pub(crate) async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    client(config(kubeconfig, None).await?)
}

pub(super) fn client(config: Config) -> Result<Client> {
    Ok(Client::try_from(config).map_err(|error| {
        // Its own message would show the proxy's password.
        if let kube::Error::ProxyProtocolUnsupported { .. } = error {
            return Reason::set_up("the proxy's URL has no known scheme", PROXY_FIX);
        }
        let message = format!("cannot use the credentials for the API server: {error}");
        Reason::set_up(message, "check the kubeconfig")
    })?)
}

pub(super) async fn config(kubeconfig: Option<&Path>, context: Option<String>) -> Result<Config> {
    let mut config = match kubeconfig.filter(|paths| !paths.as_os_str().is_empty()) {
        Some(paths) => from_files(paths, context).await.map_err(|error| {
            let message = format!("cannot use the kubeconfig {}: {error}", paths.display());
            let fix = match error.downcast_ref() {
                Some(KubeconfigError::ParseProxyUrl(_)) => PROXY_FIX,
                Some(KubeconfigError::ParseNoProxy(_)) => {
                    "list hosts, addresses and ranges with one comma between them, and none at either end"
                }
                _ => "check --kubeconfig",
            };
            Reason::set_up(message, fix)
        })?,
        None if context.is_some() => {
            bail!(Reason::set_up(
                "there is no kubeconfig for --context",
                "pass --kubeconfig"
            ))
        }
        None => Config::incluster().map_err(|error| {
            let message = format!("no in-cluster credentials ({error})");
            Reason::set_up(message, "outside a pod, pass --kubeconfig")
        })?,
    };
    // The client's own retries would hide an outage for minutes.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    Ok(config)
}

/// Like kubectl's, the path may be a list, of which some files may be missing.
async fn from_files(paths: &Path, context: Option<String>) -> Result<Config> {
    let mut merged = Kubeconfig::default();
    let is_any_there = env::split_paths(paths).any(|path| path.exists());
    for path in env::split_paths(paths).filter(|path| path.exists() || !is_any_there) {
        merged = merged.merge(Kubeconfig::read_from(path)?)?;
    }
    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    Ok(Config::from_custom_kubeconfig(merged, &options).await?)
}

/// How to reach the cluster, and which node this is.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub node_name: String,
    /// `None` for the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// How long one watch lasts, in seconds.
    pub watch_timeout: u32,
}

impl Access {
    pub(crate) async fn connect(&self) -> Result<Client> {
        connect(self.kubeconfig.as_deref()).await
    }

    pub(crate) async fn api_server(&self) -> Result<ApiServer> {
        let url = config(self.kubeconfig.as_deref(), None).await?.cluster_url;
        Ok(ApiServer {
            ip: url
                .host()
                .and_then(|host| host.trim_matches(['[', ']']).parse().ok()),
            port: url
                .port_u16()
                .unwrap_or(if url.scheme_str() == Some("http") {
                    80
                } else {
                    443
                }),
        })
    }
}

/// What one watch is of. Each is narrowed to this node or to one name by the API server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Node(String),
    Pods { namespace: Namespace, node: String },
    Service(ServiceName),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(f, "node {name}"),
            Self::Pods { namespace, .. } => write!(f, "pods in namespace {namespace}"),
            Self::Service(name) => write!(f, "service {name}"),
        }
    }
}

impl Subject {
    fn request(&self) -> (Request, String) {
        match self {
            Self::Node(name) => (
                Request::new("/api/v1/nodes"),
                format!("metadata.name={name}"),
            ),
            Self::Pods { namespace, node } => (
                Request::new(format!("/api/v1/namespaces/{namespace}/pods")),
                format!("spec.nodeName={node}"),
            ),
            Self::Service(ServiceName { namespace, name }) => (
                Request::new(format!("/api/v1/namespaces/{namespace}/services")),
                format!("metadata.name={name}"),
            ),
        }
    }

    /// The whole list, at the latest version or at one no older than `version`.
    pub(super) async fn list<T: DeserializeOwned + Send + 'static>(
        &self,
        client: &Client,
        version: Option<&str>,
    ) -> Result<List<T>, Failure> {
        let list: List<T> = self.list_where(client, version, "").await?;
        if !list.metadata.r#continue.is_empty() {
            return Err(Failure::new(
                FailureKind::Malformed,
                "the list is incomplete",
            ));
        }
        Ok(list)
    }

    /// Fails if the cluster has not come as far as `version`. It costs etcd the read of one key, and
    /// no object is sent.
    ///
    /// With `NotOlderThan` the API server's cache would answer, which can lag for minutes while
    /// nothing of this kind changes.
    pub(super) async fn confirm(&self, client: &Client, version: &str) -> Result<(), Failure> {
        let nothing = match self {
            // RBAC takes the request's name from the selector, so that must name no other object.
            Self::Node(name) | Self::Service(ServiceName { name, .. }) => {
                format!(",metadata.name!={name}")
            }
            Self::Pods { .. } => ",metadata.name=-".to_owned(),
        };
        let list = self.list_where::<Unread>(client, None, &nothing).await?;
        let latest = list.metadata.resource_version;
        match (latest.parse::<u128>(), version.parse()) {
            (Ok(latest), Ok(seen)) if latest >= seen => Ok(()),
            _ => Err(Failure::new(
                FailureKind::Gone,
                format_args!("the resource version went back from {version} to {latest}"),
            )),
        }
    }

    async fn list_where<T: DeserializeOwned + Send + 'static>(
        &self,
        client: &Client,
        version: Option<&str>,
        more_fields: &str,
    ) -> Result<List<T>, Failure> {
        let (request, fields) = self.request();
        let mut params = ListParams::default().fields(&(fields + more_fields));
        if let Some(version) = version {
            params = params.at(version).matching(VersionMatch::NotOlderThan);
        }
        let list = async { reply::parse(get(client, request.list(&params)).await?).await };
        (timeout(LIST_TIMEOUT, list).await).unwrap_or(Err(Failure::silence(LIST_TIMEOUT)))
    }

    /// The events after `version`, one a line, for `seconds`.
    pub(super) async fn watch(
        &self,
        client: &Client,
        version: &str,
        seconds: u32,
    ) -> Result<impl AsyncBufRead + use<>, Failure> {
        let (request, fields) = self.request();
        let params = WatchParams::default().fields(&fields).timeout(seconds);
        let body = get(client, request.watch(&params, version)).await?;
        Ok((body.into_data_stream().map_err(io::Error::other)).into_async_read())
    }

    pub(super) fn explain(&self, failure: &Failure) -> Reason {
        let (resource, role) = match self {
            Self::Node(_) => ("nodes", "a ClusterRole".to_owned()),
            Self::Pods { namespace, .. } => ("pods", format!("a Role in namespace {namespace}")),
            Self::Service(name) => (
                "services",
                format!("a Role in namespace {}", name.namespace),
            ),
        };
        let fix = match failure.kind {
            FailureKind::Forbidden => {
                format!("RBAC must allow list and watch on {resource}, through {role}")
            }
            FailureKind::Unauthorized => "check the token or client certificate".to_owned(),
            _ => "check that this node can reach the API server".to_owned(),
        };
        let message = format!("cannot watch {self}: {}", failure.message);
        Reason::new(Code::WatchFailed, message, fix)
    }
}

async fn get(
    client: &Client,
    request: Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
) -> Result<Body, Failure> {
    let request = request.map_err(kube::Error::BuildRequest)?;
    let response = client.send(request.map(Into::into)).await?;
    Ok(reply::accept(response).await?.into_body())
}

/// A label of the API error metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Unreachable,
    Timeout,
    Unauthorized,
    Forbidden,
    /// The version has expired, or is from before a restore of etcd.
    Gone,
    Throttled,
    Server,
    Malformed,
}

impl FailureKind {
    pub(crate) const NAMES: [&str; 8] = [
        "unreachable",
        "timeout",
        "unauthorized",
        "forbidden",
        "gone",
        "throttled",
        "server",
        "malformed",
    ];
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// The HTTP status, if the API server refused.
    pub status: Option<u16>,
    /// How long the API server has asked to be left alone.
    pub retry_after: Duration,
}

impl Failure {
    pub(super) fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: format!("{message:#}").replace('\n', " "),
            status: None,
            retry_after: Duration::ZERO,
        }
    }

    pub(super) fn silence(waited: Duration) -> Self {
        Self::new(
            FailureKind::Timeout,
            format_args!("no answer within {} s", waited.as_secs()),
        )
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                let mut causes = status.details.iter().flat_map(|details| &details.causes);
                let kind = match status.code {
                    504 if causes.any(|it| it.reason == "ResourceVersionTooLarge") => {
                        FailureKind::Gone
                    }
                    401 => FailureKind::Unauthorized,
                    403 => FailureKind::Forbidden,
                    410 => FailureKind::Gone,
                    429 => FailureKind::Throttled,
                    _ => FailureKind::Server,
                };
                Self::new(
                    kind,
                    format_args!("{} {:.300}", status.code, status.message.trim()),
                )
            }
            kube::Error::SerdeError(error) => Self::new(
                FailureKind::Malformed,
                format_args!("unreadable reply: {error}"),
            ),
            other => Self::new(FailureKind::Unreachable, anyhow!(other).root_cause()),
        }
    }
}
