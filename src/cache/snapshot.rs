//! The cluster at one moment, all of it fresh.

use k8s_openapi::jiff::Timestamp;

use super::{
    caches::Caches,
    changes::Revisions,
    cordons::Cordons,
    guard_pods::GuardPods,
    pods::{PodIndex, Unknown},
    store::Store,
};
use crate::{
    k8s::objects::{
        ApiService, ConfigMap, DaemonSet, Meta, Node, Nodes, Pdb, Pod, ValidatingWebhooks,
    },
    pdb::{
        coverage::{Cluster, Coverage, LostNode},
        install::Install,
        pod_group::PodGroup,
        reservations::Reservations,
    },
};

#[derive(Clone, Copy)]
pub struct Snapshot<'a>(pub(super) &'a Caches);

impl Caches {
    /// `None` while any cache may be stale.
    pub fn snapshot(&self) -> Option<Snapshot<'_>> {
        self.is_fresh().then_some(Snapshot(self))
    }
}

impl Cluster for Snapshot<'_> {
    fn install(&self) -> &Install {
        if self.is_registered() {
            &self.0.install
        } else {
            &self.0.unregistered
        }
    }

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb> {
        self.0.pdbs.get(namespace, name).map(AsRef::as_ref)
    }

    fn pdbs<'a>(&'a self, namespace: Option<&'a str>) -> Box<dyn Iterator<Item = &'a Pdb> + 'a> {
        match namespace {
            Some(namespace) => Box::new(self.0.pdbs.within(namespace)),
            None => Box::new(self.0.pdbs.all()),
        }
    }

    /// The PDB may be newer than the cached one, when it comes with a request.
    fn pods_selected_by(&self, pdb: &Pdb) -> Option<Vec<&PodGroup>> {
        let Some(selector) = self.0.selector_to_track(pdb) else {
            return Some(Vec::new());
        };
        let Meta {
            namespace, name, ..
        } = &pdb.metadata;
        let is_tracked = self.0.pods.selector_of(namespace, name) == Some(selector);
        self.0
            .pods
            .selected_by(namespace, name)
            .ok()
            .filter(|_| is_tracked)
    }

    fn templates_selected_by(&self, pdb: &Pdb) -> Vec<&DaemonSet> {
        let Meta {
            namespace, name, ..
        } = &pdb.metadata;
        let noted = self
            .0
            .pods
            .templates_of(namespace, name)
            .filter_map(|daemonset| self.daemonset_named(namespace, daemonset));
        noted
            .filter(|daemonset| pdb.selects(daemonset.pod_labels()))
            .collect()
    }

    fn all_daemonsets(&self) -> Box<dyn Iterator<Item = &DaemonSet> + '_> {
        Box::new(self.0.daemonsets.all())
    }

    fn daemonset_named(&self, namespace: &str, name: &str) -> Option<&DaemonSet> {
        self.0.daemonsets.get(namespace, name).map(AsRef::as_ref)
    }

    fn nodes(&self) -> Option<&Nodes> {
        Some(self.0.nodes.by_name())
    }

    fn reservations(&self) -> &Reservations {
        &self.0.reserved
    }

    fn has_live_guard_pod(&self, node: &str) -> bool {
        self.0.guard_pods.has_live_one(node)
    }

    fn has_guard_pod(&self, node: &str) -> bool {
        self.0.guard_pods.hold(node)
    }

    fn first_seen(&self, stored: Timestamp) -> Option<Timestamp> {
        self.0
            .reserved_times
            .get(stored)
            .max(self.0.eviction_times.get(stored))
    }

    fn last_loss_of_a_pod(&self, daemonset: &DaemonSet, node: &str) -> Option<Timestamp> {
        self.0
            .departures
            .pods
            .get(&(node.into(), daemonset.metadata.key()))
            .copied()
    }

    fn last_change_of_taints(&self, node: &Node) -> Option<Timestamp> {
        self.0.departures.taints.get(&node.metadata.uid).copied()
    }

    fn lost_nodes(&self) -> &[LostNode] {
        &self.0.departures.lost_nodes
    }

    fn has_had_its_name_since(&self, node: &Node) -> Option<Timestamp> {
        self.0.departures.names.get(&node.metadata.name).copied()
    }

    fn had_links_at_cordon(&self, node: &str) -> bool {
        self.0.cordons.had_links(node)
    }

    fn pods_listed_at(&self) -> Option<Timestamp> {
        self.0.departures.listed_at
    }
}

impl<'a> Snapshot<'a> {
    pub fn now(self) -> Timestamp {
        self.0.clock.now()
    }

    pub fn revisions(self) -> Revisions {
        self.0.revisions()
    }

    pub fn is_registered(self) -> bool {
        self.0.api_service.all().next().is_some() || self.0.webhooks.all().next().is_some()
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

    pub fn daemonsets(self) -> &'a Store<DaemonSet> {
        &self.0.daemonsets
    }

    pub fn guard_pods(self) -> &'a GuardPods {
        &self.0.guard_pods
    }

    pub fn guard_config_map(self) -> Option<&'a ConfigMap> {
        self.0.reservations.all().next()
    }

    /// `None` also while that watch is broken.
    pub fn guard_webhooks(self) -> Option<&'a ValidatingWebhooks> {
        self.0
            .guard_webhooks
            .all()
            .next()
            .filter(|_| self.0.guard_webhooks.is_fresh())
    }

    /// Up to then, no PDB and no DaemonSet has been missed.
    pub fn known_until(self) -> Timestamp {
        self.now()
            .checked_sub(self.0.pdbs.lag().max(self.0.daemonsets.lag()))
            .unwrap_or(Timestamp::MIN)
    }

    /// Whether the stored PDBs are known, so that one that is missing would be noticed.
    pub fn has_reservations(self) -> bool {
        self.0.reservations.is_fresh()
    }

    pub fn last_loss_of_a_guard_pod(self, node: &Node) -> Option<Timestamp> {
        self.0
            .departures
            .guard_pods
            .get(&node.metadata.uid)
            .copied()
    }

    pub fn last_release(self) -> Option<Timestamp> {
        self.0.departures.last_release
    }

    pub fn pdbs_of(self, pod: &Pod) -> impl Iterator<Item = &'a Pdb> {
        self.pdbs()
            .within(&pod.metadata.namespace)
            .filter(|pdb| pdb.selects(&pod.metadata.labels))
    }

    pub fn node(self, name: &str) -> Option<&'a Node> {
        self.0.nodes.get("", name).map(AsRef::as_ref)
    }

    pub fn guarded(&self) -> Vec<Coverage<'_>> {
        Coverage::all_guarded(self)
    }

    pub fn cordons(self) -> &'a Cordons {
        &self.0.cordons
    }

    pub fn coverage<'b>(&'b self, pdb: &'b Pdb) -> Result<Coverage<'b>, Unknown> {
        self.pods()
            .selected_by(&pdb.metadata.namespace, &pdb.metadata.name)?;
        Ok(Coverage::of(self, pdb))
    }

    /// Whether pods on this node go without a link, because it is cordoned.
    pub fn is_kept_unlinked(self, node: Option<&str>) -> bool {
        self.install().links() && node.is_some_and(|node| self.cordons().is_cordoned(node))
    }

    /// Whether the linker could link this pod before a cordon that arrives now is stored.
    pub fn is_about_to_be_linked(self, pod: &Meta) -> bool {
        let group = self.pods().group_of(&pod.namespace, &pod.name);
        group.is_some_and(|group| self.wants_link(&pod.namespace, group) == Some(true))
            && !self.cordons().holds_throughout_a_cordon(&pod.uid)
    }
}
