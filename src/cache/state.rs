//! The caches as tasks share them, and the watches that feed them.

use std::{
    convert::Infallible,
    sync::{Arc, PoisonError, RwLock},
};

use k8s_openapi::jiff::Timestamp;
use tokio::{sync::Notify, task::JoinSet, time::Instant};
use tracing::warn;

use super::{caches::Caches, changes::ChangedPdbs, pods::Listing, snapshot::Snapshot};
use crate::{
    clock::Clock,
    k8s::{
        client::{
            ApiError, Client, Query,
            watcher::{self, Event},
        },
        objects::{DaemonSet, Meta, Object},
    },
    names,
    pdb::{install::Install, reservations::Reservations},
    tasks::{Tasks, sleep_until_or_forever},
    text::some_of,
};

#[derive(Clone)]
pub struct State(Arc<Shared>);

/// tokio's `watch` would do, but it wakes its receivers in a random order.
struct Shared {
    caches: RwLock<Caches>,
    news: Notify,
    restores: Notify,
}

/// Wakes one waiter after a change that concerns a PDB or a link.
pub struct Wakeups {
    state: State,
    seen: u64,
}

impl Wakeups {
    pub async fn changed(&mut self) {
        let seen = self.seen;
        self.state
            .until(|caches| caches.changes.wakeups != seen)
            .await;
        self.seen = self.state.read(|caches| caches.changes.wakeups);
    }
}

impl State {
    pub fn start(client: &Client, install: &Install, clock: Clock, tasks: &mut Tasks) -> Self {
        let state = Self(Arc::new(Shared {
            caches: RwLock::new(Caches::new(install.clone(), clock)),
            news: Notify::new(),
            restores: Notify::new(),
        }));
        if install.has_api_service {
            let query = Query::named(None, names::API_SERVICE);
            tasks.spawn(
                "APIService watch",
                state.watch(client, query, Caches::apply_api_service),
            );
        } else {
            tasks.spawn(
                "webhook watch",
                state.watch(
                    client,
                    Query::named(None, names::APP),
                    Caches::apply_webhooks,
                ),
            );
        }
        tasks.spawn(
            "DaemonSet watch",
            state.watch(client, Query::default(), Caches::apply_daemonset),
        );
        tasks.spawn(
            "PDB watch",
            state.watch(client, Query::default(), Caches::apply_pdb),
        );
        tasks.spawn(
            "node watch",
            state.watch(client, Query::default(), Caches::apply_node),
        );
        if install.guard_drains {
            let query = Query::named(Some(&install.namespace), names::GUARD);
            tasks.spawn(
                "watch of reservations",
                state.watch(client, query, Caches::apply_reservations),
            );
            let query = Query::named(None, names::GUARD);
            tasks.spawn(
                "watch of the guard's webhooks",
                state.watch(client, query, Caches::apply_guard_webhooks),
            );
        }

        let watch = state.watch(client, Query::default(), Caches::apply_pod);
        let waiting = state.clone();
        tasks.spawn("pod watch", async move {
            // Its first list then covers the PDBs that exist now.
            waiting.until(|caches| caches.pdbs().is_some()).await;
            watch.await
        });
        tasks.spawn(
            "listing of new PDBs' pods",
            state.clone().list_for_new_pdbs(client.clone()),
        );
        state
    }

    pub fn read<T>(&self, read: impl FnOnce(&Caches) -> T) -> T {
        read(&self.0.caches.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn now(&self) -> Timestamp {
        self.read(|caches| caches.clock.now())
    }

    /// Nothing is decided from a cache that may be stale.
    pub fn decide<T>(&self, decide: impl FnOnce(Snapshot) -> T) -> Option<T> {
        self.read(|caches| caches.snapshot().map(decide))
    }

    pub fn subscribe(&self) -> Wakeups {
        Wakeups {
            state: self.clone(),
            seen: self.read(|caches| caches.changes.wakeups),
        }
    }

    pub async fn until(&self, mut holds: impl FnMut(&Caches) -> bool) {
        loop {
            let news = self.0.news.notified();
            if self.read(&mut holds) {
                return;
            }
            news.await;
        }
    }

    /// Lists the pods of a namespace's new PDBs without waiting for more of them.
    pub fn hurry_list(&self, namespace: &str) {
        self.edit(|caches| caches.pods.hurry(namespace, &mut caches.changes));
    }

    /// Nothing that is cached is trusted from this moment on.
    pub(super) fn list_again(&self) {
        self.edit(|caches| caches.observe(Event::Interrupted, Caches::apply_pod));
        self.0.restores.notify_waiters();
    }

    /// What a transaction has read or written is newer than the watch.
    pub(super) fn note_reservations(&self, config_map: &Meta, reservations: Reservations) {
        self.edit(|caches| caches.put_reservations(config_map, reservations));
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
            None => Ok(Box::pin(client.get(Some(namespace), name))
                .await?
                .map(Arc::new)),
        }
    }

    fn watch<T: Object>(
        &self,
        client: &Client,
        query: Query,
        apply: fn(&mut Caches, Event<T>),
    ) -> impl Future<Output = Infallible> + use<T> {
        let (state, client) = (self.clone(), client.clone());
        async move {
            loop {
                let deliver = |event| state.edit(|caches| caches.observe(event, apply));
                tokio::select! {
                    biased;
                    () = state.0.restores.notified() => {}
                    never = watcher::watch(client.clone(), query.clone(), deliver) => return never,
                }
            }
        }
    }

    async fn list_for_new_pdbs(self, client: Client) -> Infallible {
        let mut wakeups = self.subscribe();
        let mut running = JoinSet::new();
        loop {
            let begin = |caches: &mut Caches| {
                caches
                    .pods
                    .freshness
                    .holds()
                    .then(|| caches.pods.begin_lists(Instant::now()))
            };
            let (listings, alarm) = self.edit(begin).unwrap_or_default();
            for listing in listings {
                running.spawn(self.clone().list(client.clone(), listing));
            }
            tokio::select! {
                biased;
                () = wakeups.changed() => {}
                () = sleep_until_or_forever(alarm) => {}
                Some(_) = running.join_next() => {}
            }
        }
    }

    async fn list(self, client: Client, listing: Listing) {
        let namespace = &*listing.namespace;
        let mut query = Query::within(Some(namespace));
        query.params.label_selector.clone_from(&listing.selector);
        let put =
            |pod| self.edit(|caches| caches.pods.put_listed(&listing, pod, &mut caches.changes));
        let outcome = client.for_each(&query, put).await;
        if let Err(error) = &outcome {
            warn!(namespace, pdb = some_of(&listing.pdbs), %error, "cannot list a PDB's pods; trying its whole namespace");
        }
        self.edit(|caches| {
            caches.pods.end_list(
                &listing,
                outcome.is_ok(),
                Instant::now(),
                &mut caches.changes,
            )
        });
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Caches) -> T) -> T {
        let mut caches = self
            .0
            .caches
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let outcome = edit(&mut caches);
        if std::mem::take(&mut caches.changes.has_news) {
            caches.changes.wakeups += 1;
            self.0.news.notify_waiters();
        }
        outcome
    }
}
