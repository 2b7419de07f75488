//! Applies watch events to the caches, and notes what each one changes.

use std::cmp::Ordering;

use k8s_openapi::jiff::Timestamp;

use super::{caches::Caches, snapshot::Snapshot};
use crate::{
    k8s::{
        client::watcher::Event,
        objects::{
            ApiService, ConfigMap, DaemonSet, Meta, MutatingWebhooks, Node, Object, ObjectRef,
            Partial, Pdb, Pod, Selector, ValidatingWebhooks, compare_versions,
        },
    },
    names,
    pdb::{
        coverage::Cluster, missing, owner_references, pod_group::PodGroup,
        reservations::Reservations, scale, stored,
    },
};

fn eviction_times(pdb: &Pdb) -> impl Iterator<Item = Timestamp> {
    pdb.status.disrupted_pods.values().map(|time| time.0)
}

impl Caches {
    pub(super) fn observe<T>(&mut self, event: Event<T>, apply: fn(&mut Self, Event<T>)) {
        let was_fresh = self.is_fresh();
        // Those who wait for one cache must hear of it while another is still stale.
        self.changes.has_news |= !was_fresh && matches!(event, Event::Confirmed(_));
        apply(self, event);
        if was_fresh != self.is_fresh() {
            if !was_fresh {
                self.find_lost_nodes();
                // Nobody may have been able to ask meanwhile, and a wait that ends loses its place in line.
                let asked_at = self.reserved.waits.values().map(|wait| wait.asked_at);
                self.reserved_times.restart(asked_at, self.clock.now());
            }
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

    pub(super) fn apply_guard_webhooks(&mut self, event: Event<ValidatingWebhooks>) {
        let was_fresh = self.guard_webhooks.is_fresh();
        if self.guard_webhooks.apply(event).object().is_some()
            || was_fresh != self.guard_webhooks.is_fresh()
        {
            self.changes.guard();
        }
    }

    pub(super) fn apply_daemonset(&mut self, event: Event<DaemonSet>) {
        self.await_again(&event);
        let change = self.daemonsets.apply(event);
        if change.alters(|daemonset| &daemonset.metadata.annotations.min_replicas) {
            self.changes.floors();
        }
        if change.alters(|daemonset| {
            (
                &daemonset.metadata.annotations.guard_drains,
                daemonset.metadata.generation,
                daemonset.is_rolling(),
                daemonset.condition(names::ROLLOUT_CONDITION),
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
            let status = &daemonset.status;
            (
                daemonset.metadata.generation,
                scale::floor(daemonset),
                [
                    status.desired_number_scheduled,
                    status.current_number_scheduled,
                    status.number_misscheduled,
                ],
                status.observed_generation,
                &daemonset.metadata.annotations.guard_drains,
            )
        });
        if !alters_links && !alters_scale {
            return;
        }

        let mut pdbs = Vec::new();
        if change.alters(|daemonset| (&daemonset.metadata.uid, daemonset.pod_labels())) {
            self.changes.guard();
            pdbs.extend(
                change
                    .old
                    .iter()
                    .flat_map(|old| self.pods.forget_template(&old.metadata)),
            );
            if let Some(new) = &change.new {
                self.pods.note_template(new, None, &mut self.changes);
            }
        }
        for daemonset in change.old.iter().chain(&change.new) {
            let meta = &daemonset.metadata;
            let groups = self.pods.owned_by(&meta.namespace, &meta.uid);
            if groups.is_empty() {
                let selecting = self
                    .pdbs
                    .within(&meta.namespace)
                    .filter(|pdb| pdb.selects(daemonset.pod_labels()));
                pdbs.extend(selecting.map(|pdb| pdb.metadata.name.as_str().into()));
            } else if alters_links {
                self.changes.links();
            }
            for pdb in groups.iter().flat_map(|group| &group.pdbs).chain(&pdbs) {
                self.changes.pdb(&meta.namespace, pdb);
            }
        }
    }

    /// `None` if its pods do not matter to us.
    pub(super) fn selector_to_track<'a>(&self, pdb: &'a Pdb) -> Option<&'a Selector> {
        let matters = self.install.serves(pdb) || self.install.guards(&pdb.metadata.namespace);
        pdb.spec.selector.as_ref().filter(|_| matters)
    }

    pub(super) fn apply_pdb(&mut self, event: Event<Pdb>) {
        match &event {
            Event::Init => self.is_listing_pdbs = true,
            Event::Confirmed(_) if self.is_listing_pdbs => self.finish_listing_pdbs(),
            Event::Confirmed(_) => self
                .eviction_times
                .keep_only(self.pdbs.all().flat_map(eviction_times), self.clock.now()),
            _ => {}
        }
        self.await_again(&event);
        let change = self.pdbs.apply(event);
        let Some(meta) = change.object().map(|pdb| &pdb.metadata) else {
            return;
        };
        self.changes.pdb(&meta.namespace, &meta.name);
        if let Some(new) = &change.new {
            self.eviction_times
                .note(eviction_times(new), self.clock.now());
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
        let selector = change
            .new
            .as_deref()
            .and_then(|pdb| self.selector_to_track(pdb));
        if self.pods.selector_of(&meta.namespace, &meta.name) != selector {
            self.pods
                .track(&meta.namespace, &meta.name, selector, &mut self.changes);
            let is_selected = |daemonset: &&DaemonSet| {
                selector.is_some_and(|selector| selector.matches(daemonset.pod_labels()))
            };
            for daemonset in self.daemonsets.within(&meta.namespace).filter(is_selected) {
                self.pods
                    .note_template(daemonset, Some(&meta.name), &mut self.changes);
            }
            self.changes.guard();
        }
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

    /// What is stored as missing may have come and gone since, before any leader could take note.
    fn await_again<T: Object>(&mut self, event: &Event<T>) {
        let deleted = match event {
            Event::Init => None,
            Event::Delete(object) => Some(object.meta().key()),
            _ => return,
        };
        let is_its = |key: &str, entry| {
            deleted
                .as_ref()
                .is_none_or(|deleted| deleted == key || missing::has(key, entry, deleted))
        };
        let entries = self
            .reserved
            .pdbs
            .iter()
            .filter(|(key, entry)| is_its(key, entry));
        self.reserved_times.restart(
            entries.filter_map(|(_, entry)| entry.missing_since),
            self.clock.now(),
        );
    }

    fn finish_listing_pdbs(&mut self) {
        self.is_listing_pdbs = false;
        for (namespace, pdb) in self.pods.tracked() {
            if self.pdbs.get(&namespace, &pdb).is_none() {
                self.pods.track(&namespace, &pdb, None, &mut self.changes);
            }
        }
    }

    pub(super) fn apply_reservations(&mut self, event: Event<ConfigMap>) {
        match (&event, self.recovery.observe(&event, self.clock.now())) {
            (Event::Init, _) => self.reserved_version.clear(),
            (Event::Apply(stored) | Event::Delete(stored), Some(read)) => {
                self.put_reservations(&stored.metadata, read)
            }
            (Event::Confirmed(_), _) if !self.reservations.is_fresh() => self.changes.guard(),
            _ => {}
        }
        let change = self.reservations.apply(event);
        if change.alters(|stored| (&stored.metadata.uid, stored::is_in(stored))) {
            self.changes.guard();
        }
    }

    pub(super) fn put_reservations(&mut self, config_map: &Meta, reserved: Reservations) {
        if compare_versions(&config_map.resource_version, &self.reserved_version)
            == Some(Ordering::Less)
        {
            return;
        }
        self.reserved_version
            .clone_from(&config_map.resource_version);
        if reserved.nodes != self.reserved.nodes || reserved.pods != self.reserved.pods {
            self.changes.all_pdbs();
        }
        if self
            .reserved
            .nodes
            .keys()
            .any(|uid| !reserved.nodes.contains_key(uid))
        {
            self.departures.last_release = Some(self.clock.now());
        }
        self.departures
            .lost_nodes
            .retain(|lost| !reserved.nodes.contains_key(&lost.uid));
        if reserved != self.reserved {
            self.reserved_times
                .keep_only(reserved.times(), self.clock.now());
            self.reserved = reserved;
            self.changes.guard();
        }
    }

    pub(super) fn apply_node(&mut self, mut event: Event<Node>) {
        match &mut event {
            Event::Init => self.cordons.forget_nodes(),
            Event::Apply(node) => self.node_labels.share(&mut node.metadata.labels),
            Event::Confirmed(_) => self.node_labels.forget_unused(),
            Event::Delete(_) | Event::Interrupted => {}
        }
        let change = self.nodes.apply(event);
        if self.install.guard_drains {
            self.note_node_change(&change);
        }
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
                &node.metadata.annotations.ignore_until,
            )
        }) {
            self.changes.guard();
            self.changes.all_pdbs();
        }

        if let Some(node) = change
            .new
            .as_ref()
            .filter(|_| change.alters(|node| &node.spec) && self.guard_pods.hold(name))
        {
            self.departures
                .taints
                .insert(node.metadata.uid.clone(), self.clock.now());
        }
        if change.alters(Node::boot_id) {
            self.changes.guard();
        }

        let cordon = change.new.as_ref().filter(|node| node.spec.unschedulable);
        if self
            .cordons
            .note_node(name, cordon.map(|node| &*node.metadata.resource_version))
            && self.install.links()
        {
            self.changes.links();
        }
    }

