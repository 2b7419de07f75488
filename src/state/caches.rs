//! Applies watch events to the caches, and notes what each one changes.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::{
    Settings, Snapshot, changes::Changes, departures::Departures, evictions::Evictions, pods::PodIndex, store::Store,
};
use crate::{
    client::watcher::Event,
    model::{ApiService, DaemonSet, Node, ObjectRef, Pdb, Pod},
};

/// A cordon's webhook unlinks before the cordon is stored, and the leader must not link again in between.
pub const HOLD_AFTER_UNLINK: Duration = Duration::from_secs(10);
/// A pod that the cordon's webhook was too early to see must not be linked before that cordon shows.
const HOLD_WHEN_NEW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Caches {
    pub(super) settings: Settings,
    pub(super) api_service: Store<ApiService>,
    pub(super) daemonsets: Store<DaemonSet>,
    pub(super) pdbs: Store<Pdb>,
    pub(super) nodes: Store<Node>,
    pub(super) pods: PodIndex,
    pub(super) cordoned: HashSet<String>,
    pub(super) evictions: Evictions,
    pub(super) departures: Departures,
    /// Pods that are not to be linked yet, by uid.
    pub(super) holds: HashMap<String, Hold>,
    pub(super) changes: Changes,
    is_listing_pdbs: bool,
    /// A list misses the evictions that came and went before it, so only a newer view of the pods is safe.
    pdbs_listed_at: Option<Instant>,
}

pub struct Hold {
    pub until: Instant,
    node: Option<String>,
}

