//! Drains, and what the drain guard keeps in a cluster.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    Cluster, Json, Scene,
    client::Answer,
    eventually,
    objects::{self, merged},
    process::Outcome,
};

pub const PODS: &str = "/api/v1/namespaces/daemonset-scale/pods";
pub const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/daemonset-scale/configmaps";

/// The metadata that asks for the guard.
pub fn annotated() -> Value {
    json!({"metadata": {"annotations": {"daemonset-scale.io/guard-drains": "true"}}})
}

/// A DaemonSet that tolerates everything, as most CNI, CSI and log agents do.
pub fn tolerant() -> Value {
    json!({"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}})
}

/// The nodes in one version of the guard's ConfigMap.
pub fn reserved_in(config_map: &Value) -> Vec<String> {
    let stored: Value =
        serde_json::from_str(config_map["data"]["reservations"].text()).unwrap_or_default();
    stored["nodes"]
        .as_object()
        .into_iter()
        .flat_map(|nodes| nodes.keys().cloned())
        .collect()
}

impl Cluster {
    pub fn guard_pods(&self) -> Vec<Value> {
        self.admin
            .list("/api/v1/pods?labelSelector=app.kubernetes.io/name=daemonset-scale-guard")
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
    /// The tolerant DaemonSet "agent" on that many nodes, under a guarded PDB "agent".
    #[track_caller]
    pub fn guarded_agent(&self, pods: usize, limit: Value) {
        self.daemonset("agent", pods, tolerant());
        self.create(
            "poddisruptionbudgets",
            &merged(objects::budget("agent", limit), annotated()),
        );
        self.await_guard_pods(pods);
    }

    /// Drains the nodes all at once. Whenever `refusals` shows that every unfinished drain is waiting, the drained nodes
    /// are uncordoned. Returns the nodes that were out together each time, and what the drains printed.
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
                for node in out.iter() {
                    self.set_cordoned(node, false);
                }
                waves.push(out);
            }
            (waves, printed)
        })
    }

    /// How many evictions the guard has refused for want of room.
    pub fn guard_refusals(&self) -> f64 {
        self.metric(r#"guard_decisions_total{decision="no_room""#)
    }

    /// Cordons a node, and evicts its guard pod as soon as the guard is not in doubt.
    pub fn ask_to_drain(&self, node: &str) -> Answer {
        self.set_cordoned(node, true);
        self.decided_eviction(node, "")
    }

    pub fn decided_eviction(&self, node: &str, query: &str) -> Answer {
        crate::wait_for("a decision", || {
            let answer = self.evict_guard_pod(node, query);
            if answer.code == 500 || answer.message().contains("cannot decide") {
                Err(answer)
            } else {
                Ok(answer)
            }
        })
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