    pub(super) fn apply_pod(&mut self, event: Event<Pod>) {
        self.pods.freshness.observe(&event);
        self.changes.has_news |=
            self.replicas
                .apply(&event, &self.install.namespace, self.pods.freshness.holds());
        let now = self.clock.now();
        if let Event::Apply(pod) | Event::Delete(pod) = &event {
            let version = &pod.metadata.resource_version;
            if compare_versions(version, &self.pods_version) != Some(Ordering::Less) {
                self.pods_version.clone_from(version);
            }
        }
        if let Event::Delete(pod) = &event {
            self.note_departure(pod, now);
        }
        if self.install.guard_drains && self.guard_pods.apply(&event, &self.install.namespace, now)
        {
            self.changes.guard();
        }
        match event {
            Event::Init => {
                self.departures.listed_at = Some(now);
                self.pods_version.clear();
                self.pods.reset();
            }
            Event::Apply(pod) if self.install.links() && self.pods.freshness.holds() => {
                self.put_and_hold(pod);
            }
            Event::Apply(pod) => self.pods.put(pod, &mut self.changes),
            Event::Delete(Pod { metadata, .. }) => {
                self.pods
                    .remove(&metadata.namespace, &metadata.name, &mut self.changes);
            }
            Event::Confirmed(_) => {
                self.cordons.expire_holds();
                self.departures.expire(now);
            }
            Event::Interrupted => {}
        }
    }

    fn note_departure(&mut self, pod: &Pod, now: Timestamp) {
        let Some(name) = pod.spec.node() else {
            return;
        };
        if let Some(owner) = owner_references::daemonset(&pod.metadata.owner_references) {
            self.departures.pods.insert(
                (
                    name.into(),
                    format!("{}/{}", pod.metadata.namespace, owner.name),
                ),
                now,
            );
        }
        if let Some(node) = self.nodes.get("", name)
            && self
                .guard_pods
                .on(name)
                .any(|guard_pod| guard_pod.holds_its_node() && *guard_pod.uid == pod.metadata.uid)
        {
            self.departures
                .guard_pods
                .insert(node.metadata.uid.clone(), now);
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
        if was_linked == Some(true)
            && let Some(node) = &node
        {
            self.cordons
                .note_linked_until(node, &pod.metadata.resource_version);
        }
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
