//! What a replica knows of the reservations when their ConfigMap has been deleted or emptied.

use k8s_openapi::jiff::Timestamp;

use super::snapshot::Snapshot;
use crate::{
    k8s::{
        client::watcher::Event,
        objects::{ConfigMap, Meta, Node},
    },
    pdb::{
        admit::note_node,
        coverage::Cluster,
        reservations::{NodeAtReservation, Reservations},
        stored,
    },
    timings::STALENESS_BOUND,
};

#[derive(Default)]
pub struct Recovery {
    memory: Memory,
    /// Since when the watch has shown no reservations.
    empty_since: Option<Timestamp>,
}

/// How much the cached reservations say of the last ones that were stored.
#[derive(Clone, Copy, Default, PartialEq)]
enum Memory {
    #[default]
    Nothing,
    /// Some versions were missed, or could not be read.
    Outdated,
    Exact,
}

impl Recovery {
    /// Returns the reservations that the event brings, if any. Those that cannot be read count as none.
    pub fn observe(&mut self, event: &Event<ConfigMap>, now: Timestamp) -> Option<Reservations> {
        let read = match event {
            Event::Apply(stored) | Event::Delete(stored) if stored::is_in(stored) => {
                Some(Reservations::read(stored))
            }
            _ => None,
        };
        match (event, &read) {
            (Event::Confirmed(_) | Event::Interrupted, _) => {}
            (Event::Apply(_), Some(_)) => self.empty_since = None,
            _ => self.empty_since = self.empty_since.or(Some(now)),
        }
        self.memory = match (&read, event, self.memory) {
            (Some(Ok(_)), ..) => Memory::Exact,
            (Some(Err(_)), ..) | (None, Event::Init, Memory::Exact) => Memory::Outdated,
            (None, _, memory) => memory,
        };
        read.map(Result::unwrap_or_default)
    }
}

impl Snapshot<'_> {
    /// The server never removes them, so a ConfigMap without them is either unused or has lost them.
    pub fn has_lost_reservations(self) -> bool {
        let Recovery {
            memory,
            empty_since,
        } = self.0.recovery;
        let uid = self
            .guard_config_map()
            .map(|stored| stored.metadata.uid.as_str());
        let mut earlier_uids = self
            .guard_pods()
            .all()
            .filter_map(|(_, _, pod)| pod.config_map.as_deref());
        empty_since.is_some()
            && (memory != Memory::Nothing || earlier_uids.any(|earlier| Some(earlier) != uid))
    }

    /// The version of the ConfigMap that has exactly the cached reservations, if one is known.
    pub(super) fn version_of_reservations(&self) -> Option<&str> {
        let Recovery {
            memory,
            empty_since,
        } = self.0.recovery;
        let version = self.0.reserved_version.as_str();
        (memory == Memory::Exact && empty_since.is_none() && !version.is_empty()).then_some(version)
    }

    /// Whether the watch has shown every version up to this one.
    pub(super) fn shows(self, config_map: &Meta) -> bool {
        self.guard_config_map()
            .is_some_and(|shown| shown.metadata.resource_version == config_map.resource_version)
    }

    /// What to store in place of the lost reservations. A replica that must guess gives `None` for a while: the other
    /// one may know them, and an eviction that was admitted may still be on its way.
    pub(super) fn recovered_reservations(self) -> Option<Reservations> {
        let (mut recovered, now) = (self.reservations().clone(), self.now());
        if self.0.recovery.memory == Memory::Exact {
            return Some(recovered);
        }
        if now
            .duration_since(self.0.recovery.empty_since?)
            .unsigned_abs()
            < STALENESS_BOUND
        {
            return None;
        }

        let guarded = self.guarded();
        let was_drained = |node: &&Node| {
            !node.is_in_service()
                && !self.has_guard_pod(&node.metadata.name)
                && guarded.iter().any(|coverage| coverage.concerns(node))
        };
        let drained = Vec::from_iter(self.0.nodes.all().filter(was_drained));
        // A node whose pod has gone counts only once it is reserved.
        for node in &drained {
            recovered.reserve(node, NodeAtReservation::default(), None, now);
        }
        let reserved = recovered.clone();
        for count in guarded
            .iter()
            .filter_map(|coverage| coverage.estimate(&reserved, now))
        {
            for node in &drained {
                let mut at = NodeAtReservation::default();
                note_node(&count, node, &mut at);
                recovered.reserve(node, at, None, now);
            }
        }
        Some(recovered)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::cache::fixture::Fixture;

    fn recovered(cluster: &Fixture) -> Option<Vec<String>> {
        assert!(cluster.snapshot().has_lost_reservations());
        let nodes = cluster
            .snapshot()
            .recovered_reservations()?
            .nodes
            .into_values();
        Some(
            nodes
                .inspect(|node| assert_eq!(node.node.sizes["n/a"], 4))
                .map(|node| node.name)
                .collect(),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn they_come_back_from_memory_or_else_from_the_nodes_that_are_out_without_a_guard_pod() {
        let cluster = || {
            let mut cluster = Fixture::guarded(4, None);
            cluster.set_clock(k8s_openapi::jiff::Timestamp::now());
            for node in ["node-1", "node-2"] {
                cluster.cordon(node, true);
            }
            cluster.put_guard_pod("node-2", "Running");
            cluster
        };
        let mut witness = cluster();
        witness.reserve(&["node-0"]);
        assert!(!witness.snapshot().has_lost_reservations());
        witness.replace_config_map();
        assert_eq!(recovered(&witness).unwrap(), ["node-0"]);

        let mut restarted = cluster();
        restarted.replace_config_map();
        assert_eq!(recovered(&restarted), None);
        tokio::time::advance(Duration::from_secs(15)).await;
        assert_eq!(recovered(&restarted).unwrap(), ["node-1"]);
    }
}
