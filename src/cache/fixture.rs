//! Caches that are fed by hand, for unit tests of what reads them.

use k8s_openapi::{DeepMerge, jiff::Timestamp};
use serde_json::{Value, from_value, json};
use tokio::time::Instant;

use super::{Caches, Snapshot, guard_pods::Slot};
use crate::{
    clock::Clock,
    k8s::{
        client::watcher::Event,
        objects::{ConfigMap, OwnerReference, Pod},
    },
    names,
    pdb::{
        coverage::count,
        install::Install,
        node_state::NodeState,
        owner_references,
        reservations::{NodeAtReservation, Reservations},
        stored::{self, Claim},
    },
};

/// Everything is in the namespace "n". A DaemonSet's name is also its uid, its pods' label and its PDB's name.
pub struct Fixture(Caches);

fn owner(daemonset: &str) -> OwnerReference {
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": daemonset, "uid": daemonset, "controller": true});
    from_value(owner).unwrap()
}

impl Fixture {
    pub fn new(install: Install) -> Self {
        let mut caches = Caches::new(
            Install {
                namespace: "own".into(),
                ..install
            },
            Default::default(),
        );
        caches.apply_api_service(Event::Apply(from_value(json!({})).unwrap()));
        Self(caches)
    }

    /// The guarded DaemonSet "a" on that many nodes.
    pub fn guarded(nodes: usize, floor: Option<i32>) -> Self {
        let mut cluster = Self::new(Install::default());
        cluster.add("a", nodes, 0);
        let annotations = json!({names::GUARD_ANNOTATION: "true", names::FLOOR_ANNOTATION: floor.map(|floor| floor.to_string())});
        cluster.put_daemonset("a", annotations, nodes.try_into().unwrap());
        cluster
    }

    /// As if each had been counted by the DaemonSet "a", beside all nodes that exist.
    pub fn reserve(&mut self, nodes: &[&str]) {
        let mut reserved = Reservations::default();
        for name in nodes {
            let sizes = [("n/a".into(), count(self.0.nodes.by_name().len()))].into();
            let at = NodeAtReservation {
                sizes,
                ..NodeAtReservation::default()
            };
            reserved.reserve(
                self.0.nodes.get("", name).unwrap(),
                at,
                None,
                Timestamp::now(),
            );
        }
        self.store(&reserved);
    }

    pub fn set_state(&mut self, node: &str, state: NodeState) {
        let mut reserved = self.0.reserved.clone();
        reserved
            .nodes
            .get_mut(&format!("uid-of-{node}"))
            .unwrap()
            .state = state;
        self.store(&reserved);
    }

    pub fn store(&mut self, reserved: &Reservations) {
        let text = reserved.to_text(Claim::Place).unwrap();
        self.0.apply_reservations(Event::Apply(ConfigMap {
            data: [(stored::KEY.into(), text)].into(),
            ..ConfigMap::default()
        }));
        self.0.apply_reservations(Event::Confirmed(Instant::now()));
    }

    /// By an empty one, as a GitOps tool does after its deletion.
    pub fn replace_config_map(&mut self) {
        let empty = from_value(json!({"metadata": {"uid": "new"}})).unwrap();
        self.0.apply_reservations(Event::Apply(empty));
    }

    pub fn annotate_pdb(&mut self, name: &str, annotations: Value) {
        let mut pdb = (**self.0.pdbs.get("n", name).unwrap()).clone();
        pdb.metadata.annotations = from_value(annotations).unwrap();
        self.0.apply_pdb(Event::Apply(pdb));
    }

    pub fn label_node(&mut self, node: &str, labels: Value) {
        self.put_custom_node(node, json!({"metadata": {"labels": labels}}));
    }

    pub fn put_guard_pod(&mut self, node: &str, phase: &str) {
        self.0
            .apply_pod(Event::Apply(Self::guard_pod(node, Slot::Main, phase)));
    }

    pub fn put_finished_spare(&mut self, node: &str) {
        self.0.apply_pod(Event::Apply(Self::guard_pod(
            node,
            Slot::Spare,
            "Succeeded",
        )));
    }

    pub fn delete_guard_pod(&mut self, node: &str) {
        self.0
            .apply_pod(Event::Delete(Self::guard_pod(node, Slot::Main, "")));
    }

