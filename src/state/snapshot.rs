//! The cluster at one moment, all of it fresh, and what follows from it for a pod or a PDB.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::{
    CONTROLLER_LAG,
    caches::Caches,
    pods::{Group, PodIndex},
    store::Store,
};
use crate::{
    domain::{
        owner_references,
        pdb_status::{self, Computed, PodHealth},
        rules::{Choice, DO_NOTHING, Rules},
        scale,
    },
    model::{ApiService, DaemonSet, OwnerReference, Pdb},
};

#[derive(Clone, Copy)]
pub struct Snapshot<'a>(pub(super) &'a Caches);

/// One PDB with the pods that it selects.
pub struct Coverage<'a> {
    snapshot: Snapshot<'a>,
    pub pdb: &'a Pdb,
    groups: Vec<&'a Group>,
    pub daemonsets: Vec<DaemonSetPods<'a>>,
}

/// The selected pods of one DaemonSet.
pub struct DaemonSetPods<'a> {
    pub owner: &'a OwnerReference,
    /// `None` if it is brand new, or gone.
    pub daemonset: Option<&'a DaemonSet>,
    pub linked: usize,
    pub unlinked: usize,
    /// Whether all of them would be linked, were no node cordoned.
    pub wants_links: bool,
}

impl<'a> Snapshot<'a> {
    /// A link needs the APIService that it points to, and deleting that is the first step of an uninstall.
    pub fn rules(self) -> &'a Rules {
        if self.is_registered() { &self.0.settings.rules } else { &DO_NOTHING }
    }

    pub fn is_registered(self) -> bool {
        self.0.api_service.all().next().is_some()
    }

    pub fn is_api_available(self) -> bool {
        self.0.api_service.all().any(ApiService::is_available)
    }

    pub fn counts_misscheduled(self) -> bool {
        self.0.settings.count_misscheduled
    }

    pub fn pdbs(self) -> &'a Store<Pdb> {
        &self.0.pdbs
    }

    pub fn pods(self) -> &'a PodIndex {
        &self.0.pods
    }

    /// The DaemonSet that `owner` refers to, and not a later one of the same name.
    pub fn daemonset(self, namespace: &str, owner: &OwnerReference) -> Option<&'a DaemonSet> {
        self.0.daemonsets.get(namespace, &owner.name).map(AsRef::as_ref).filter(|it| it.metadata.uid == owner.uid)
    }

    pub fn replicas(self, daemonset: &DaemonSet) -> i32 {
        if !self.counts_misscheduled() {
            return scale::desired(daemonset);
        }
        let groups = self.pods().owned_by(&daemonset.metadata.namespace, &daemonset.metadata.uid);
        let occupied = groups.iter().flat_map(|group| group.pods.values()).filter_map(|pod| pod.node.as_deref());
        let just_left = self.0.departures.of(&daemonset.metadata.uid, Timestamp::now()).map(|(node, _)| node);
        scale::with_misscheduled(daemonset, self.0.nodes.all(), occupied.chain(just_left))
    }

    /// Were no node cordoned. `None` when the answer hangs on a DaemonSet that we do not know.
    pub fn wants_link(self, namespace: &str, group: &Group) -> Option<bool> {
        let pdbs = || group.pdbs.iter().filter_map(|name| self.pdbs().get(namespace, name)).map(AsRef::as_ref);
        match group.daemonset().filter(|_| self.rules().wants_link(Choice::In, pdbs())) {
            Some(owner) => {
                Some(self.rules().wants_link(Choice::of(&self.daemonset(namespace, owner)?.metadata), pdbs()))
            }
            None => Some(false),
        }
    }

    pub fn has_cordons(self) -> bool {
        self.rules().unlinks_cordoned() && !self.0.cordoned.is_empty()
    }

    /// Whether pods on this node go without a link, because it is cordoned.
    pub fn is_kept_unlinked(self, node: Option<&str>) -> bool {
        self.rules().unlinks_cordoned() && node.is_some_and(|node| self.0.cordoned.contains(node))
    }

    /// The pod is not to be linked before this moment.
    pub fn held_until(self, pod_uid: &str) -> Option<Instant> {
        self.0.holds.get(pod_uid).map(|hold| hold.until)
    }

    pub fn coverage(self, pdb: &'a Pdb, groups: Vec<&'a Group>) -> Coverage<'a> {
        let namespace = &pdb.metadata.namespace;
        let mut daemonsets = BTreeMap::new();
        for group in &groups {
            let Some(owner) = group.daemonset() else { continue };
            let daemonset = self.daemonset(namespace, owner);
            let new = DaemonSetPods { owner, daemonset, linked: 0, unlinked: 0, wants_links: true };
            let pods = daemonsets.entry(&owner.uid).or_insert(new);
            let count = if group.is_linked() { &mut pods.linked } else { &mut pods.unlinked };
            *count += group.pods.len();
            pods.wants_links &= self.wants_link(namespace, group) != Some(false);
        }
        Coverage { snapshot: self, pdb, groups, daemonsets: daemonsets.into_values().collect() }
    }
}

impl<'a> Coverage<'a> {
    pub fn has_linked_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| pods.linked > 0)
    }

    pub fn has_unlinked_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| pods.unlinked > 0)
    }

    pub fn has_fallback(&self) -> bool {
        let wants_links = self.daemonsets.iter().all(|pods| pods.wants_links);
        !self.daemonsets.is_empty() && self.snapshot.rules().completes(self.pdb, wants_links)
    }

    /// The sum of our scales. An `Err` holds a DaemonSet that is unknown.
    pub fn replicas(&self) -> Result<i64, &'a OwnerReference> {
        let replicas =
            |pods: &DaemonSetPods<'a>| Ok(i64::from(self.snapshot.replicas(pods.daemonset.ok_or(pods.owner)?)));
        self.daemonsets.iter().map(replicas).sum()
    }

    /// When that sum may next fall with no event.
    pub fn next_recount(&self, now: Timestamp) -> Option<Timestamp> {
        let departures = self.daemonsets.iter().flat_map(|pods| self.snapshot.0.departures.of(&pods.owner.uid, now));
        departures.map(|(_, until)| until).min()
    }

    /// The controllers that are no DaemonSets, each with its first pod by name. The order never varies.
    pub fn other_controllers(&self) -> Vec<(&'a OwnerReference, &'a str)> {
        let mut controllers = BTreeMap::new();
        for group in self.groups.iter().filter(|group| group.daemonset().is_none()) {
            if let Some((owner, pod)) = owner_references::controller(&group.shape.owners).zip(group.pods.keys().min()) {
                let (_, first) = controllers.entry(&owner.uid).or_insert((owner, &**pod));
                *first = (*first).min(pod);
            }
        }
        controllers.into_values().collect()
    }

    pub fn status(&self, expected_pods: i64, now: Timestamp) -> Computed {
        let evicted_at = self.snapshot.0.evictions.within(&self.pdb.metadata.namespace);
        let pods = self.groups.iter().flat_map(|group| &group.pods).map(|(name, pod)| PodHealth {
            name,
            is_ready: pod.is_ready,
            is_terminating: pod.is_terminating,
            evicted_at: evicted_at(name, pod.created),
        });
        // With a linked pod, the disruption controller can succeed by itself. If we dropped an entry of
        // `disruptedPods` before its own watch showed the pod gone, it would allow one eviction too many.
        let linger = if self.has_linked_pods() { CONTROLLER_LAG } else { SignedDuration::ZERO };
        pdb_status::compute(self.pdb, expected_pods, pods, linger, now)
    }
}
