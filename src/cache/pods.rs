//! The pods of all namespaces, fed by one watch, and by a list for the PDBs that came after their pods.
//!
//! PDBs often come in bursts, and kube-apiserver reads the whole namespace for each list. So the first PDB is listed
//! for at once, and later ones wait for the burst to pause and then share one list. That wait ends early when
//! the disruption controller is waiting for one of them.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    changes::Changes,
    namespace::{BURST, Listed, Namespace, Waiting},
    store::Freshness,
};
use crate::{
    clock::Clock,
    collections::{HashMap, HashSet},
    k8s::objects::{DaemonSet, Meta, Pod, Selector},
    pdb::{
        owner_references,
        pod_group::{Name, PodGroup},
    },
    tasks::earliest,
};

const LISTS_IN_FLIGHT: usize = 8;
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct PodIndex {
    namespaces: HashMap<Name, Namespace>,
    /// The namespaces with a PDB that waits for a list.
    waiting: HashSet<Name>,
    /// The running or recent list of each namespace.
    lists: HashMap<Name, List>,
    pub(super) freshness: Freshness,
    pub(super) clock: Clock,
}

enum List {
    Running {
        id: u64,
        started: Instant,
        /// The watch has spoken of these pods since the list began, and knows better than the list.
        watched: HashSet<String>,
    },
    Resting {
        until: Instant,
        has_failed: bool,
    },
}

enum Due {
    Now,
    At(Instant),
    AfterItsList,
}

pub struct Listing {
    id: u64,
    pub namespace: Name,
    pub pdbs: Vec<Name>,
    /// `None` lists the whole namespace.
    pub selector: Option<String>,
}

/// Why a PDB's pods are not known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unknown {
    /// It needs nothing from us, has no selector, or is out of scope.
    Untracked,
    Unlisted,
}

impl PodIndex {
    pub fn groups(&self) -> impl Iterator<Item = (&str, &PodGroup)> {
        self.namespaces
            .iter()
            .flat_map(|(name, within)| within.groups.values().map(move |group| (&**name, group)))
    }

    pub fn groups_in(&self, namespace: &str) -> impl Iterator<Item = &PodGroup> {
        self.namespaces
            .get(namespace)
            .into_iter()
            .flat_map(|namespace| namespace.groups.values())
    }

    pub fn group_of(&self, namespace: &str, pod: &str) -> Option<&PodGroup> {
        self.namespaces.get(namespace)?.group_of(pod)
    }

    pub fn owned_by(&self, namespace: &str, daemonset_uid: &str) -> Vec<&PodGroup> {
        self.namespaces
            .get(namespace)
            .map(|within| within.owned_by(daemonset_uid))
            .unwrap_or_default()
    }

    /// All of them if one is a DaemonSet's, and otherwise only those that are kept for another reason.
    pub fn selected_by(&self, namespace: &str, pdb: &str) -> Result<Vec<&PodGroup>, Unknown> {
        let namespace = self.namespaces.get(namespace).ok_or(Unknown::Untracked)?;
        let tracked = namespace.tracked.get(pdb).ok_or(Unknown::Untracked)?;
        match tracked.listed {
            Listed::No | Listed::UnderWay => Err(Unknown::Unlisted),
            Listed::Yes | Listed::NotKept => Ok(namespace.selected_by(tracked)),
        }
    }

    pub(super) fn selector_of(&self, namespace: &str, pdb: &str) -> Option<&Selector> {
        Some(&self.namespaces.get(namespace)?.tracked.get(pdb)?.selector)
    }

