//! How many nodes a guarded DaemonSet is meant to have, so that a deleted one is known to be replaced.
//!
//! Karpenter and surge upgrades add a node before they remove one. So each size is stored, and does not grow by a node
//! that is new or on its way out. Under zones, each zone is a pool of its own.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    guard_settings,
    reservations::{Reservation, Sizes},
};
use crate::k8s::objects::{DaemonSet, Node, Pdb};

/// For this long, a new node can be the replacement of one that has yet to go.
const NEW_FOR: SignedDuration = SignedDuration::from_mins(15);

/// The values of a PDB's zone labels. A missing one is empty.
type ZoneValues<'a> = [&'a str; 2];

/// The nodes of one DaemonSet.
pub struct Pools<'a> {
    pub daemonset: &'a DaemonSet,
    labels: Vec<&'a str>,
    whole: Pool,
    by_zone: BTreeMap<ZoneValues<'a>, Pool>,
    /// Nodes that only their pods show. Another replica may have taken one for a replacement already.
    pub unseen: i64,
}

/// Each count includes the deleted nodes that keep their place.
#[derive(Clone, Copy, Default)]
struct Pool {
    nodes: i64,
    /// Those that can stand for a deleted one.
    replacements: i64,
    /// Those that are new or out of service.
    temporary: i64,
}

impl<'a> Pools<'a> {
    pub fn new(daemonset: &'a DaemonSet, pdb: &'a Pdb) -> Self {
        Self {
            daemonset,
            labels: guard_settings::zone_labels(pdb)
                .map(|(_, label)| label)
                .collect(),
            whole: Pool::default(),
            by_zone: BTreeMap::new(),
            unseen: 0,
        }
    }

    pub fn add(&mut self, node: &'a Node, can_replace: bool, now: Timestamp) {
        let created = node.metadata.creation_timestamp.as_ref();
        let is_new = created.is_some_and(|created| now.duration_since(created.0) < NEW_FOR);
        let zone = self.zone(|label| node.metadata.labels.get(label));
        self.add_to(zone, can_replace, is_new || !node.is_in_service());
    }

    /// Counts the deleted node unless it has been replaced, and returns whether it does.
    pub fn add_unless_replaced(&mut self, deleted: &'a Reservation) -> bool {
        let size_then = |zone| deleted.node.sizes.get(&self.key(zone)).copied();
        let recorded = self.zone(|label| deleted.node.zones.get(label).map(String::as_str));
        // Any node replaces one whose zone is not known.
        let zone = recorded.filter(|zone| size_then(Some(*zone)).is_some());
        let keeps_its_place = self.pool(zone).replacements < size_then(zone).unwrap_or(0);
        if keeps_its_place {
            self.add_to(zone, true, false);
        }
        keeps_its_place
    }

    /// Of the pools that a node is in. `None` stands for one whose labels are not known.
    pub fn sizes_with(
        &self,
        node: Option<&'a Node>,
        stored: &Sizes,
    ) -> impl Iterator<Item = (String, i64)> {
        let zone = node.and_then(|node| self.zone(|label| node.metadata.labels.get(label)));
        [None]
            .into_iter()
            .chain(zone.map(Some))
            .map(|zone| self.size(zone, stored))
    }

    /// Of all of them.
    pub fn sizes(&self, stored: &Sizes) -> impl Iterator<Item = (String, i64)> {
        let zones = self.by_zone.keys().copied().map(Some);
        [None]
            .into_iter()
            .chain(zones)
            .map(|zone| self.size(zone, stored))
    }

    fn size(&self, zone: Option<ZoneValues<'a>>, stored: &Sizes) -> (String, i64) {
        let (key, pool) = (self.key(zone), self.pool(zone));
        let nodes = pool.nodes + self.unseen;
        let size = stored
            .get(&key)
            .map_or(nodes, |size| (*size).clamp(nodes - pool.temporary, nodes));
        (key, size)
    }

    /// `None` if the PDB has no zones.
    fn zone(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> Option<ZoneValues<'a>> {
        let value = |at: usize| {
            self.labels
                .get(at)
                .and_then(|label| value_of(label))
                .unwrap_or_default()
        };
        (!self.labels.is_empty()).then(|| [value(0), value(1)])
    }

    /// "namespace/name", and then " label=value" for each label.
    fn key(&self, zone: Option<ZoneValues>) -> String {
        let labels = self.labels.iter().zip(zone.into_iter().flatten());
        labels.fold(self.daemonset.metadata.key(), |key, (label, value)| {
            format!("{key} {label}={value}")
        })
    }

    fn pool(&self, zone: Option<ZoneValues<'a>>) -> Pool {
        zone.map_or(self.whole, |zone| {
            self.by_zone.get(&zone).copied().unwrap_or_default()
        })
    }

    fn add_to(&mut self, zone: Option<ZoneValues<'a>>, can_replace: bool, is_temporary: bool) {
        let of_zone = zone.map(|zone| self.by_zone.entry(zone).or_default());
        for pool in of_zone.into_iter().chain([&mut self.whole]) {
            pool.nodes += 1;
            pool.replacements += i64::from(can_replace);
            pool.temporary += i64::from(is_temporary);
        }
    }
}
