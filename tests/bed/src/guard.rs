//! Drains, and what the drain guard keeps in a cluster.

use std::{
    collections::{BTreeSet, HashMap},
    thread,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    Cluster, Json, Scene,
    client::Answer,
    decided, eventually,
    objects::{self, merged},
    process::{Outcome, Process},
};

pub const PODS: &str = "/api/v1/namespaces/daemonset-scale/pods";
pub const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/daemonset-scale/configmaps";

/// The metadata that asks for the guard.
pub fn annotated() -> Value {
    annotation("guard-drains", "true")
}

/// The metadata with one of our annotations, named without its prefix.
pub fn annotation(name: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"annotations": {format!("daemonset-scale.io/{name}"): value.into()}}})
}

pub const ZONE: &str = "topology.kubernetes.io/zone";

/// The metadata of a node in this zone.
pub fn in_zone(zone: &str) -> Value {
    json!({"metadata": {"labels": {ZONE: zone}}})
}

/// A DaemonSet that tolerates everything, as most CNI, CSI and log agents do.
pub fn tolerant() -> Value {
    json!({"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}})
}

/// The names of the nodes in one version of the guard's ConfigMap.
pub fn reserved_in(config_map: &Value) -> Vec<String> {
    let stored: Value =
        serde_json::from_str(config_map["data"]["reservations"].text()).unwrap_or_default();
    stored["nodes"]
        .as_object()
        .into_iter()
        .flat_map(|nodes| {
            nodes
                .iter()
                .map(|(key, node)| node["name"].as_str().unwrap_or(key).to_owned())
        })
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

impl Cluster {
    pub fn guard_pods(&self) -> Vec<Value> {
        self.admin
            .list("/api/v1/pods?labelSelector=app.kubernetes.io/name=daemonset-scale-guard")
    }

    /// Those that a drain of this node would find.
    pub fn guard_pods_on(&self, node: &str) -> Vec<Value> {
        let mut pods = self.guard_pods();
        pods.retain(|pod| pod["spec"]["nodeName"] == node);
        pods
    }

    pub fn guard_pod(&self, node: &str) -> Option<Value> {
        Some(
            self.admin
                .fetch(&format!("{PODS}/daemonset-scale-guard-{node}")),
        )
        .filter(|answer| answer.code == 200)
        .map(|answer| answer.body)
    }

    pub fn reserved(&self) -> Vec<String> {
        reserved_in(
            &self
                .admin
                .get(&format!("{CONFIG_MAPS}/daemonset-scale-guard")),
        )
    }

    #[track_caller]
    pub fn await_guard_pods(&self, count: usize) {
        eventually("running guard pods", vec![true; count], || {
            Vec::from_iter(self.guard_pods().iter().map(objects::is_healthy))
        });
    }

    pub fn drain(&self, node: &str, seconds: u64) -> Outcome {
        self.kubectl(&format!(
            "drain {node} --ignore-daemonsets --timeout={seconds}s"
        ))
    }

    pub fn evict_guard_pod(&self, node: &str, query: &str) -> Answer {
        decided(|| self.try_to_evict_guard_pod(node, query))
    }

    /// The answer may be a doubt.
    pub fn try_to_evict_guard_pod(&self, node: &str, query: &str) -> Answer {
        let name = format!("daemonset-scale-guard-{node}");
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        self.admin.call(
            "POST",
            &format!("{PODS}/{name}/eviction?{query}"),
            &eviction,
        )
    }
}

impl Scene {
    /// The DaemonSet "agent" on that many nodes, under a guarded PDB "agent".
    #[track_caller]
    pub fn guarded_agent(&self, pods: usize, limit: Value) {
        self.daemonset("agent", pods, json!({}));
        self.guard("agent", limit, annotated());
        self.await_guard_pods(pods);
    }

    /// Makes a PDB with this metadata, and waits until its evictions are checked.
    #[track_caller]
    pub fn guard(&self, name: &str, limit: Value, metadata: Value) {
        self.create(
            "poddisruptionbudgets",
            &merged(objects::budget(name, limit), metadata),
        );
        eventually("the mark and the status", true, || {
            let pdb = self.get(&format!("poddisruptionbudgets/{name}"));
            pdb["metadata"]["annotations"]["daemonset-scale.io/nudged-at"].is_string()
                && self.numbers(name).is_some()
        });
    }

    /// Asks to drain the node, which must be refused, until the refusal has these words. Returns all of it.
    #[track_caller]
    pub fn await_refusal(&self, node: &str, words: &str) -> String {
        crate::wait_for(&format!("a refusal with {words:?}"), || {
            let answer = self.ask_to_drain(node);
            assert_eq!(answer.code, 429, "{node} was not held: {answer:?}");
            let message = answer.message().to_owned();
            if message.contains(words) {
                Ok(message)
            } else {
                Err(message)
            }
        })
    }

    /// Waits until a drain of the node would be refused with these words, and reserves nothing meanwhile.
    #[track_caller]
    pub fn await_closed(&self, node: &str, words: &str) {
        crate::wait_for(&format!("{node} to be refused with {words:?}"), || {
            let answer = self.evict_guard_pod(node, "dryRun=All");
            answer.message().contains(words).then_some(()).ok_or(answer)
        });
    }

    /// A change of a node counts only once every replica has it.
    pub fn await_caches(&self) {
        let now = Timestamp::now().as_second() as f64;
        for replica in self.replicas() {
            for resource in ["pods", "nodes"] {
                let series = format!("cache_confirmed_timestamp_seconds{{resource={resource:?}");
                eventually("a replica's cache", true, || {
                    replica.try_metric(&series).is_some_and(|at| at > now)
                });
            }
        }
    }

    /// Waits until kube-apiserver asks the server about this DaemonSet's rollout.
    #[track_caller]
    pub fn await_guarded_rollout(&self, daemonset: &str) {
        let key = format!("{}/{daemonset}\\\"", self.namespace);
        eventually("the DaemonSet in the webhook", true, || {
            self.admin.get(crate::GUARD_WEBHOOK)["webhooks"]
                .to_string()
                .contains(&key)
        });
    }

    /// Changes the pod template.
    pub fn start_rollout(&self, daemonset: &str) {
        let annotations = json!({"revision": fastrand::u64(..).to_string()});
        self.merge(
            &format!("daemonsets/{daemonset}"),
            json!({"spec": {"template": {"metadata": {"annotations": annotations}}}}),
        );
    }

    pub fn merge_node(&self, node: &str, patch: Value) -> Value {
        self.admin.merge(&format!("/api/v1/nodes/{node}"), &patch)
    }

    /// Drains the nodes all at once. Whenever `refusals` shows that every unfinished drain is waiting, the drained nodes
    /// are rebooted and uncordoned. Returns the nodes that were out together each time, and what the drains printed.
    pub fn drain_together(
        &self,
        nodes: &[&str],
        mut refusals: impl FnMut() -> f64,
    ) -> (Vec<Vec<String>>, String) {
        thread::scope(|scope| {
            let mut drains = Vec::from_iter(
                nodes
                    .iter()
                    .map(|node| (*node, scope.spawn(|| self.drain(node, 170)))),
            );
            let (mut waves, mut printed) = (Vec::new(), String::new());
            while !drains.is_empty() {
                let mut out = Vec::new();
                let mut refusals_then = None;
                let started = Instant::now();
                while !drains.is_empty()
                    && refusals_then.is_none_or(|then| refusals() < then + drains.len() as f64)
                {
                    assert!(started.elapsed().as_secs() < 180, "no drain finishes");
                    for (node, drain) in drains.extract_if(.., |(_, drain)| drain.is_finished()) {
                        let outcome = drain.join().expect("kubectl");
                        printed += &outcome.stderr;
                        assert!(outcome.success().contains("drained"));
                        out.push(node.to_owned());
                        refusals_then = Some(refusals());
                    }
                    thread::sleep(Duration::from_millis(100));
                }
                // A drain that was admitted has yet to exit.
                let reserved = reserved_in(
                    &self
                        .admin
                        .fetch(&format!("{CONFIG_MAPS}/daemonset-scale-guard"))
                        .body,
                );
                for (node, drain) in
                    drains.extract_if(.., |(node, _)| reserved.iter().any(|name| name == node))
                {
                    assert!(drain.join().expect("kubectl").success().contains("drained"));
                    out.push(node.to_owned());
                }
                for node in out.iter() {
                    self.reboot_and_uncordon(node);
                }
                waves.push(out);
            }
            (waves, printed)
        })
    }

    /// Starts `daemonset-scale reserve` with these arguments. The log "reserve-NODE" has what it prints.
    pub fn start_to_reserve(&self, node: &str, arguments: &str) -> Process {
        let log = self.log_path(&format!("reserve-{node}"));
        std::fs::write(&log, "").expect("a log file");
        Process::spawn(
            self.command(&self.options.binary)
                .args(["reserve", node])
                .args(arguments.split_whitespace()),
            &log,
        )
    }

    pub fn is_cordoned(&self, node: &str) -> bool {
        self.admin.get(&format!("/api/v1/nodes/{node}"))["spec"]["unschedulable"] == true
    }

    /// How many evictions the guard has refused for want of room.
    pub fn guard_refusals(&self) -> f64 {
        self.metric(r#"guard_decisions_total{decision="no_room""#)
    }

    /// Cordons a node, and evicts its guard pod.
    pub fn ask_to_drain(&self, node: &str) -> Answer {
        self.set_cordoned(node, true);
        self.evict_guard_pod(node, "")
    }

    /// After a reboot, its reservation ends without the 15 s that an uncordon alone takes.
    pub fn reboot_and_uncordon(&self, node: &str) {
        self.reboot(node);
        self.set_cordoned(node, false);
    }

    /// After a fault, waits until kube-apiserver reaches every replica again.
    pub fn await_answer(&self) {
        self.await_install();
        eventually("a call of the webhook that fails", false, || {
            self.try_to_evict_guard_pod("none", "dryRun=All").code == 500
        });
    }

    /// Waits until the guard admits this node's drain.
    #[track_caller]
    pub fn await_admission(&self, node: &str) {
        eventually(&format!("the drain of {node}"), 201, || {
            self.ask_to_drain(node).code
        });
    }

    /// The reasons of our Events about a node that exists.
    pub fn node_events(&self, node: &str) -> Vec<String> {
        let node = self.admin.get(&format!("/api/v1/nodes/{node}"));
        let events = self.admin.list(&format!(
            "/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid={}",
            node.uid()
        ));
        let mut reasons =
            Vec::from_iter(events.iter().map(|event| event["reason"].text().to_owned()));
        reasons.sort();
        reasons
    }
}

/// Takes every state of our namespace's pods, and the running guard pods before those.
pub fn assert_always_held(before: Vec<Value>, states: Vec<Value>, nodes: &[&str]) {
    let mut pods: HashMap<_, _> = before
        .into_iter()
        .map(|pod| (pod.uid().to_owned(), pod))
        .collect();
    assert!(!states.is_empty());
    for state in states {
        pods.insert(state.uid().into(), state);
        for node in nodes {
            let holds = |pod: &Value| {
                pod["spec"]["nodeName"] == *node
                    && pod["metadata"]["deletionTimestamp"].is_null()
                    && pod["status"]["phase"] != "Succeeded"
            };
            assert!(pods.values().any(holds), "{node} was open");
        }
    }
}
