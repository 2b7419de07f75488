//! Notices the nodes that are deleted with no reservation.

use std::sync::Arc;

use super::{caches::Caches, store::Change};
use crate::{k8s::objects::Node, pdb::coverage::LostNode};

impl Caches {
    pub(super) fn note_node_change(&mut self, Change { old, new }: &Change<Node>) {
        let uid = new.as_ref().map(|node| &node.metadata.uid);
        self.departures
            .lost_nodes
            .retain(|lost| Some(&lost.uid) != uid);
        let Some(old) = old.as_ref().filter(|old| Some(&old.metadata.uid) != uid) else {
            return;
        };
        let now = self.clock.now();
        self.departures.names.insert(old.metadata.name.clone(), now);
        if !old.is_set_aside(now) {
            self.note_lost(&old.metadata.name, &old.metadata.uid, Some(old.clone()));
        }
    }

    /// A list does not show a deletion. But a guard pod outlives its node by 40 s or more, unless the keeper removes it,
    /// which it does once that loss is stored.
    pub(super) fn find_lost_nodes(&mut self) {
        let is_gone = |name: &str, uid: &str| {
            self.nodes
                .get("", name)
                .is_none_or(|node| node.metadata.uid != uid)
        };
        let nodes = self
            .guard_pods
            .all()
            .filter_map(|(name, _, pod)| Some((name, pod.node_uid.as_deref()?)));
        let lost = Vec::from_iter(
            nodes
                .filter(|(name, uid)| is_gone(name, uid))
                .map(|(name, uid)| (name.to_owned(), uid.to_owned())),
        );
        for (name, uid) in lost {
            self.note_lost(&name, &uid, None);
        }

        // Other pods outlive it too, and must not pass for those of a node that registers again under its name.
        let pods = self
            .pods
            .groups()
            .flat_map(|(_, group)| group.pods().values());
        for name in pods
            .filter(|pod| pod.is_healthy())
            .filter_map(|pod| pod.node.as_deref())
        {
            if self.nodes.get("", name).is_none() {
                self.departures
                    .names
                    .entry(name.into())
                    .or_insert(self.clock.now());
            }
        }
    }

    fn note_lost(&mut self, name: &str, uid: &str, last_seen: Option<Arc<Node>>) {
        let lost = &mut self.departures.lost_nodes;
        if !self.reserved.nodes.contains_key(uid) && lost.iter().all(|node| node.uid != uid) {
            lost.push(LostNode {
                name: name.into(),
                uid: uid.into(),
                last_seen,
                noticed_at: self.clock.now(),
            });
        }
    }
}
