//! One list-and-watch loop. Its cache always holds a whole list, or nothing yet.
//!
//! kube's own watcher hides bookmarks and cannot tell a quiet watch from a dead one.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    pin::pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::{AsyncBufRead, AsyncBufReadExt as _, StreamExt as _};
use kube::{Client, core::WatchEvent};
use serde::de::DeserializeOwned;
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};
use tracing::{info, warn};

use super::{
    api::{ANY_VERSION, Access, Failure, FailureKind, Subject},
    wire::Resource,
};
use crate::{model::checkpoint::Uptime, system};

const FIRST_DELAY: Duration = Duration::from_millis(200);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// How many sound watches in a row come before the cache is compared with the API server's.
const WATCHES_PER_COMPARISON: RangeInclusive<u32> = 4..=6;
/// How long after its timeout a watch is taken for dead.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// What all watches of one cluster have in common.
pub(super) struct Shared {
    pub access: Access,
    pub changed: Notify,
    /// By [`FailureKind`].
    pub failures: [AtomicU64; FailureKind::NAMES.len()],
}

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    /// The last successful response. `None` until the first list.
    pub heard: Option<Uptime>,
    pub failure: Option<Failure>,
    /// Failures since the last good watch.
    pub failures: u32,
    /// Whether all of those were 403. After an outage, a 403 is no proof of missing RBAC: an API
    /// server that is starting denies everything until it has read the roles.
    pub only_forbidden: bool,
}

/// By name.
type Objects<T> = BTreeMap<String, Arc<T>>;

pub(super) struct Cache<T> {
    pub objects: Objects<T>,
    pub progress: Progress,
}

/// Stops when it is dropped.
pub(super) struct Watch<T> {
    cache: Arc<Mutex<Cache<T>>>,
    task: JoinHandle<()>,
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn lock<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An object that can be watched, and the two parts of its JSON.
pub(super) trait Watched: From<Wire<Self>> + PartialEq + Send + Sync + 'static {
    type Spec: DeserializeOwned + Default + Send;
    type Status: DeserializeOwned + Default + Send;
}

type Wire<T> = Resource<<T as Watched>::Spec, <T as Watched>::Status>;

impl<T: Watched> Watch<T> {
    pub(super) fn start(subject: Subject, shared: Arc<Shared>) -> Self {
        let cache = Arc::new(Mutex::new(Cache {
            objects: BTreeMap::new(),
            progress: Progress::default(),
        }));
        let watcher = Watcher {
            subject,
            shared,
            cache: Arc::clone(&cache),
            position: Position::Unlisted { since: None },
        };
        Self {
            cache,
            task: tokio::spawn(watcher.run()),
        }
    }

    pub(super) fn cache(&self) -> MutexGuard<'_, Cache<T>> {
        lock(&self.cache)
    }
}

struct Watcher<T> {
    subject: Subject,
    shared: Arc<Shared>,
    cache: Arc<Mutex<Cache<T>>>,
    position: Position,
}

/// Where to resume. An outage leaves it as it is: if every node listed again each time, the API
/// server would meet all those lists as it came back.
#[derive(Clone)]
enum Position {
    /// A list is due, which must be no older than this version.
    Unlisted { since: Option<String> },
    At {
        version: String,
        /// Whether there has been an outage since the version was seen. etcd may have been restored
        /// from a backup, and a watch from the future is accepted and stays silent.
        is_doubtful: bool,
    },
}

impl Position {
    fn at(version: String) -> Self {
        let is_doubtful = false;
        Self::At {
            version,
            is_doubtful,
        }
    }

    fn after(&mut self, failure: FailureKind) {
        use FailureKind::*;

        match (failure, &mut *self) {
            (Gone, _) => *self = Self::Unlisted { since: None },
            // The next watch would stumble over the same event.
            (Malformed, Self::At { version, .. }) => {
                let since = Some(version.clone());
                *self = Self::Unlisted { since };
            }
            (Unreachable | Timeout | Server, Self::At { is_doubtful, .. }) => *is_doubtful = true,
            _ => {}
        }
    }
}

impl<T: Watched> Watcher<T> {
    async fn run(mut self) {
        loop {
            let Err(failure) = self.follow().await;
            self.position.after(failure.kind);
            let asked = failure.retry_after;
            sleep(asked + backoff(self.record(failure))).await;
        }
    }

    /// Each attempt has a new client: new connections, and credentials as they now are on disk.
    async fn follow(&mut self) -> Result<std::convert::Infallible, Failure> {
        let client = (self.shared.access.connect().await)
            .map_err(|error| Failure::new(FailureKind::Unauthorized, error))?;
        loop {
            for _ in 0..fastrand::u32(WATCHES_PER_COMPARISON) {
                self.watch_once(&client).await?;
            }
            self.compare(&client).await?;
        }
    }

    /// Makes a list due if the API server's cache differs from ours. After a restore of etcd, versions
    /// are given out a second time, and a watch that resumes tells nothing of what was undone.
    async fn compare(&mut self, client: &Client) -> Result<(), Failure> {
        let (objects, _) = self.list(client, Some(ANY_VERSION)).await?;
        if objects != lock(&self.cache).objects {
            info!(
                "listing {} again, as the API server's copy differs",
                self.subject
            );
            self.position = Position::Unlisted { since: None };
        }
        Ok(())
    }