impl Caches {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// `None` while any cache may be stale.
    pub fn snapshot(&self) -> Option<Snapshot<'_>> {
        let are_pods_fresh = self.pods.freshness.holds() && self.pods.freshness.is_as_new_as(self.pdbs_listed_at);
        let is_fresh = self.can_serve_scales()
            && (are_pods_fresh || !self.settings.watches_pods)
            && (self.nodes.is_fresh() || !self.settings.watches_nodes);
        is_fresh.then_some(Snapshot(self))
    }

    pub fn can_serve_scales(&self) -> bool {
        self.api_service.is_fresh() && self.daemonsets.is_fresh() && self.pdbs.is_fresh()
    }

    /// Unlinking is safe whatever the caches say, so this needs no fresh one.
    pub fn unlinks_cordoned(&self) -> bool {
        self.settings.rules.unlinks_cordoned()
    }

    pub fn daemonsets(&self) -> Option<&Store<DaemonSet>> {
        self.daemonsets.is_fresh().then_some(&self.daemonsets)
    }

    pub fn pdbs(&self) -> Option<&Store<Pdb>> {
        self.pdbs.is_fresh().then_some(&self.pdbs)
    }

    /// The Scale's `spec.replicas`. `None` if it depends on a cache that may be stale.
    pub fn replicas(&self, daemonset: &DaemonSet) -> Option<i32> {
        let Settings { count_misscheduled, watches_pods, watches_nodes, .. } = self.settings;
        let is_stale = watches_pods && !self.pods.freshness.holds() || watches_nodes && !self.nodes.is_fresh();
        if count_misscheduled && is_stale { None } else { Some(Snapshot(self).replicas(daemonset)) }
    }

    pub(super) fn observe<T>(&mut self, event: Event<T>, apply: fn(&mut Self, Event<T>)) {
        let was_fresh = self.snapshot().is_some();
        // Those who wait for one cache must hear of it while another is still stale.
        self.changes.has_news |= !was_fresh && matches!(event, Event::Confirmed(_));
        apply(self, event);
        if was_fresh != self.snapshot().is_some() {
            self.changes.everything();
        }
    }

    pub(super) fn apply_api_service(&mut self, event: Event<ApiService>) {
        if self.api_service.apply(event).alters(ApiService::is_available) {
            self.changes.everything();
        }
    }

    pub(super) fn apply_daemonset(&mut self, event: Event<DaemonSet>) {
        let change = self.daemonsets.apply(event);
        let alters_links = change.alters(|it| (&it.metadata.uid, &it.metadata.annotations.link));
        let alters_scale = change
            .alters(|it| (it.metadata.generation, it.status.desired_number_scheduled, it.status.number_misscheduled));
        for meta in change.old.iter().chain(&change.new).map(|it| &it.metadata).filter(|_| alters_links || alters_scale)
        {
            for group in self.pods.owned_by(&meta.namespace, &meta.uid) {
                group.pdbs.iter().for_each(|pdb| self.changes.pdb(&meta.namespace, pdb));
                if alters_links {
                    self.changes.links();
                }
            }
        }
    }

    pub(super) fn apply_pdb(&mut self, event: Event<Pdb>) {
        match event {
            Event::Init => self.is_listing_pdbs = true,
            Event::Confirmed(_) if self.is_listing_pdbs => self.finish_listing_pdbs(),
            Event::Confirmed(_) => self.evictions.expire(Timestamp::now()),
            _ => {}
        }
        let change = self.pdbs.apply(event);
        let Some(meta) = change.object().map(|pdb| &pdb.metadata) else { return };
        self.changes.pdb(&meta.namespace, &meta.name);
        if !self.settings.watches_pods {
            return;
        }
        if let Some(new) = &change.new {
            self.evictions.note(change.old.as_deref(), new, Timestamp::now());
        }
        let tracked = change.new.as_deref().filter(|pdb| self.settings.rules.concerns(pdb));
        let selector = tracked.and_then(|pdb| pdb.spec.selector.as_ref());
        self.pods.track(&meta.namespace, &meta.name, selector, &mut self.changes);
        if selector.is_some() && change.alters(|pdb| &pdb.metadata.annotations.link) {
            self.changes.links();
        }
    }

    fn finish_listing_pdbs(&mut self) {
        self.is_listing_pdbs = false;
        self.pdbs_listed_at = Some(Instant::now());
        for (namespace, pdb) in self.pods.tracked() {
            if self.pdbs.get(&namespace, &pdb).is_none() {
                self.pods.track(&namespace, &pdb, None, &mut self.changes);
            }
        }
    }

    pub(super) fn apply_node(&mut self, event: Event<Node>) {
        if matches!(event, Event::Init) {
            self.cordoned.clear();
        }
        let change = self.nodes.apply(event);
        let Some(name) = change.object().map(|node| &node.metadata.name) else { return };
        if self.settings.count_misscheduled && change.alters(|node| (&node.metadata.labels, &node.spec)) {
            self.changes.all_pdbs();
        }
        let is_cordoned = change.new.as_ref().is_some_and(|node| node.spec.unschedulable);
        let is_news = if is_cordoned { self.cordoned.insert(name.clone()) } else { self.cordoned.remove(name) };
        if is_news && self.settings.rules.unlinks_cordoned() {
            self.holds.retain(|_, hold| hold.node.as_ref() != Some(name));
            self.changes.links();
        }
    }

    pub(super) fn apply_pod(&mut self, event: Event<Pod>) {
        self.pods.freshness.observe(&event);
        if self.settings.count_misscheduled {
            self.note_departure(&event);
        }
        match event {
            Event::Init => self.pods.reset(),
            Event::Apply(pod) if self.settings.rules.unlinks_cordoned() && self.pods.freshness.holds() => {
                self.put_and_hold(pod);
            }
            Event::Apply(pod) => self.pods.put(pod, &mut self.changes),
            Event::Delete(Pod { metadata, .. }) => {
                self.evictions.note_deleted(&metadata);
                self.pods.remove(&metadata.namespace, &metadata.name, &mut self.changes);
            }
            Event::Confirmed(_) => {
                self.holds.retain(|_, hold| hold.until > Instant::now());
                self.departures.expire(Timestamp::now());
            }
            Event::Interrupted => {}
        }
        // A pod can show that a PDB needs another list.
        self.changes.has_news |= self.pods.freshness.holds() && self.pods.has_lists_due();
    }

    /// A linked pod leaves its DaemonSet's count only when it is deleted, or its owners change.
    fn note_departure(&mut self, event: &Event<Pod>) {
        let (Event::Apply(pod) | Event::Delete(pod)) = event else { return };
        if let Some(before) = self.pods.group_of(&pod.metadata.namespace, pod.name())
            && before.is_linked()
            && (matches!(event, Event::Delete(_)) || before.shape.owners != pod.metadata.owner_references)
            && let Some((daemonset, node)) = before.daemonset().zip(pod.spec.node())
        {
            self.departures.note(&daemonset.uid, node, Timestamp::now());
        }
    }

    fn put_and_hold(&mut self, pod: Pod) {
        let ObjectRef { namespace, name, uid } = (&pod.metadata).into();
        let node = pod.spec.node().map(String::from);
        let wait = match self.pods.group_of(&namespace, &name) {
            None => Some(HOLD_WHEN_NEW),
            Some(before) => before.is_linked().then_some(HOLD_AFTER_UNLINK),
        };
        self.pods.put(pod, &mut self.changes);
        let snapshot = Snapshot(self);
        if let Some(wait) = wait
            && let Some(group) = self.pods.group_of(&namespace, &name).filter(|group| !group.is_linked())
            && snapshot.wants_link(&namespace, group) != Some(false)
            && !snapshot.is_kept_unlinked(node.as_deref())
        {
            self.holds.insert(uid, Hold { until: Instant::now() + wait, node });
        }
    }
}
