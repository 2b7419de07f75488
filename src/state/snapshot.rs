//! The cluster at one moment, all of it fresh.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;

use super::{
    caches::Caches,
    pods::{PodIndex, Unknown},
    store::Store,
};
use crate::{
    cordon::Cordons,
    domain::{
        coverage::{Cluster, Coverage},
        rules::{DO_NOTHING, Rules},
        scale,
    },
    model::{ApiService, DaemonSet, Meta, OwnerReference, Pdb},
};

#[derive(Clone, Copy)]
pub struct Snapshot<'a>(pub(super) &'a Caches);

impl Caches {
    /// `None` while any cache may be stale.
    pub fn snapshot(&self) -> Option<Snapshot<'_>> {
        self.is_fresh().then_some(Snapshot(self))
    }

    /// The Scale's `spec.replicas`. `None` if it depends on a cache that may be stale.
    pub fn replicas(&self, daemonset: &DaemonSet) -> Option<i32> {
        let is_known = self.are_pods_and_nodes_fresh() || !self.settings.rules.count_misscheduled;
        is_known.then(|| Snapshot(self).replicas(daemonset))
    }
}

impl Cluster for Snapshot<'_> {
    /// A link needs the APIService that it points to, and deleting that is the first step of an uninstall.
    fn rules(&self) -> &Rules {
        if self.is_registered() { &self.0.settings.rules } else { &DO_NOTHING }
    }

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb> {
        self.0.pdbs.get(namespace, name).map(AsRef::as_ref)
    }

    fn daemonset(&self, namespace: &str, owner: &OwnerReference) -> Option<&DaemonSet> {
        self.0.daemonsets.get(namespace, &owner.name).map(AsRef::as_ref).filter(|it| it.metadata.uid == owner.uid)
    }

    fn replicas(&self, daemonset: &DaemonSet) -> i32 {
        if !self.0.settings.rules.count_misscheduled {
            return scale::desired(daemonset);
        }
        let groups = self.pods().owned_by(&daemonset.metadata.namespace, &daemonset.metadata.uid);
        let occupied = groups.iter().flat_map(|group| group.pods().values()).filter_map(|pod| pod.node.as_deref());
        let just_left = self.0.departures.of(&daemonset.metadata.uid, Timestamp::now()).map(|(node, _)| node);
        scale::with_misscheduled(daemonset, self.0.nodes.all(), occupied.chain(just_left))
    }

    fn evictions(&self, namespace: &str) -> Option<&HashMap<String, Timestamp>> {
        self.0.evictions.within(namespace)
    }
}

impl<'a> Snapshot<'a> {
    pub fn is_registered(self) -> bool {
        self.0.api_service.all().next().is_some()
    }

    pub fn is_api_available(self) -> bool {
        self.0.api_service.all().any(ApiService::is_available)
    }

    pub fn pdbs(self) -> &'a Store<Pdb> {
        &self.0.pdbs
    }

    pub fn pods(self) -> &'a PodIndex {
        &self.0.pods
    }

    pub fn cordons(self) -> &'a Cordons {
        &self.0.cordons
    }

    pub fn coverage<'b>(&'b self, pdb: &'b Pdb) -> Result<Coverage<'b>, Unknown> {
        Ok(Coverage::of(self, pdb, self.pods().selected_by(&pdb.metadata.namespace, &pdb.metadata.name)?))
    }

    /// When the sum of a PDB's scales may next fall with no event.
    pub fn next_recount(self, coverage: &Coverage, now: Timestamp) -> Option<Timestamp> {
        let departures = coverage.daemonsets.iter().flat_map(|pods| self.0.departures.of(&pods.owner.uid, now));
        departures.map(|(_, until)| until).min()
    }

    /// Whether pods on this node go without a link, because it is cordoned.
    pub fn is_kept_unlinked(self, node: Option<&str>) -> bool {
        self.rules().unlinks_cordoned() && node.is_some_and(|node| self.cordons().is_cordoned(node))
    }

    /// Whether the linker could link this pod before a cordon that arrives now is stored.
    pub fn is_about_to_be_linked(self, pod: &Meta) -> bool {
        let group = self.pods().group_of(&pod.namespace, &pod.name);
        group.is_some_and(|group| self.wants_link(&pod.namespace, group) == Some(true))
            && !self.cordons().holds_throughout_a_cordon(&pod.uid)
    }
}