    /// Returns the objects, and the list's version.
    async fn list(
        &self,
        client: &Client,
        since: Option<&str>,
    ) -> Result<(Objects<T>, String), Failure> {
        let list = self.subject.list::<Wire<T>>(client, since).await?;
        let objects = (list.items.into_iter().flatten())
            .map(|object| (object.metadata.name.clone(), Arc::new(object.into())))
            .collect();
        Ok((objects, list.metadata.resource_version))
    }

    async fn watch_once(&mut self, client: &Client) -> Result<(), Failure> {
        let mut listed = None;
        let version = match self.position.clone() {
            Position::At { version, .. } => version,
            Position::Unlisted { since } => {
                let (objects, version) = self.list(client, since.as_deref()).await?;
                listed = Some(objects);
                version
            }
        };

        // Jitter keeps the nodes of a cluster from renewing their watches in step.
        let longest = self.shared.access.watch_timeout;
        let seconds = fastrand::u32(longest - longest / 4..=longest);
        let patience = Duration::from_secs(seconds.into()) + GRACE;
        let opened = Instant::now();
        let events = timeout_at(
            opened + GRACE * 2,
            self.subject.watch(client, &version, seconds),
        )
        .await
        .unwrap_or(Err(Failure::silence(GRACE * 2)));

        // A view that RBAC will not let us follow is not one to start redirecting by.
        let is_forbidden = events
            .as_ref()
            .is_err_and(|failure| failure.kind == FailureKind::Forbidden);
        if let Some(objects) = listed.filter(|_| !is_forbidden) {
            self.position = Position::at(version);
            self.update(|cache| *cache = objects);
            system::release_free_memory();
        }
        let events = events?;
        if let Position::At {
            version,
            is_doubtful: is_doubtful @ true,
        } = &mut self.position
        {
            self.subject.confirm(client, version).await?;
            *is_doubtful = false;
        }
        timeout_at(opened + patience, self.read(events))
            .await
            .map_err(|_| Failure::silence(patience))??;
        if opened.elapsed() < Duration::from_millis(500) {
            return Err(Failure::new(
                FailureKind::Unreachable,
                "the watch was closed at once",
            ));
        }
        self.succeed();
        Ok(())
    }

    async fn read(&mut self, events: impl AsyncBufRead) -> Result<(), Failure> {
        let mut lines = pin!(events.lines());
        // An expired version is answered with 200 and then an error event, so wait for that.
        let first = tokio::time::timeout(Duration::from_millis(500), lines.next()).await;
        let mut next = match first {
            Ok(line) => line,
            Err(_) => {
                self.succeed();
                lines.next().await
            }
        };
        while let Some(line) = next {
            let line = line.map_err(kube::Error::ReadEvents)?;
            self.apply(serde_json::from_str(&line).map_err(kube::Error::SerdeError)?)?;
            next = lines.next().await;
        }
        Ok(())
    }

    fn apply(&mut self, event: WatchEvent<Wire<T>>) -> Result<(), Failure> {
        match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                self.position = Position::at(object.metadata.resource_version.clone());
                self.update(|cache| {
                    drop(cache.insert(object.metadata.name.clone(), Arc::new(object.into())))
                });
            }
            WatchEvent::Deleted(object) => {
                self.position = Position::at(object.metadata.resource_version);
                self.update(|cache| drop(cache.remove(&object.metadata.name)));
            }
            WatchEvent::Bookmark(bookmark) => {
                self.position = Position::at(bookmark.metadata.resource_version);
            }
            WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
        }
        self.succeed();
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut Objects<T>)) {
        let mut cache = lock(&self.cache);
        change(&mut cache.objects);
        cache.progress.heard = Some(system::uptime());
        self.shared.changed.notify_one();
    }

    fn succeed(&self) {
        let progress = &mut lock(&self.cache).progress;
        if progress
            .failure
            .as_ref()
            .is_some_and(|failure| failure.kind != FailureKind::Gone)
        {
            info!("watching {} again", self.subject);
        }
        *progress = Progress {
            heard: Some(system::uptime()),
            ..Progress::default()
        };
        self.shared.changed.notify_one();
    }

    /// Returns how many failures there have been in a row.
    fn record(&self, failure: Failure) -> u32 {
        self.shared.failures[failure.kind as usize].fetch_add(1, Ordering::Relaxed);
        let progress = &mut lock(&self.cache).progress;
        progress.only_forbidden = failure.kind == FailureKind::Forbidden
            && (progress.failures == 0 || progress.only_forbidden);
        progress.failures = progress.failures.saturating_add(1);
        if (progress.failure.as_ref()).is_none_or(|last| last.kind != failure.kind) {
            warn!(
                "{} (keeping the last view, and retrying)",
                self.subject.explain(&failure)
            );
        }
        progress.failure = Some(failure);
        self.shared.changed.notify_one();
        progress.failures
    }
}

/// Doubles up to the cap, and takes a random point in the upper half.
fn backoff(failures: u32) -> Duration {
    let doubled = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
    doubled
        .min(LONGEST_DELAY)
        .mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_starts_short_is_jittered_and_is_capped() {
        assert!(backoff(1) <= FIRST_DELAY);
        let late: Vec<_> = [7, 8, 40, u32::MAX].map(backoff).into();
        assert!(
            late.iter()
                .all(|delay| (LONGEST_DELAY / 2..=LONGEST_DELAY).contains(delay))
        );
        assert_ne!(late[0], late[1]);
    }
}
