//! A watch-fed copy of a collection, which can only be read while it is fresh.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use crate::{
    k8s::{
        client::{
            Client, Query,
            watcher::{self, Event},
        },
        objects::Object,
    },
    tasks::Tasks,
    timings::{RELAXED_STALENESS_BOUND, STALENESS_BOUND},
};

/// Until when a watch is trusted, unless it has broken since it was last known to be current.
#[derive(Clone, Copy, Default)]
pub struct Freshness(Option<Instant>);

impl Freshness {
    pub fn holds(self) -> bool {
        self.0.is_some_and(|until| Instant::now() < until)
    }

    pub fn observe<T: Object>(&mut self, event: &Event<T>) {
        match event {
            Event::Init | Event::Interrupted => self.0 = None,
            Event::Confirmed(at) if T::RESOURCE.decides_evictions() => {
                self.0 = Some(*at + STALENESS_BOUND)
            }
            Event::Confirmed(at) => self.0 = Some(*at + RELAXED_STALENESS_BOUND),
            Event::Apply(_) | Event::Delete(_) => {}
        }
    }
}

pub struct Store<T> {
    /// By namespace, which is empty for a resource that has none, and then by name.
    objects: BTreeMap<String, BTreeMap<String, Arc<T>>>,
    none: BTreeMap<String, Arc<T>>,
    freshness: Freshness,
}

/// One object before and after an event.
pub struct Change<T> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

impl<T> Change<T> {
    pub fn object(&self) -> Option<&T> {
        self.new.as_deref().or(self.old.as_deref())
    }

    /// True too if the object has come or gone.
    pub fn alters<'a, Part: PartialEq>(&'a self, part: impl Fn(&'a T) -> Part) -> bool {
        self.old.as_deref().map(&part) != self.new.as_deref().map(&part)
    }
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self {
            objects: BTreeMap::new(),
            none: BTreeMap::new(),
            freshness: Freshness::default(),
        }
    }
}

impl<T: Object> Store<T> {
    pub(super) fn is_fresh(&self) -> bool {
        self.freshness.holds()
    }

    /// How long ago it was last known to be current. It is for a watch that decides evictions.
    pub(super) fn lag(&self) -> Duration {
        STALENESS_BOUND.saturating_sub(
            self.freshness
                .0
                .map_or(Duration::ZERO, |until| until - Instant::now()),
        )
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&Arc<T>> {
        self.objects.get(namespace)?.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.objects
            .values()
            .flat_map(BTreeMap::values)
            .map(Arc::as_ref)
    }

    /// For a resource that has no namespace.
    pub fn by_name(&self) -> &BTreeMap<String, Arc<T>> {
        self.objects.get("").unwrap_or(&self.none)
    }

    pub fn within(&self, namespace: &str) -> impl Iterator<Item = &T> + use<'_, T> {
        self.objects
            .get(namespace)
            .into_iter()
            .flat_map(BTreeMap::values)
            .map(Arc::as_ref)
    }

    pub(super) fn apply(&mut self, event: Event<T>) -> Change<T> {
        self.freshness.observe(&event);
        let mut change = Change {
            old: None,
            new: None,
        };
        match event {
            Event::Init => self.objects.clear(),
            Event::Apply(object) => {
                let object = Arc::new(object);
                let namespace = self
                    .objects
                    .entry(object.meta().namespace.clone())
                    .or_default();
                change.old = namespace.insert(object.meta().name.clone(), object.clone());
                change.new = Some(object);
            }
            Event::Delete(object) => {
                if let Some(namespace) = self.objects.get_mut(&object.meta().namespace) {
                    change.old = namespace.remove(&object.meta().name);
                    if namespace.is_empty() {
                        self.objects.remove(&object.meta().namespace);
                    }
                }
            }
            Event::Confirmed(_) | Event::Interrupted => {}
        }
        change
    }
}

/// Watches a few objects by themselves, apart from the shared state.
pub struct Cache<T>(watch::Receiver<Store<T>>);

impl<T: Object> Cache<T> {
    pub fn start(client: &Client, query: Query, tasks: &mut Tasks) -> Self {
        let (store, receiver) = watch::channel(Store::default());
        let deliver = move |event| {
            store.send_if_modified(|store| {
                let was_fresh = store.is_fresh();
                let is_changed = store.apply(event).object().is_some();
                store.is_fresh() && (is_changed || !was_fresh)
            });
        };
        tasks.spawn(
            T::RESOURCE.plural,
            watcher::watch(client.clone(), query, deliver),
        );
        Self(receiver)
    }

    /// `None` while the cache may be stale. The guard must not be held across an await.
    pub fn fresh(&self) -> Option<watch::Ref<'_, Store<T>>> {
        Some(self.0.borrow()).filter(|store| store.is_fresh())
    }

    /// Waits for a change that this handle has not yet waited for.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::k8s::objects::Pod;

    #[tokio::test(start_paused = true)]
    async fn a_cache_is_trusted_for_15_seconds_after_it_was_known_to_be_current() {
        let (mut pods, current_at) = (Store::<Pod>::default(), Instant::now());
        advance(Duration::from_secs(14)).await;
        pods.apply(Event::Confirmed(current_at));
        assert!(pods.is_fresh());
        advance(Duration::from_secs(1)).await;
        assert!(!pods.is_fresh());
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_watch_or_a_new_list_ends_the_trust_at_once() {
        for event in [Event::Interrupted, Event::Init] {
            let mut pods = Store::<Pod>::default();
            pods.apply(Event::Confirmed(Instant::now()));
            assert!(pods.is_fresh());
            pods.apply(event);
            assert!(!pods.is_fresh());
        }
    }
}
