//! Reads whole lists from the API server, a page at a time, for the commands that people run.

use std::{
    env,
    io::{self, Write as _},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use http_body_util::BodyExt as _;
use hyper::header::DATE;
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::APIResourceList,
    jiff::{Timestamp, fmt::rfc2822::DateTimeParser},
};
use kube::{
    Client,
    core::{Request, params::ListParams},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, interval_at, sleep, timeout};

use super::{
    api::{self, Failure, FailureKind, LIST_TIMEOUT},
    reply,
    wire::List,
};
use crate::model::{
    reason::{Code, Reason},
    rules::Namespace,
};

const PAGE: u32 = 500;
/// A list says how far it is after the first of these, and then once in each of the second.
const PROGRESS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(5)];
/// A role that was made with this pod may take that long to reach every API server.
const NEW_ROLE_DELAY: Duration = Duration::from_secs(10);
const THROTTLED_RETRIES: u32 = 5;

/// A kind of object: its API group's path, and its name in URLs and in RBAC.
#[derive(Clone, Copy)]
pub(super) struct Kind(pub &'static str, pub &'static str);

pub(crate) struct Reader {
    client: Client,
    server: String,
    /// Until then, a 403 is tried again.
    has_rights_by: Instant,
}

/// A response, and the API server's time when it was made.
struct Reply<T>(T, Timestamp);

impl Reader {
    /// Finds the cluster as kubectl does.
    pub(crate) async fn connect(
        kubeconfig: Option<PathBuf>,
        context: Option<String>,
        is_role_new: bool,
    ) -> Result<Self> {
        let default = || Some(env::home_dir()?.join(".kube/config")).filter(|path| path.exists());
        let kubeconfig =
            (kubeconfig.filter(|paths| !paths.as_os_str().is_empty())).or_else(default);
        let config = api::config(kubeconfig.as_deref(), context).await?;
        let mut server = config
            .cluster_url
            .to_string()
            .trim_end_matches('/')
            .to_owned();
        // Not the whole URL, which may have a password.
        if let Some(proxy) = config.proxy_url.as_ref().and_then(|url| url.host()) {
            server += &format!(" through the proxy {proxy}");
        }
        Ok(Self {
            server,
            client: api::client(config)?,
            has_rights_by: Instant::now() + NEW_ROLE_DELAY * u32::from(is_role_new),
        })
    }

    pub(crate) fn server(&self) -> &str {
        &self.server
    }

    /// Gives each object to `keep`, with the API server's time. Only one page is in memory at once.
    pub(super) async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: Option<&Namespace>,
        params: ListParams,
        mut keep: impl FnMut(T, Timestamp),
    ) -> Result<(), Reason> {
        let explain = |failure| self.explain(&failure, "list", kind, namespace);
        let mut params = params.limit(PAGE);
        let mut count = 0;
        let mut progress = interval_at(Instant::now() + PROGRESS[0], PROGRESS[1]);
        loop {
            let request = || Request::new(path(kind, namespace)).list(&params);
            let tell = async {
                loop {
                    progress.tick().await;
                    let _ = writeln!(io::stderr(), "listing {}: {count} so far", kind.1);
                }
            };
            let Reply::<List<T>>(page, now) = tokio::select! {
                reply = self.send(request) => reply.map_err(explain)?,
                never = tell => never,
            };
            for object in page.items.into_iter().flatten() {
                count += 1;
                keep(object, now);
            }
            if page.metadata.r#continue.is_empty() {
                return Ok(());
            }
            params = params.continue_token(&page.metadata.r#continue);
        }
    }

    pub(super) async fn get<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &Namespace,
        name: &str,
    ) -> Result<T, Reason> {
        let namespace = Some(namespace);
        let request = || Request::new(path(kind, namespace)).get(name, &Default::default());
        let reply = self.send(request).await;
        let Reply(object, _) = reply.map_err(|it| self.explain(&it, "get", kind, namespace))?;
        Ok(object)
    }

    /// Whether the cluster has a kind of object. Anyone may ask that.
    pub(super) async fn serves(&self, kind: Kind) -> Result<bool, Reason> {
        let request = || {
            let request = hyper::Request::get(kind.0).body(Vec::new());
            request.map_err(kube::core::request::Error::BuildRequest)
        };
        match self.send::<APIResourceList>(request).await {
            Ok(Reply(group, _)) => Ok(group.resources.iter().any(|own| own.name == kind.1)),
            Err(failure) if failure.status == Some(404) => Ok(false),
            Err(failure) => Err(self.explain(&failure, "discover", kind, None)),
        }
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Reply<T>, Failure> {
        let mut throttled = 0;
        loop {
            let request = request().map_err(kube::Error::BuildRequest)?;
            let exchange = async {
                let response = self.client.send(request.map(Into::into)).await?;
                let (head, body) = reply::accept(response).await?.into_parts();
                let date = (head.headers.get(DATE))
                    .and_then(|it| DateTimeParser::new().parse_timestamp(it).ok());
                let object = serde_json::from_slice(&body.collect().await?.to_bytes())
                    .map_err(kube::Error::SerdeError)?;
                Ok(Reply(object, date.unwrap_or_else(Timestamp::now)))
            };
            let reply = timeout(LIST_TIMEOUT, exchange).await;
            let failure = match reply.unwrap_or(Err(Failure::silence(LIST_TIMEOUT))) {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            match failure.kind {
                FailureKind::Forbidden if Instant::now() < self.has_rights_by => {}
                FailureKind::Throttled if throttled < THROTTLED_RETRIES => throttled += 1,
                _ => return Err(failure),
            }
            sleep((failure.retry_after).clamp(Duration::from_secs(1), LIST_TIMEOUT)).await;
        }
    }

    /// The code is `SetUp` if trying again is of no use.
    fn explain(
        &self,
        failure: &Failure,
        verb: &str,
        Kind(_, resource): Kind,
        namespace: Option<&Namespace>,
    ) -> Reason {
        let place = namespace.map_or("the whole cluster".to_owned(), |it| {
            format!("namespace {it}")
        });
        let message = format!(
            "cannot {verb} {resource} at {}: {}",
            self.server(),
            failure.message
        );
        let fix = match failure.kind {
            FailureKind::Forbidden => {
                let fix = format!("RBAC must allow {verb} on {resource} in {place}");
                return Reason::set_up(message, fix);
            }
            FailureKind::Unauthorized => {
                return Reason::set_up(message, "log in to the cluster again");
            }
            FailureKind::Unreachable | FailureKind::Timeout | FailureKind::Malformed => {
                "check --kubeconfig, --context and HTTPS_PROXY, and that the API server is up"
            }
            FailureKind::Gone | FailureKind::Throttled | FailureKind::Server => "try again",
        };
        Reason::new(Code::NoView, message, fix)
    }
}

fn path(Kind(group, resource): Kind, namespace: Option<&Namespace>) -> String {
    match namespace {
        Some(namespace) => format!("{group}/namespaces/{namespace}/{resource}"),
        None => format!("{group}/{resource}"),
    }
}
