//! Applies watch events to the caches, and notes what each one changes.

use tokio::time::Instant;

use super::{caches::Caches, changes::PdbKey, snapshot::Snapshot};
use crate::{
    k8s::{
        client::watcher::Event,
        objects::{
            ApiService, ConfigMap, DaemonSet, MutatingWebhooks, Node, ObjectRef, Partial, Pdb, Pod,
        },
    },
    pdb::{
        coverage::{Cluster, Coverage},
        pod_group::PodGroup,
        reservations::Reservations,
        scale,
    },
};

impl Caches {
    pub(super) fn observe<T>(&mut self, event: Event<T>, apply: fn(&mut Self, Event<T>)) {
        let was_fresh = self.is_fresh();
        // Those who wait for one cache must hear of it while another is still stale.
        self.changes.has_news |= !was_fresh && matches!(event, Event::Confirmed(_));
        apply(self, event);
        if was_fresh != self.is_fresh() {
            self.changes.everything();
        }
    }

    pub(super) fn apply_api_service(&mut self, event: Event<ApiService>) {
        if self
            .api_service
            .apply(event)
            .alters(ApiService::is_available)
        {
            self.changes.everything();
        }
    }

    pub(super) fn apply_webhooks(&mut self, event: Event<Partial<MutatingWebhooks>>) {
        if self.webhooks.apply(event).alters(|_| ()) {
            self.changes.everything();
        }
    }

    pub(super) fn apply_daemonset(&mut self, event: Event<DaemonSet>) {
        let change = self.daemonsets.apply(event);
        if change.alters(|daemonset| &daemonset.metadata.annotations.min_replicas) {
            self.changes.floors();
        }
        if change.alters(|daemonset| {
            (
                &daemonset.metadata.annotations.guard_drains,
                daemonset.metadata.generation,
            )
        }) {
            self.changes.guard();
        }
        let alters_links = change.alters(|daemonset| {
            (
                &daemonset.metadata.uid,
                &daemonset.metadata.annotations.link,
            )
        });
        let alters_scale = change.alters(|daemonset| {
            (
                daemonset.metadata.generation,
                scale::floor(daemonset),
                scale::desired(daemonset),
                &daemonset.metadata.annotations.guard_drains,
            )
        });
        if !alters_links && !alters_scale {
            return;
        }

        for DaemonSet { metadata: meta, .. } in
            change.old.iter().chain(&change.new).map(AsRef::as_ref)
        {
            for group in self.pods.owned_by(&meta.namespace, &meta.uid) {
                for pdb in group.pdbs.iter() {
                    self.changes.pdb(&meta.namespace, pdb);
                }
                if alters_links {
                    self.changes.links();
                }
            }
        }
    }

    pub(super) fn apply_pdb(&mut self, event: Event<Pdb>) {
        match &event {
            Event::Delete(pdb) => self.await_replacement(pdb),
            Event::Init => self.is_listing_pdbs = true,
            Event::Confirmed(_) if self.is_listing_pdbs => self.finish_listing_pdbs(),
            Event::Confirmed(_) => self.evictions.expire(self.clock.now()),
            _ => {}
        }
        let change = self.pdbs.apply(event);
        let Some(meta) = change.object().map(|pdb| &pdb.metadata) else {
            return;
        };
        self.changes.pdb(&meta.namespace, &meta.name);
        if let Some(new) = &change.new {
            self.evictions
                .note(change.old.as_deref(), new, self.clock.now());
        }
        if change.alters(|pdb| {
            let annotations = &pdb.metadata.annotations;
            (
                &annotations.guard_drains,
                &annotations.one_at_a_time,
                &annotations.limit_per,
                &annotations.replacement_timeout,
            )
        }) {
            self.changes.guard();
        }
        let install = &self.install;
        let tracked = change
            .new
            .as_deref()
            .filter(|pdb| install.serves(pdb) || install.guards(&meta.namespace));
        let selector = tracked.and_then(|pdb| pdb.spec.selector.as_ref());
        self.pods
            .track(&meta.namespace, &meta.name, selector, &mut self.changes);
        if selector.is_some()
            && change.alters(|pdb| {
                (
                    &pdb.metadata.annotations.link,
                    pdb.metadata.annotations.nudged_at.is_some(),
                )
            })
        {
            self.changes.links();
        }
    }