    pub(super) fn templates_of(
        &self,
        namespace: &str,
        pdb: &str,
    ) -> impl Iterator<Item = &Name> + use<'_> {
        let tracked = self
            .namespaces
            .get(namespace)
            .and_then(|within| within.tracked.get(pdb));
        tracked.into_iter().flat_map(|tracked| &tracked.templates)
    }

    /// Takes note of each PDB that selects its template, or of this one only.
    pub(super) fn note_template(
        &mut self,
        daemonset: &DaemonSet,
        only: Option<&str>,
        changes: &mut Changes,
    ) {
        let Meta {
            namespace, name, ..
        } = &daemonset.metadata;
        let Some(within) = self.namespaces.get(&**namespace) else {
            return;
        };
        let candidates = match only {
            Some(pdb) => Vec::from_iter(within.tracked.get_key_value(pdb)),
            None => Vec::from_iter(&within.tracked),
        };
        let selecting = candidates
            .into_iter()
            .filter(|(_, tracked)| tracked.selector.matches(daemonset.pod_labels()));
        for pdb in Vec::from_iter(selecting.map(|(pdb, _)| pdb.clone())) {
            self.edit(namespace, changes, |within, _| {
                within.note_template(&pdb, name)
            });
        }
    }

    /// Returns the PDBs that have selected its template.
    pub(super) fn forget_template(&mut self, daemonset: &Meta) -> Vec<Name> {
        let tracked = self
            .namespaces
            .get_mut(&*daemonset.namespace)
            .into_iter()
            .flat_map(|within| &mut within.tracked);
        tracked
            .filter_map(|(pdb, tracked)| {
                tracked
                    .templates
                    .remove(&*daemonset.name)
                    .then(|| pdb.clone())
            })
            .collect()
    }

    /// Starts to follow a PDB's pods, or with no selector stops.
    pub(super) fn track(
        &mut self,
        namespace: &str,
        pdb: &str,
        selector: Option<&Selector>,
        changes: &mut Changes,
    ) {
        if self.selector_of(namespace, pdb) != selector {
            self.edit(namespace, changes, |namespace, changes| {
                namespace.untrack(pdb);
                if let Some(selector) = selector {
                    namespace.track(pdb.into(), selector.clone());
                }
                changes.links();
            });
        }
    }

    pub(super) fn tracked(&self) -> Vec<(Name, Name)> {
        let pairs = self.namespaces.values().flat_map(|within| {
            within
                .tracked
                .keys()
                .map(|pdb| (within.name.clone(), pdb.clone()))
        });
        pairs.collect()
    }

    pub(super) fn reset(&mut self) {
        self.waiting.clear();
        self.lists.clear();
        self.namespaces
            .retain(|_, namespace| !namespace.tracked.is_empty());
        for namespace in self.namespaces.values_mut() {
            namespace.forget_pods();
        }
    }

    pub(super) fn put(&mut self, pod: Pod, changes: &mut Changes) {
        let namespace = pod.metadata.namespace.clone();
        self.note_watched(&namespace, pod.name());
        if self.namespaces.contains_key(&*namespace)
            || owner_references::is_linked(&pod.metadata.owner_references)
        {
            let now = self.clock.now();
            self.edit(&namespace, changes, |namespace, changes| {
                namespace.put(pod, now, changes)
            });
        }
    }

    pub(super) fn remove(&mut self, namespace: &str, pod: &str, changes: &mut Changes) {
        self.note_watched(namespace, pod);
        if self.namespaces.contains_key(namespace) {
            self.edit(namespace, changes, |namespace, changes| {
                namespace.remove(pod, changes)
            });
        }
    }

    fn note_watched(&mut self, namespace: &str, pod: &str) {
        if let Some(List::Running { watched, .. }) = self.lists.get_mut(namespace) {
            watched.insert(pod.into());
        }
    }

    fn edit(
        &mut self,
        name: &str,
        changes: &mut Changes,
        edit: impl FnOnce(&mut Namespace, &mut Changes),
    ) {
        let name = self
            .namespaces
            .get(name)
            .map_or_else(|| name.into(), |namespace| namespace.name.clone());
        let namespace = self
            .namespaces
            .entry(name.clone())
            .or_insert_with(|| Namespace::new(name.clone()));
        edit(namespace, changes);
        if namespace.tracked.is_empty() && namespace.groups.is_empty() {
            self.namespaces.remove(&name);
        } else if namespace.waiting.is_some() {
            changes.has_news |= self.waiting.insert(name);
        }
    }

    pub(super) fn hurry(&mut self, namespace: &str, changes: &mut Changes) {
        let now = Instant::now();
        if let Some(waiting) = self
            .namespaces
            .get_mut(namespace)
            .and_then(|within| within.waiting.as_mut())
            .filter(|waiting| waiting.latest > now)
        {
            *waiting = Waiting {
                due: now,
                latest: now,
            };
            changes.has_news = true;
        }
    }

    /// Returns the lists to make now, and when to ask again.
    pub(super) fn begin_lists(&mut self, now: Instant) -> (Vec<Listing>, Option<Instant>) {
        self.lists.retain(
            |_, list| !matches!(list, List::Resting { until, .. } if *until + BURST <= now),
        );
        let running = self
            .lists
            .values()
            .filter(|list| matches!(list, List::Running { .. }))
            .count();
        let mut listings = Vec::new();
        let mut alarm = None;

        for name in std::mem::take(&mut self.waiting) {
            let Some(due) = self.due(&name, now) else {
                continue;
            };
            let has_room = running + listings.len() < LISTS_IN_FLIGHT;
            match due {
                Due::Now if has_room => listings.extend(self.begin_list(&name, now)),
                Due::Now | Due::AfterItsList => {
                    self.waiting.insert(name);
                }
                Due::At(moment) => {
                    alarm = earliest(alarm, Some(moment));
                    self.waiting.insert(name);
                }
            }
        }
        (listings, alarm)
    }

    /// `None` if the namespace waits for no list.
    fn due(&self, name: &Name, now: Instant) -> Option<Due> {
        let waiting = self.namespaces.get(name)?.waiting?;
        let moment = match self.lists.get(name) {
            Some(List::Running { .. }) => return Some(Due::AfterItsList),
            Some(List::Resting { until, .. }) => waiting.due.max(*until),
            None => now,
        };
        Some(if moment > now {
            Due::At(moment)
        } else {
            Due::Now
        })
    }

    fn begin_list(&mut self, name: &Name, now: Instant) -> Option<Listing> {
        let namespace = self.namespaces.get_mut(name)?;
        namespace.waiting = None;
        let mut unlisted = Vec::from_iter(
            namespace
                .tracked
                .iter_mut()
                .filter(|(_, tracked)| tracked.listed == Listed::No),
        );
        // After a failure the selector is left out, since it may be the cause: too long, or invalid today.
        let has_failed = matches!(
            self.lists.get(name),
            Some(List::Resting {
                has_failed: true,
                ..
            })
        );
        let selector = match unlisted.as_slice() {
            [] => return None,
            [(_, only)] if !has_failed => Some(only.selector.to_string()),
            _ => None,
        };

        let mut pdbs = Vec::new();
        for (pdb, tracked) in &mut unlisted {
            tracked.listed = Listed::UnderWay;
            pdbs.push((*pdb).clone());
        }
        let id = fastrand::u64(..);
        self.lists.insert(
            name.clone(),
            List::Running {
                id,
                started: now,
                watched: HashSet::default(),
            },
        );
        Some(Listing {
            id,
            namespace: name.clone(),
            pdbs,
            selector,
        })
    }

    /// The watch may yet replay older states of a listed pod, but it ends on the newest.
    pub(super) fn put_listed(&mut self, listing: &Listing, pod: Pod, changes: &mut Changes) {
        if let Some(List::Running { id, watched, .. }) = self.lists.get(&listing.namespace)
            && *id == listing.id
            && !watched.contains(pod.name())
            && self.group_of(&listing.namespace, pod.name()).is_none()
        {
            let now = self.clock.now();
            self.edit(&listing.namespace, changes, |namespace, changes| {
                namespace.put(pod, now, changes)
            });
        }
    }

    pub(super) fn end_list(
        &mut self,
        listing: &Listing,
        is_done: bool,
        now: Instant,
        changes: &mut Changes,
    ) {
        let Some(&List::Running { id, started, .. }) = self.lists.get(&listing.namespace) else {
            return;
        };
        if id != listing.id {
            return;
        }
        // Lists of one namespace take at most half of the time.
        let rest = if is_done || listing.selector.is_some() {
            now - started
        } else {
            RETRY.max(now - started)
        };
        self.lists.insert(
            listing.namespace.clone(),
            List::Resting {
                until: now + rest,
                has_failed: !is_done,
            },
        );

        self.edit(&listing.namespace, changes, |namespace, changes| {
            for pdb in &listing.pdbs {
                let Some(tracked) = namespace.tracked.get_mut(pdb) else {
                    continue;
                };
                if !is_done {
                    tracked.listed = Listed::No;
                    namespace.ask_for_list();
                } else if tracked.listed == Listed::UnderWay {
                    tracked.listed = Listed::Yes;
                }
                changes.pdb(&listing.namespace, pdb);
            }
            changes.links();
        });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use serde_json::{from_value, json};

    use super::*;
    use crate::cache::namespace::PAUSE;

    fn pod(name: &str, app: &str, kind: &str) -> Pod {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": app, "uid": app, "controller": true});
        let metadata = json!({"namespace": "n", "name": name, "uid": name, "labels": {"app": app}, "ownerReferences": [owner]});
        from_value(json!({"metadata": metadata})).unwrap()
    }

    fn selector(apps: &[&str]) -> Selector {
        from_value(json!({"matchExpressions": [{"key": "app", "operator": "In", "values": apps}]}))
            .unwrap()
    }

    fn selected(index: &PodIndex, pdb: &str) -> Option<BTreeSet<String>> {
        let groups = index.selected_by("n", pdb).ok()?;
        Some(
            groups
                .iter()
                .flat_map(|group| group.pods().keys())
                .map(ToString::to_string)
                .collect(),
        )
    }

    fn kept(index: &PodIndex) -> usize {
        index.groups().map(|(_, group)| group.pods().len()).sum()
    }

    /// Makes every list that is due, and returns how many those were.
    fn settle(index: &mut PodIndex, pods: &[Pod]) -> usize {
        let mut lists = 0;
        while let Some(listing) = index.begin_lists(Instant::now()).0.pop() {
            for pod in pods.iter() {
                index.put_listed(&listing, pod.clone(), &mut Changes::default());
            }
            index.end_list(&listing, true, Instant::now(), &mut Changes::default());
            lists += 1;
        }
        lists
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_pdbs_costs_two_lists_and_keeps_only_their_pods() {
        let pods: Vec<Pod> = (0..100)
            .map(|at| pod(&format!("p{at}"), &format!("a{at}"), "DaemonSet"))
            .collect();
        let mut index = PodIndex::default();
        let mut lists = 0;
        for at in 0..60 {
            index.track(
                "n",
                &format!("b{at}"),
                Some(&selector(&[&format!("a{at}")])),
                &mut Changes::default(),
            );
            lists += settle(&mut index, &pods);
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        assert_eq!(
            (lists, selected(&index, "b0"), selected(&index, "b1")),
            (1, Some(["p0".into()].into()), None)
        );
        tokio::time::advance(PAUSE).await;
        assert_eq!((settle(&mut index, &pods), kept(&index)), (1, 60));
    }

    #[tokio::test(start_paused = true)]
    async fn a_selector_that_fails_is_left_out_of_the_next_list() {
        let mut index = PodIndex::default();
        index.track("n", "b", Some(&selector(&["a"])), &mut Changes::default());
        let first = index.begin_lists(Instant::now()).0.remove(0);
        index.end_list(&first, false, Instant::now(), &mut Changes::default());
        let second = index.begin_lists(Instant::now() + PAUSE).0.remove(0);
        assert_eq!(
            (first.selector.as_deref(), second.selector),
            (Some("app in (a)"), None)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_list_from_before_a_reset_adds_nothing() {
        let mut index = PodIndex::default();
        index.track("n", "b", Some(&selector(&["a"])), &mut Changes::default());
        let listing = index.begin_lists(Instant::now()).0.remove(0);
        index.reset();
        index.put_listed(
            &listing,
            pod("deleted", "a", "DaemonSet"),
            &mut Changes::default(),
        );
        assert_eq!(kept(&index), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pdb_on_a_daemonset_ends_with_exactly_its_pods_in_any_order_of_events() {
        let apps = ["a", "b", "c", "d"];
        let changes = &mut Changes::default();
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut index = PodIndex::default();
            let mut pods = BTreeMap::<String, Pod>::new();
            let mut pdbs = BTreeMap::<String, Selector>::new();
            let mut running: Option<(Listing, Vec<Pod>)> = None;
            for step in 0..=60 {
                let name = rng.u8(..8).to_string();
                match if step == 60 { 7 } else { rng.u8(..10) } {
                    0..3 => {
                        let at = rng.usize(..4);
                        pods.insert(
                            name.clone(),
                            pod(&name, apps[at], if at < 2 { "DaemonSet" } else { "Job" }),
                        );
                        index.put(pods[&name].clone(), changes);
                    }
                    3 => {
                        pods.remove(&name);
                        index.remove("n", &name, changes);
                    }
                    4 => {
                        pdbs.insert(
                            name.clone(),
                            selector(&[apps[rng.usize(..4)], apps[rng.usize(..4)]]),
                        );
                        index.track("n", &name, pdbs.get(&name), changes);
                    }
                    5 => {
                        pdbs.remove(&name);
                        index.track("n", &name, None, changes);
                    }
                    6 if running.is_none() => {
                        let listing = index.begin_lists(Instant::now()).0.pop();
                        running =
                            listing.map(|listing| (listing, pods.values().cloned().collect()));
                    }
                    7 | 8 => {
                        if let Some((listing, listed)) = running.take() {
                            for pod in listed {
                                index.put_listed(&listing, pod, changes);
                            }
                            index.end_list(&listing, rng.u8(..5) > 0, Instant::now(), changes);
                        }
                    }
                    _ => tokio::time::advance(Duration::from_secs(rng.u64(..30))).await,
                }
            }
            // A PDB that meets its DaemonSet's pod late in one list needs a second.
            for _ in 0..2 {
                tokio::time::advance(Duration::from_secs(1000)).await;
                settle(&mut index, &Vec::from_iter(pods.values().cloned()));
            }
            for (name, selector) in &pdbs {
                let wanted: Vec<_> = pods
                    .values()
                    .filter(|pod| selector.matches(&pod.metadata.labels))
                    .collect();
                if wanted
                    .iter()
                    .any(|pod| pod.metadata.owner_references[0].kind == "DaemonSet")
                {
                    let wanted = wanted.iter().map(|pod| pod.name().to_owned()).collect();
                    assert_eq!(
                        selected(&index, name),
                        Some(wanted),
                        "seed {seed}, PDB {name}"
                    );
                }
            }
            assert!(
                index
                    .groups()
                    .flat_map(|(_, group)| group.pods().keys())
                    .all(|name| pods.contains_key(&**name))
            );
        }
    }
}
