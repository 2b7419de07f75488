//! Starting a cluster takes seconds of CPU, so scenarios that leave the install as it is take turns on a few.

use std::{ops::Deref, sync::Mutex};

use crate::{Cluster, Options};

/// The one that has waited longest comes first.
static IDLE: Mutex<Vec<(&str, Cluster)>> = Mutex::new(Vec::new());
/// An idle cluster costs as much in three minutes as a new one.
const MOST_IDLE: usize = 4;

/// A cluster that nobody else is using.
pub struct Lease {
    cluster: Option<Cluster>,
    /// The kustomization under which it goes back to the pool.
    pub(crate) pool: Option<&'static str>,
}

impl Lease {
    /// One with this kustomization installed.
    pub fn pooled(options: Options, kustomization: &'static str) -> Self {
        let mut pool = IDLE.lock().unwrap();
        let idle = pool
            .iter()
            .rposition(|(installed, _)| *installed == kustomization)
            .map(|at| pool.remove(at).1);
        drop(pool);
        let cluster = idle.inspect(Cluster::forget_the_past).unwrap_or_else(|| {
            let cluster = Cluster::start(options);
            cluster.install(kustomization);
            cluster
        });
        Self {
            cluster: Some(cluster),
            pool: Some(kustomization),
        }
    }

    /// A new one, with nothing installed.
    pub fn bare(options: Options) -> Self {
        Self {
            cluster: Some(Cluster::start(options)),
            pool: None,
        }
    }

    /// Keeps the cluster from being handed out again.
    pub fn for_good(mut self) -> Self {
        self.pool = None;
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
        if !std::thread::panicking() {
            let mut idle = IDLE.lock().unwrap();
            idle.extend(
                self.pool
                    .and_then(|pool| Some((pool, self.cluster.take()?))),
            );
            if idle.len() > MOST_IDLE {
                idle.remove(0);
            }
        }
    }
}