    fn await_replacement(&mut self, pdb: &Pdb) {
        let snapshot = Snapshot(self);
        let Some(coverage) = snapshot.coverage(pdb).ok().filter(Coverage::is_guarded) else {
            return;
        };
        let pods = coverage
            .groups
            .iter()
            .flat_map(|group| group.pods().values());
        let nodes = pods.filter_map(|pod| snapshot.node(pod.node.as_deref()?));
        let node_uids = nodes.map(|node| node.metadata.uid.clone()).collect();
        let key = PdbKey {
            namespace: pdb.metadata.namespace.clone(),
            name: pdb.metadata.name.clone(),
        };
        self.departures.note_pdb(key, node_uids);
    }

    fn finish_listing_pdbs(&mut self) {
        self.is_listing_pdbs = false;
        self.pdbs_listed_at = Some(Instant::now());
        for (namespace, pdb) in self.pods.tracked() {
            if self.pdbs.get(&namespace, &pdb).is_none() {
                self.pods.track(&namespace, &pdb, None, &mut self.changes);
            }
        }
    }

    pub(super) fn apply_reservations(&mut self, event: Event<ConfigMap>) {
        let change = self.reservations.apply(event);
        if change.object().is_some() {
            let reserved = change
                .new
                .and_then(|stored| Reservations::read(&stored).ok())
                .unwrap_or_default();
            if reserved.nodes != self.reserved.nodes {
                self.changes.all_pdbs();
            }
            self.reserved = reserved;
            self.changes.guard();
        }
    }

    pub(super) fn apply_node(&mut self, event: Event<Node>) {
        if matches!(event, Event::Init) {
            self.cordons.forget_nodes();
        }
        let change = self.nodes.apply(event);
        let Some(name) = change.object().map(|node| &node.metadata.name) else {
            return;
        };
        if change.alters(|node| {
            (
                &node.metadata.uid,
                &node.metadata.labels,
                &node.spec,
                node.is_being_removed(),
                &node.metadata.annotations.guard_drains,
            )
        }) {
            self.changes.guard();
            self.changes.all_pdbs();
        }

        if change.alters(Node::boot_id) {
            self.changes.guard();
        }

        let is_cordoned = change
            .new
            .as_ref()
            .is_some_and(|node| node.spec.unschedulable);
        if self.cordons.note_node(name, is_cordoned) && self.install.links() {
            self.changes.links();
        }
    }

    pub(super) fn apply_pod(&mut self, event: Event<Pod>) {
        self.pods.freshness.observe(&event);
        self.replicas.apply(&event, &self.install.namespace);
        if self.install.guard_drains && self.guard_pods.apply(&event, &self.install.namespace) {
            self.changes.guard();
        }
        match event {
            Event::Init => {
                self.departures.note_list(self.clock.now());
                self.pods.reset();
            }
            Event::Apply(pod) if self.install.links() && self.pods.freshness.holds() => {
                self.put_and_hold(pod);
            }
            Event::Apply(pod) => self.pods.put(pod, &mut self.changes),
            Event::Delete(Pod { metadata, spec, .. }) => {
                if let Some(node) = spec.node()
                    && self
                        .pods
                        .group_of(&metadata.namespace, &metadata.name)
                        .is_some()
                {
                    self.departures.note_pod(node, self.clock.now());
                }
                self.evictions.note_deleted(&metadata);
                self.pods
                    .remove(&metadata.namespace, &metadata.name, &mut self.changes);
            }
            Event::Confirmed(_) => {
                self.cordons.expire_holds();
                self.departures.expire(self.clock.now());
            }
            Event::Interrupted => {}
        }
    }

    fn put_and_hold(&mut self, pod: Pod) {
        let ObjectRef {
            namespace,
            name,
            uid,
        } = (&pod.metadata).into();
        let node = pod.spec.node().map(String::from);
        let was_linked = self
            .pods
            .group_of(&namespace, &name)
            .map(PodGroup::is_linked);
        self.pods.put(pod, &mut self.changes);
        let snapshot = Snapshot(self);
        if was_linked != Some(false)
            && let Some(group) = self
                .pods
                .group_of(&namespace, &name)
                .filter(|group| !group.is_linked())
            && snapshot.wants_link(&namespace, group) != Some(false)
            && !snapshot.is_kept_unlinked(node.as_deref())
        {
            self.cordons.hold(uid, node, was_linked.is_some());
        }
    }
}
