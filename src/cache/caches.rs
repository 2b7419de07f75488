//! Everything that a replica knows, and which parts of it may be read now.

use super::{
    changes::{Changes, Revisions},
    cordons::Cordons,
    departures::Departures,
    guard_pods::GuardPods,
    pods::PodIndex,
    recovery::Recovery,
    replicas::Replicas,
    sightings::Sightings,
    store::Store,
};
use crate::{
    clock::Clock,
    k8s::objects::{
        ApiService, ConfigMap, DaemonSet, MutatingWebhooks, Node, Partial, Pdb, SharedLabels,
        ValidatingWebhooks,
    },
    pdb::{install::Install, reservations::Reservations},
};

#[derive(Default)]
pub struct Caches {
    pub(super) install: Install,
    pub(super) unregistered: Install,
    pub(super) clock: Clock,
    /// Only one of these two is watched. While its object exists we are registered.
    pub(super) api_service: Store<ApiService>,
    pub(super) webhooks: Store<Partial<MutatingWebhooks>>,
    pub(super) daemonsets: Store<DaemonSet>,
    pub(super) pdbs: Store<Pdb>,
    pub(super) nodes: Store<Node>,
    pub(super) node_labels: SharedLabels,
    pub(super) pods: PodIndex,
    /// The highest that the pod watch has shown.
    pub(super) pods_version: String,
    pub(super) guard_pods: GuardPods,
    pub(super) guard_webhooks: Store<ValidatingWebhooks>,
    pub(super) replicas: Replicas,
    pub(super) reservations: Store<ConfigMap>,
    /// What that ConfigMap holds, or held before it lost them.
    pub(super) reserved: Reservations,
    pub(super) recovery: Recovery,
    pub(super) reserved_version: String,
    /// Of the times in those reservations, and in PDBs' `disruptedPods`.
    pub(super) reserved_times: Sightings,
    pub(super) eviction_times: Sightings,
    pub(super) cordons: Cordons,
    pub(super) departures: Departures,
    pub(super) changes: Changes,
    pub(super) is_listing_pdbs: bool,
}

impl Caches {
    pub fn new(install: Install, clock: Clock) -> Self {
        let mut pods = PodIndex::default();
        pods.clock = clock;
        Self {
            pods,
            unregistered: install.unregistered(),
            install,
            clock,
            ..Self::default()
        }
    }

    pub fn is_fresh(&self) -> bool {
        self.can_serve_scales() && self.pods.freshness.holds() && self.nodes.is_fresh()
    }

    pub fn can_serve_scales(&self) -> bool {
        (self.api_service.is_fresh() || self.webhooks.is_fresh())
            && self.daemonsets.is_fresh()
            && self.pdbs.is_fresh()
    }

    pub fn install(&self) -> &Install {
        &self.install
    }

    pub fn node_count(&self) -> usize {
        self.nodes.by_name().len()
    }

    pub fn replicas(&self) -> &Replicas {
        &self.replicas
    }

    pub fn revisions(&self) -> Revisions {
        self.changes.revisions
    }

    pub fn daemonsets(&self) -> Option<&Store<DaemonSet>> {
        self.daemonsets.is_fresh().then_some(&self.daemonsets)
    }

    pub fn pdbs(&self) -> Option<&Store<Pdb>> {
        self.pdbs.is_fresh().then_some(&self.pdbs)
    }
}