    fn guard_pod(node: &str, slot: Slot, phase: &str) -> Pod {
        let metadata = json!({"namespace": "own", "name": slot.pod_name(node), "uid": format!("uid-of-{}", slot.pod_name(node)), "annotations": {names::CONFIG_MAP_ANNOTATION: ""}});
        let pod =
            json!({"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": phase}});
        from_value(pod).unwrap()
    }

    pub fn put_guard_template(&mut self) {
        let template =
            json!({"metadata": {"namespace": "own", "name": names::GUARD, "generation": 1}});
        self.0
            .apply_daemonset(Event::Apply(from_value(template).unwrap()));
    }

    pub fn delete_pod(&mut self, name: &str) {
        let node = self.0.pods.group_of("n", name).unwrap().pods()[name]
            .node
            .clone();
        let daemonset = name.split('-').next().unwrap();
        self.0.apply_pod(Event::Delete(Self::pod(
            daemonset,
            name,
            json!({"spec": {"nodeName": node}}),
        )));
    }

    pub fn delete_node(&mut self, node: &str) {
        self.0.apply_node(Event::Delete(
            from_value(json!({"metadata": {"name": node}})).unwrap(),
        ));
    }

    /// For what is seen from now on.
    pub fn set_clock(&mut self, time: Timestamp) {
        self.0.clock = Clock::set_to(time);
        self.0.pods.clock = self.0.clock;
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot(&self.0)
    }

    /// A DaemonSet under a marked PDB with `maxUnavailable: 1`, with a Ready pod "NAME-0" on "node-0", and so on.
    pub fn add(&mut self, name: &str, pods: usize, linked: usize) {
        self.put_daemonset(name, json!({}), pods.try_into().unwrap());
        self.set_status(name, json!({}));
        let later = Instant::now() + std::time::Duration::from_secs(60);
        for listing in self.0.pods.begin_lists(later).0 {
            self.0
                .pods
                .end_list(&listing, true, Instant::now(), &mut self.0.changes);
        }
        for at in 0..pods {
            self.cordon(&format!("node-{at}"), false);
            self.put_pod(name, at, at < linked, true);
        }
    }

    pub fn put_daemonset(&mut self, name: &str, annotations: Value, desired: i64) {
        self.put_custom_daemonset(name, json!({"metadata": {"annotations": annotations}, "status": {"desiredNumberScheduled": desired}}));
    }

    pub fn put_custom_daemonset(&mut self, name: &str, changes: Value) {
        let template = json!({"metadata": {"labels": {"app": name}}});
        let mut daemonset = json!({"metadata": {"namespace": "n", "name": name, "uid": name}, "spec": {"template": template}});
        daemonset.merge_from(changes);
        self.0
            .apply_daemonset(Event::Apply(from_value(daemonset).unwrap()));
    }

    pub fn set_status(&mut self, name: &str, status: Value) {
        self.put_pdb(name, json!({"maxUnavailable": 1}), status);
    }

    pub fn put_pdb(&mut self, name: &str, mut spec: Value, status: Value) {
        spec["selector"] = json!({"matchLabels": {"app": name}});
        let annotations = json!({names::NUDGE_ANNOTATION: "once"});
        let metadata = json!({"namespace": "n", "name": name, "uid": name, "resourceVersion": "5", "annotations": annotations});
        let pdb = json!({"metadata": metadata, "spec": spec, "status": status});
        self.0.apply_pdb(Event::Apply(from_value(pdb).unwrap()));
    }

    pub fn unmark(&mut self, name: &str) {
        let mut pdb = (**self.0.pdbs.get("n", name).unwrap()).clone();
        pdb.metadata.annotations = Default::default();
        self.0.apply_pdb(Event::Apply(pdb));
    }

    pub fn put_pod(&mut self, daemonset: &str, at: usize, is_linked: bool, is_ready: bool) {
        let mut changes = json!({
            "spec": {"nodeName": format!("node-{at}")},
            "status": {"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]},
        });
        if is_linked {
            changes["metadata"] =
                json!({"ownerReferences": owner_references::linked(&[owner(daemonset)])});
        }
        self.put_custom_pod(daemonset, &format!("{daemonset}-{at}"), changes);
    }

    pub fn put_custom_pod(&mut self, daemonset: &str, name: &str, changes: Value) {
        self.0
            .apply_pod(Event::Apply(Self::pod(daemonset, name, changes)));
    }

    pub fn pod(daemonset: &str, name: &str, changes: Value) -> Pod {
        let labels = json!({"app": daemonset});
        let mut pod = json!({
            "metadata": {"namespace": "n", "name": name, "uid": name, "labels": labels, "ownerReferences": [owner(daemonset)]},
        });
        pod.merge_from(changes);
        from_value(pod).unwrap()
    }

    /// A Ready pod of another workload, under the DaemonSet's PDB.
    pub fn put_other_pod(&mut self, daemonset: &str, kind: &str, name: &str) {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true});
        let pod = json!({
            "metadata": {"namespace": "n", "name": name, "labels": {"app": daemonset}, "ownerReferences": [owner]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.0.apply_pod(Event::Apply(from_value(pod).unwrap()));
    }

    pub fn begin_to_list_pods(&mut self) {
        self.0.apply_pod(Event::Init);
    }

    /// From now on, pod events come from the watch and not from its first list.
    pub fn start_watching(&mut self) {
        self.0.apply_pod(Event::Confirmed(Instant::now()));
    }

    pub fn cordon(&mut self, node: &str, unschedulable: bool) {
        self.put_node(node, json!({"unschedulable": unschedulable}));
    }

    pub fn put_node(&mut self, node: &str, spec: Value) {
        self.put_custom_node(node, json!({"spec": spec}));
    }

    pub fn put_custom_node(&mut self, name: &str, changes: Value) {
        let mut node = json!({"metadata": {"name": name, "uid": format!("uid-of-{name}")}});
        node.merge_from(changes);
        self.0.apply_node(Event::Apply(from_value(node).unwrap()));
    }

    pub fn delete_pdb(&mut self, name: &str) {
        let pdb = (**self.0.pdbs.get("n", name).unwrap()).clone();
        self.0.apply_pdb(Event::Delete(pdb));
    }

    pub fn unregister(&mut self) {
        self.0
            .apply_api_service(Event::Delete(from_value(json!({})).unwrap()));
    }
}
