//! The caches that every replica holds. A stale one cannot be read.

mod backfill;
mod caches;
mod changes;
mod departures;
mod evictions;
#[cfg(test)]
pub mod fixture;
mod pods;
mod snapshot;
mod store;

use std::sync::Arc;

use k8s_openapi::jiff::SignedDuration;
use tokio::sync::watch;

pub use self::{
    caches::{Caches, HOLD_AFTER_UNLINK},
    changes::{ChangedPdbs, PdbKey},
    pods::{Group, Member, Selection},
    snapshot::{Coverage, Snapshot},
    store::{Cache, Store},
};
use crate::{
    client::{
        ApiError, Client, Query,
        watcher::{self, Event},
    },
    domain::rules::Rules,
    model::{DaemonSet, Object},
    names,
    tasks::Tasks,
};

/// How long the disruption controller may go on counting a pod that we have seen go.
const CONTROLLER_LAG: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Default)]
pub struct Settings {
    pub rules: Rules,
    pub count_misscheduled: bool,
    pub watches_pods: bool,
    pub watches_nodes: bool,
}

#[derive(Clone)]
pub struct State(watch::Sender<Caches>);

/// Wakes one waiter after a change that concerns a PDB or a link.
pub struct Wakeups(watch::Receiver<Caches>);

impl Wakeups {
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl State {
    pub fn start(client: &Client, settings: Settings, tasks: &mut Tasks) -> Self {
        let state = Self(watch::Sender::new(Caches::new(settings.clone())));
        let api_service = Query::named(None, names::API_SERVICE);
        tasks.spawn("APIService watch", state.watch(client, api_service, Caches::apply_api_service));
        tasks.spawn("DaemonSet watch", state.watch(client, Query::default(), Caches::apply_daemonset));
        tasks.spawn("PDB watch", state.watch(client, Query::default(), Caches::apply_pdb));
        if settings.watches_nodes {
            let all = Query::default();
            let query = if settings.count_misscheduled { all } else { all.fields("spec.unschedulable=true") };
            tasks.spawn("node watch", state.watch(client, query, Caches::apply_node));
        }
        if settings.watches_pods {
            let watch = state.watch(client, Query::default(), Caches::apply_pod);
            let waiting = state.clone();
            tasks.spawn("pod watch", async move {
                // Its first list then covers the PDBs that exist now.
                waiting.until(|caches| caches.pdbs().is_some()).await;
                watch.await
            });
            tasks.spawn("listing of new PDBs' pods", backfill::run(client.clone(), state.clone()));
        }
        state
    }

    pub fn read<T>(&self, read: impl FnOnce(&Caches) -> T) -> T {
        read(&self.0.borrow())
    }

    /// Nothing is decided from a cache that may be stale.
    pub fn decide<T>(&self, decide: impl FnOnce(Snapshot) -> T) -> Option<T> {
        self.read(|caches| caches.snapshot().map(decide))
    }

    pub fn subscribe(&self) -> Wakeups {
        Wakeups(self.0.subscribe())
    }

    pub async fn until(&self, mut holds: impl FnMut(&Caches) -> bool) {
        let mut wakeups = self.subscribe();
        while !self.read(&mut holds) {
            wakeups.changed().await;
        }
    }

    pub fn link_revision(&self) -> u64 {
        self.read(|caches| caches.changes.link_revision)
    }

    /// Waits until a link may have to change that did not at `revision`.
    pub async fn links_changed(&self, revision: u64) {
        self.until(|caches| caches.changes.link_revision != revision).await;
    }

    pub fn take_changed_pdbs(&self) -> ChangedPdbs {
        self.edit(|caches| std::mem::take(&mut caches.changes.pdbs))
    }

    /// From the cache when it is fresh and has the DaemonSet; otherwise live, so that absence is never a guess.
    pub async fn daemonset(
        &self,
        client: &Client,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Arc<DaemonSet>>, ApiError> {
        match self.read(|caches| caches.daemonsets()?.get(namespace, name).cloned()) {
            Some(daemonset) => Ok(Some(daemonset)),
            None => Ok(Box::pin(client.get(Some(namespace), name)).await?.map(Arc::new)),
        }
    }

    fn watch<T: Object>(
        &self,
        client: &Client,
        query: Query,
        apply: fn(&mut Caches, Event<T>),
    ) -> impl Future<Output = std::convert::Infallible> + use<T> {
        let state = self.clone();
        watcher::watch(client.clone(), query, move |event| state.edit(|caches| caches.observe(event, apply)))
    }

    fn edit<T: Default>(&self, edit: impl FnOnce(&mut Caches) -> T) -> T {
        let mut outcome = T::default();
        self.0.send_if_modified(|caches| {
            outcome = edit(caches);
            std::mem::take(&mut caches.changes.has_news)
        });
        outcome
    }
}
