//! Caches that are fed by hand, for unit tests of what reads them.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};
use tokio::time::Instant;

use super::{Caches, Settings, Snapshot};
use crate::{
    client::watcher::Event,
    domain::{
        coverage::Cluster,
        guard, owner_references,
        reservations::{self, Reservations},
        rules::Rules,
    },
    model::{ConfigMap, Pod},
    names,
};

/// Everything is in the namespace "n". A DaemonSet's name is also its uid, its pods' label and its PDB's name.
pub struct Fixture(Caches);

impl Fixture {
    pub fn new(rules: Rules) -> Self {
        let mut caches = Caches::new(Settings {
            rules,
            watches_pods: true,
            watches_nodes: true,
            watches_guard: true,
            namespace: "own".into(),
        });
        caches.apply_api_service(Event::Apply(from_value(json!({})).unwrap()));
        Self(caches)
    }

    /// The guarded DaemonSet "a" on that many nodes.
    pub fn guarded(nodes: usize, floor: Option<i32>) -> Self {
        let mut cluster = Self::new(Rules { guard_drains: true, ..Rules::default() });
        cluster.add("a", nodes, 0);
        (0..nodes).for_each(|at| cluster.cordon(&format!("node-{at}"), false));
        let annotations =
            json!({names::GUARD_ANNOTATION: "true", names::FLOOR_ANNOTATION: floor.map(|it| it.to_string())});
        let daemonset = json!({"metadata": {"namespace": "n", "name": "a", "uid": "a", "annotations": annotations}});
        cluster.0.apply_daemonset(Event::Apply(from_value(daemonset).unwrap()));
        cluster
    }

    pub fn reserve(&mut self, nodes: &[&str]) {
        let mut reserved = Reservations::new();
        for name in nodes {
            reservations::reserve(&mut reserved, self.0.nodes.get("", name).unwrap(), Timestamp::now());
        }
        let data = reservations::write(&reserved).map(|text| (reservations::KEY.to_owned(), text));
        self.0.apply_reservations(Event::Apply(ConfigMap { data: data.into_iter().collect(), ..ConfigMap::default() }));
    }

    pub fn put_guard_pod(&mut self, node: &str, phase: &str) {
        let metadata = json!({"namespace": "own", "name": guard::pod_name(node)});
        let pod = json!({"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": phase}});
        self.0.apply_pod(Event::Apply(from_value(pod).unwrap()));
    }

    pub fn delete_node(&mut self, node: &str) {
        self.0.apply_node(Event::Delete(from_value(json!({"metadata": {"name": node}})).unwrap()));
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot(&self.0)
    }

    /// A DaemonSet under `maxUnavailable: 1`, with a Ready pod "NAME-0" on "node-0", and so on.
    pub fn add(&mut self, name: &str, pods: usize, linked: usize) {
        let metadata = json!({"namespace": "n", "name": name, "uid": name});
        let daemonset = json!({"metadata": metadata, "status": {"desiredNumberScheduled": pods}});
        self.0.apply_daemonset(Event::Apply(from_value(daemonset).unwrap()));
        self.set_status(name, json!({}));
        let later = Instant::now() + std::time::Duration::from_secs(60);
        for listing in self.0.pods.begin_lists(later).0 {
            self.0.pods.end_list(&listing, true, Instant::now(), &mut self.0.changes);
        }
        (0..pods).for_each(|at| self.put_pod(name, at, at < linked, true));
    }

    pub fn set_status(&mut self, name: &str, status: Value) {
        let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": name}}});
        let metadata = json!({"namespace": "n", "name": name, "uid": name, "resourceVersion": "5"});
        self.0.apply_pdb(Event::Apply(
            from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap(),
        ));
    }

    pub fn put_pod(&mut self, daemonset: &str, at: usize, is_linked: bool, is_ready: bool) {
        let name = format!("{daemonset}-{at}");
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": daemonset, "uid": daemonset, "controller": true});
        let mut pod: Pod = from_value(json!({
            "metadata": {"namespace": "n", "name": name, "uid": name, "labels": {"app": daemonset}, "ownerReferences": [owner]},
            "spec": {"nodeName": format!("node-{at}")},
            "status": {"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]},
        }))
        .unwrap();
        if is_linked {
            pod.metadata.owner_references = owner_references::linked(&pod.metadata.owner_references);
        }
        self.0.apply_pod(Event::Apply(pod));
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

    /// From now on, pod events come from the watch and not from its first list.
    pub fn start_watching(&mut self) {
        self.0.apply_pod(Event::Confirmed(Instant::now()));
    }

    pub fn cordon(&mut self, node: &str, unschedulable: bool) {
        let node = json!({"metadata": {"name": node}, "spec": {"unschedulable": unschedulable}});
        self.0.apply_node(Event::Apply(from_value(node).unwrap()));
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_list_of_pdbs_only_a_newer_view_of_the_pods_is_trusted() {
    let mut caches = Caches::new(Settings { watches_pods: true, ..Settings::default() });
    let start = Instant::now();
    caches.apply_api_service(Event::Confirmed(start));
    caches.apply_daemonset(Event::Confirmed(start));
    caches.apply_pod(Event::Confirmed(start));
    tokio::time::advance(std::time::Duration::from_secs(1)).await;
    caches.apply_pdb(Event::Init);
    caches.apply_pdb(Event::Confirmed(start));
    assert!(caches.snapshot().is_none());
    caches.apply_pod(Event::Confirmed(Instant::now()));
    assert!(caches.snapshot().is_some());
    tokio::time::advance(crate::timings::STALENESS_BOUND).await;
    assert!(caches.snapshot().is_none());
}

#[test]
fn a_node_still_counts_just_after_its_linked_pod_is_deleted_or_released() {
    let pod =
        || from_value(json!({"metadata": {"namespace": "n", "name": "a-1"}, "spec": {"nodeName": "node-1"}})).unwrap();
    for (is_linked, event, replicas) in
        [(true, Event::Delete(pod()), 2), (true, Event::Apply(pod()), 2), (false, Event::Delete(pod()), 1)]
    {
        let mut cluster = Fixture::new(Rules::default());
        cluster.0.settings.rules.count_misscheduled = true;
        cluster.add("a", 1, 1);
        cluster.cordon("node-0", false);
        cluster.put_pod("a", 1, is_linked, true);
        cluster.0.apply_pod(event);
        assert_eq!(cluster.snapshot().replicas(cluster.0.daemonsets.get("n", "a").unwrap()), replicas);
    }
}
