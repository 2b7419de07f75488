//! Starting a cluster takes seconds of CPU, so scenarios that leave the install as it is take turns on a few.

use std::{ops::Deref, sync::Mutex};

use crate::{Cluster, Options};

static IDLE: Mutex<Vec<Cluster>> = Mutex::new(Vec::new());

/// A cluster that nobody else is using.
pub struct Lease {
    cluster: Option<Cluster>,
    pub(crate) is_pooled: bool,
}

impl Lease {
    /// One with the default install.
    pub fn pooled(options: Options) -> Self {
        let idle = IDLE.lock().unwrap().pop();
        let cluster = idle.inspect(Cluster::await_install).unwrap_or_else(|| {
            let cluster = Cluster::start(options);
            cluster.install("manifests");
            cluster
        });
        Self { cluster: Some(cluster), is_pooled: true }
    }

    /// A new one, with nothing installed.
    pub fn bare(options: Options) -> Self {
        Self { cluster: Some(Cluster::start(options)), is_pooled: false }
    }

    /// Keeps the cluster from being handed out again.
    pub fn for_good(mut self) -> Self {
        self.is_pooled = false;
        self
    }
}

impl Deref for Lease {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster.as_ref().expect("held until the drop")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_pooled && !std::thread::panicking() {
            IDLE.lock().unwrap().extend(self.cluster.take());
        }
    }
}
