//! The lab's cgroups.
//!
//! A socket belongs to the cgroup of the thread that created it. Nodes and pods get threaded
//! cgroups, so that one thread of a test can join them and use ordinary sockets.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::scratch;

/// A cgroup2 directory, removed when the last handle on it or on a child goes.
#[derive(Clone)]
pub struct Cgroup(Arc<Inner>);

struct Inner {
    path: PathBuf,
    threaded: bool,
    _parent: Option<Cgroup>,
}

impl Cgroup {
    /// A cgroup that single threads can join.
    pub fn threaded(prefix: &str) -> Self {
        Self::create(&scratch::cgroup().join("threads"), prefix, true, None)
    }

    /// An ordinary cgroup, as a container runtime needs. Only commands can join it, not closures.
    pub fn domain(prefix: &str) -> Self {
        Self::create(scratch::cgroup(), prefix, false, None)
    }

    /// A new child of the same kind.
    pub fn child(&self, prefix: &str) -> Self {
        Self::create(self.path(), prefix, self.0.threaded, Some(self.clone()))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub(crate) fn is_threaded(&self) -> bool {
        self.0.threaded
    }

    /// The file to which a task writes `0` to join.
    pub(crate) fn door(&self) -> File {
        let name = if self.0.threaded {
            "cgroup.threads"
        } else {
            "cgroup.procs"
        };
        File::options()
            .write(true)
            .open(self.path().join(name))
            .expect("open the cgroup")
    }

    fn create(under: &Path, prefix: &str, threaded: bool, parent: Option<Self>) -> Self {
        let path = under.join(scratch::unique(prefix));
        fs::create_dir(&path).expect("create a cgroup");
        if threaded {
            fs::write(path.join("cgroup.type"), "threaded").expect("make a cgroup threaded");
        }
        Self(Arc::new(Inner {
            path,
            threaded,
            _parent: parent,
        }))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // One that still has a task in it is left to the janitor.
        let _ = fs::remove_dir(&self.path);
    }
}
