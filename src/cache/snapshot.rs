//! The cluster at one moment, all of it fresh.

use k8s_openapi::jiff::Timestamp;

use tokio::time::Instant;

use super::{
    caches::Caches,
    changes::PdbKey,
    cordons::Cordons,
    guard_pods::GuardPods,
    pods::{PodIndex, Unknown},
    replicas::Replicas,
    store::Store,
};
use crate::{
    collections::HashMap,
    k8s::objects::{ApiService, ConfigMap, DaemonSet, Meta, Node, Nodes, OwnerReference, Pdb, Pod},
    pdb::{
        coverage::{Cluster, Coverage},
        install::{DO_NOTHING, Install},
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
    /// An uninstall first deletes the APIService, or without one the fallback's webhook. That stops all our writes.
    fn install(&self) -> &Install {
        if self.is_registered() {
            &self.0.install
        } else {
            &DO_NOTHING
        }
    }

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb> {
        self.0.pdbs.get(namespace, name).map(AsRef::as_ref)
    }

    fn daemonset(&self, namespace: &str, owner: &OwnerReference) -> Option<&DaemonSet> {
        self.0
            .daemonsets
            .get(namespace, &owner.name)
            .map(AsRef::as_ref)
            .filter(|daemonset| daemonset.metadata.uid == owner.uid)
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

    fn last_loss_of_a_pod(&self, node: &str, now: Timestamp) -> Timestamp {
        self.0.departures.last_loss_of_a_pod(node).unwrap_or(now)
    }

    fn evictions(&self, namespace: &str) -> Option<&HashMap<String, Timestamp>> {
        self.0.evictions.within(namespace)
    }
}

impl<'a> Snapshot<'a> {
    pub fn now(self) -> Timestamp {
        self.0.clock.now()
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

    pub fn replicas(self) -> &'a Replicas {
        &self.0.replicas
    }

    pub fn guard_pods(self) -> &'a GuardPods {
        &self.0.guard_pods
    }

    pub fn guard_config_map(self) -> Option<&'a ConfigMap> {
        self.0.reservations.all().next()
    }

    /// A guarded PDB with a pod on this node that has just been deleted, and until when its return is awaited.
    pub fn awaited_pdb(self, node: &Node) -> Option<(&'a PdbKey, Instant)> {
        let is_back = |key: &PdbKey| {
            self.pdb(&key.namespace, &key.name).is_some()
                && !matches!(
                    self.pods().selected_by(&key.namespace, &key.name),
                    Err(Unknown::Unlisted)
                )
        };
        let mut deleted = self.0.departures.pdbs_of(&node.metadata.uid);
        let (key, pdb) = deleted.find(|(key, _)| !is_back(key))?;
        Some((key, pdb.awaited_until))
    }

    pub fn pdbs_of(self, pod: &Pod) -> impl Iterator<Item = &'a Pdb> {
        self.pdbs()
            .within(&pod.metadata.namespace)
            .filter(|pdb| pdb.selects(&pod.metadata.labels))
    }

    pub fn node(self, name: &str) -> Option<&'a Node> {
        self.0.nodes.get("", name).map(AsRef::as_ref)
    }

    /// The PDBs that the drain guard protects.
    pub fn guarded(&self) -> Vec<Coverage<'_>> {
        self.pdbs()
            .all()
            .filter_map(|pdb| self.coverage(pdb).ok())
            .filter(Coverage::is_guarded)
            .collect()
    }

    pub fn cordons(self) -> &'a Cordons {
        &self.0.cordons
    }

    pub fn coverage<'b>(&'b self, pdb: &'b Pdb) -> Result<Coverage<'b>, Unknown> {
        Ok(Coverage::of(
            self,
            pdb,
            self.pods()
                .selected_by(&pdb.metadata.namespace, &pdb.metadata.name)?,
        ))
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
