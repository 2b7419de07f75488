//! Everything that a replica knows, and which parts of it may be read now.

use tokio::time::Instant;

use super::{
    changes::{Changes, Revisions},
    cordons::Cordons,
    departures::Departures,
    evictions::Evictions,
    guard_pods::GuardPods,
    pods::PodIndex,
    replicas::Replicas,
    store::Store,
};
use crate::{
    clock::Clock,
    k8s::objects::{ApiService, ConfigMap, DaemonSet, MutatingWebhooks, Node, Partial, Pdb},
    pdb::{install::Install, reservations::Reservations},
};

#[derive(Default)]
pub struct Caches {
    pub(super) install: Install,
    pub(super) clock: Clock,
    /// Only one of these two is watched. While its object exists we are registered.
    pub(super) api_service: Store<ApiService>,
    pub(super) webhooks: Store<Partial<MutatingWebhooks>>,
    pub(super) daemonsets: Store<DaemonSet>,
    pub(super) pdbs: Store<Pdb>,
    pub(super) nodes: Store<Node>,
    pub(super) pods: PodIndex,
    pub(super) guard_pods: GuardPods,
    pub(super) replicas: Replicas,
    pub(super) reservations: Store<ConfigMap>,
    /// What that ConfigMap holds, if it can be read.
    pub(super) reserved: Reservations,
    pub(super) cordons: Cordons,
    pub(super) evictions: Evictions,
    pub(super) departures: Departures,
    pub(super) changes: Changes,
    pub(super) is_listing_pdbs: bool,
    /// A list misses the evictions that came and went before it, so only a newer view of the pods is safe.
    pub(super) pdbs_listed_at: Option<Instant>,
}

impl Caches {
    pub fn new(install: Install, clock: Clock) -> Self {
        Self {
            install,
            clock,
            ..Self::default()
        }
    }

    pub fn is_fresh(&self) -> bool {
        let are_pods_newer = self
            .pdbs_listed_at
            .is_none_or(|listed| self.pods.freshness.was_current_at(listed));
        self.can_serve_scales()
            && self.pods.freshness.holds()
            && self.nodes.is_fresh()
            && are_pods_newer
    }

    pub fn can_serve_scales(&self) -> bool {
        (self.api_service.is_fresh() || self.webhooks.is_fresh())
            && self.daemonsets.is_fresh()
            && self.pdbs.is_fresh()
    }

    pub fn install(&self) -> &Install {
        &self.install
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
