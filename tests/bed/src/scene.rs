//! A namespace and worker nodes on a cluster, with the steps that scenarios share.

use std::{
    collections::BTreeSet,
    ops::Deref,
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};

use crate::{
    API, Cluster, Json, Lease, RUNTIME,
    client::{Answer, MERGE},
    decided, eventually, kubelet,
    objects::{self, is_failed, is_healthy, is_linked, merged},
};

static SCENES: AtomicUsize = AtomicUsize::new(0);

pub struct Scene {
    cluster: Lease,
    pub namespace: String,
    nodes_made: AtomicUsize,
}

const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";

pub struct Refusal<'a> {
    scene: &'a Scene,
    name: String,
}

impl Drop for Refusal<'_> {
    fn drop(&mut self) {
        for collection in [BINDINGS, POLICIES] {
            self.scene.admin.call(
                "DELETE",
                &format!("{collection}/{}", self.name),
                &Value::Null,
            );
        }
    }
}

impl Deref for Scene {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Scene {
    pub fn new(cluster: Lease, nodes: usize) -> Self {
        Self::named(
            cluster,
            &format!("scene-{}", SCENES.fetch_add(1, Ordering::Relaxed)),
            nodes,
        )
    }

    pub fn named(cluster: Lease, namespace: &str, nodes: usize) -> Self {
        let scene = Self {
            cluster,
            namespace: namespace.into(),
            nodes_made: AtomicUsize::new(0),
        };
        scene.admin.create(
            "/api/v1/namespaces",
            &json!({"metadata": {"name": namespace}}),
        );
        eventually("the default ServiceAccount", 200, || {
            scene
                .admin
                .fetch(&scene.path("serviceaccounts/default"))
                .code
        });
        for _ in 0..nodes {
            scene.add_node(json!({}));
        }
        scene
    }

    /// The URL of a collection or object in this namespace, from "pods" or "daemonsets/agent".
    pub fn path(&self, what: &str) -> String {
        let group = match what.split(['/', '?']).next().unwrap_or_default() {
            "daemonsets" | "deployments" | "replicasets" | "statefulsets" => "apis/apps",
            "poddisruptionbudgets" => "apis/policy",
            "jobs" => "apis/batch",
            "roles" | "rolebindings" => "apis/rbac.authorization.k8s.io",
            "widgets" => "apis/example.com",
            _ => "api",
        };
        format!("/{group}/v1/namespaces/{}/{what}", self.namespace)
    }

    /// The same in our API.
    pub fn view(&self, what: &str) -> String {
        format!("{API}/namespaces/{}/{what}", self.namespace)
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.admin.get(&self.path(what))
    }

    #[track_caller]
    pub fn create(&self, resource: &str, object: &Value) -> Value {
        self.admin.create(&self.path(resource), object)
    }

    #[track_caller]
    pub fn merge(&self, what: &str, patch: Value) -> Value {
        self.admin.merge(&self.path(what), &patch)
    }

    #[track_caller]
    pub fn delete(&self, what: &str) {
        self.admin.delete(&self.path(what));
    }

    /// Nodes are named worker-0, worker-1 and so on.
    pub fn add_node(&self, extra: Value) -> String {
        let name = format!("worker-{}", self.nodes_made.fetch_add(1, Ordering::Relaxed));
        self.register(&merged(objects::node(&name, "worker"), extra));
        name
    }

    /// With its pods, for which the pod garbage collector would take a minute.
    pub fn remove_node(&self, name: &str) {
        self.admin.delete(&format!("/api/v1/nodes/{name}"));
        self.admin
            .delete(&self.path(&format!("pods?fieldSelector=spec.nodeName={name}")));
    }

    pub fn set_cordoned(&self, node: &str, is_cordoned: bool) {
        self.admin.merge(
            &format!("/api/v1/nodes/{node}"),
            &json!({"spec": {"unschedulable": is_cordoned}}),
        );
    }

    /// Silences a node's kubelet, as a power cut does before Kubernetes notices.
    pub fn power_off(&self, node: &str) {
        self.kubelets.silent.lock().unwrap().insert(node.into());
    }

    pub fn power_on(&self, node: &str) {
        self.kubelets.silent.lock().unwrap().remove(node);
        for pod in self
            .admin
            .list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"))
        {
            self.kubelets.observe("MODIFIED", pod);
        }
    }

    /// The node reports a new boot, and then each of its pods here as starting again.
    pub fn reboot(&self, node: &str) {
        self.admin.merge(
            &format!("/api/v1/nodes/{node}/status"),
            &json!({"status": objects::boot()}),
        );
        for pod in self.pods_on(node).iter().filter(|pod| is_healthy(pod)) {
            self.set_ready(pod, false);
            self.set_ready(pod, true);
        }
    }

    /// What the node lifecycle controller does when a node stops reporting.
    pub fn kill_node(&self, node: &str) {
        let taint = |effect| json!({"key": "node.kubernetes.io/unreachable", "effect": effect});
        self.set_taints(node, json!([taint("NoSchedule"), taint("NoExecute")]));
        for pod in self.pods_on(node).iter() {
            self.set_ready(pod, false);
        }
    }

    pub fn pods_on(&self, node: &str) -> Vec<Value> {
        self.admin
            .list(&self.path(&format!("pods?fieldSelector=spec.nodeName={node}")))
    }

    /// Waits until the node has just one pod in this namespace, which has started, and returns that.
    #[track_caller]
    pub fn only_pod_on(&self, node: &str) -> Value {
        crate::wait_for(&format!("one started pod on {node}"), || {
            match self.pods_on(node).as_slice() {
                [pod]
                    if pod["status"]["phase"] == "Running"
                        && pod["metadata"]["deletionTimestamp"].is_null() =>
                {
                    Ok(pod.clone())
                }
                pods => Err(pods.len()),
            }
        })
    }

    pub fn set_taints(&self, node: &str, taints: Value) {
        self.admin.merge(
            &format!("/api/v1/nodes/{node}"),
            &json!({"spec": {"taints": taints}}),
        );
    }

    /// Takes a node out of the DaemonSet's own count, or puts it back, without touching its pod.
    pub fn set_tainted(&self, node: &str, is_tainted: bool, daemonset: &str) {
        let before = self.resync(daemonset)["desiredNumberScheduled"].int();
        self.set_taints(
            node,
            json!(is_tainted.then(|| [json!({"key": "example.com/busy", "effect": "NoSchedule"})])),
        );
        eventually("the old count", false, || {
            self.resync(daemonset)["desiredNumberScheduled"].int() == before
        });
    }

    /// A floor changes the count with no event of a pod or a node, so only a nudge brings it to the PDB.
    pub fn set_floor(&self, daemonset: &str, floor: impl ToString) {
        let annotations = json!({"daemonset-scale.io/min-replicas": floor.to_string()});
        self.merge(
            &format!("daemonsets/{daemonset}"),
            json!({"metadata": {"annotations": annotations}}),
        );
    }

    /// Makes the DaemonSet controller sync, which a taint alone does not, and returns the status so far.
    /// A sync can overtake a change of a node, so repeat it until the status shows that change.
    pub fn resync(&self, daemonset: &str) -> Value {
        let patch = json!({"metadata": {"annotations": {"resync": fastrand::u64(..).to_string()}}});
        self.merge(&format!("daemonsets/{daemonset}"), patch)["status"].take()
    }

    /// Creates a DaemonSet, and waits for that many healthy pods.
    #[track_caller]
    pub fn daemonset(&self, name: &str, pods: usize, extra: Value) {
        self.create("daemonsets", &merged(objects::workload(name), extra));
        self.await_pods(name, pods);
    }

    pub fn budget(&self, name: &str, spec: Value) {
        self.create("poddisruptionbudgets", &objects::budget(name, spec));
    }

    /// The DaemonSet "agent" on that many nodes, under a working budget "agent" with `maxUnavailable: 1`.
    #[track_caller]
    pub fn budgeted_agent(&self, pods: usize) {
        self.daemonset("agent", pods, json!({}));
        self.budget("agent", json!({"maxUnavailable": 1}));
        self.await_agent(pods);
    }

    /// Waits until the budget "agent" is right for that many healthy pods.
    #[track_caller]
    pub fn await_agent(&self, pods: usize) {
        self.await_pods("agent", pods);
        eventually("linked pods", pods, || self.linked("agent"));
        let pods = pods.try_into().expect("a small number");
        self.await_numbers("agent", [pods, pods, pods - 1, 1]);
    }

    pub fn pods(&self, app: &str) -> Vec<Value> {
        self.admin
            .list(&self.path(&format!("pods?labelSelector=app={app}")))
    }

    /// The uids of the pods that are not being deleted.
    pub fn uids(&self, app: &str) -> BTreeSet<String> {
        let pods = self.pods(app);
        pods.iter()
            .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
            .map(|pod| pod.uid().into())
            .collect()
    }

    pub fn linked(&self, app: &str) -> usize {
        self.pods(app).iter().filter(|pod| is_linked(pod)).count()
    }

    #[track_caller]
    pub fn await_pods(&self, app: &str, count: usize) {
        eventually(
            &format!("the health of {app}'s pods"),
            vec![true; count],
            || self.pods(app).iter().map(is_healthy).collect::<Vec<_>>(),
        );
    }

    /// Expected, healthy, desired and allowed. `None` while it is `SyncFailed` or not yet computed.
    pub fn numbers(&self, budget: &str) -> Option<[i64; 4]> {
        let budget = self.get(&format!("poddisruptionbudgets/{budget}"));
        let is_current = !is_failed(&budget)
            && budget["status"]["observedGeneration"] == budget["metadata"]["generation"];
        is_current.then(|| objects::numbers(&budget))
    }

    #[track_caller]
    pub fn await_numbers(&self, budget: &str, numbers: [i64; 4]) {
        eventually(&format!("budget {budget}"), Some(numbers), || {
            self.numbers(budget)
        });
    }

    /// Waits for `SyncFailed`, and returns its message.
    #[track_caller]
    pub fn await_failure(&self, budget: &str) -> String {
        crate::wait_for("SyncFailed", || {
            let budget = self.get(&format!("poddisruptionbudgets/{budget}"));
            is_failed(&budget)
                .then(|| {
                    budget.condition("DisruptionAllowed")["message"]
                        .text()
                        .into()
                })
                .ok_or(budget)
        })
    }

    pub fn evict(&self, pod: &Value) -> u16 {
        self.eviction(pod, "").code
    }

    pub fn eviction(&self, pod: &Value, query: &str) -> Answer {
        decided(|| self.try_eviction(pod, query))
    }

    /// The answer may be a doubt.
    pub fn try_eviction(&self, pod: &Value, query: &str) -> Answer {
        let options = json!({"preconditions": {"uid": pod.uid()}});
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}, "deleteOptions": options});
        self.admin.call(
            "POST",
            &format!("{}/eviction?{query}", objects::pod_path(pod)),
            &eviction,
        )
    }

    pub fn set_ready(&self, pod: &Value, is_ready: bool) {
        RUNTIME.block_on(kubelet::report(&self.admin, pod, "Running", is_ready));
    }

    /// From now on, new pods start but do not turn Ready.
    pub fn hold_new_pods(&self) {
        self.kubelets
            .held
            .lock()
            .unwrap()
            .insert(self.namespace.clone());
    }

    /// Ends the hold, and makes every started pod Ready.
    pub fn release_pods(&self) {
        self.kubelets.held.lock().unwrap().remove(&self.namespace);
        let bound = || {
            self.admin
                .list(&self.path("pods?fieldSelector=spec.nodeName!="))
        };
        eventually("pods that are starting", 0, || {
            bound()
                .iter()
                .filter(|pod| pod["status"]["phase"] == "Pending")
                .count()
        });
        for pod in bound().iter().filter(|pod| !is_healthy(pod)) {
            self.set_ready(pod, true);
        }
    }

    /// Applies a manifest that brings its own namespace, and makes that the scene's.
    pub fn enter(&mut self, file: &str, namespace: &str) {
        self.kubectl(&format!("apply -f {file}")).success();
        self.namespace = namespace.into();
    }

    /// Makes admission refuse updates in this namespace for which `condition` holds, until the result is dropped.
    pub fn refuse_updates(
        &self,
        resources: &[&str],
        condition: &str,
        message: &str,
    ) -> Refusal<'_> {
        let name = format!("refusal-{}", fastrand::u32(..));
        let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "resources": resources, "operations": ["UPDATE"]});
        let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": self.namespace}});
        let marker = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["serviceaccounts"], "operations": ["UPDATE"]});
        let spec = json!({
            "matchConstraints": {"namespaceSelector": selector, "resourceRules": [rule, marker]},
            "validations": [{"expression": format!("request.kind.kind == 'ServiceAccount' ? !('{name}' in object.metadata.?labels.orValue({{}})) : !({condition})"), "message": message}],
        });
        self.admin
            .create(POLICIES, &json!({"metadata": {"name": name}, "spec": spec}));
        let binding = json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
        self.admin.create(BINDINGS, &binding);
        eventually("the policy", true, || {
            let probe = self.path("serviceaccounts/default?dryRun=All");
            self.admin
                .patch(
                    &probe,
                    MERGE,
                    &json!({"metadata": {"labels": {&name: "probe"}}}),
                )
                .message()
                .contains(&name)
        });
        Refusal { scene: self, name }
    }

    /// Our writes in this namespace to one resource, by the audit log.
    pub fn our_writes(&self, resource: &str) -> usize {
        self.audit()
            .iter()
            .filter(|call| {
                call.is_our_write() && call.resource == resource && call.namespace == self.namespace
            })
            .count()
    }

    /// Our Events with this reason.
    pub fn events(&self, reason: &str) -> Vec<Value> {
        self.admin.list(&self.path(&format!(
            "events?fieldSelector=reason={reason},source=daemonset-scale"
        )))
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if self.cluster.pool.is_some() && !std::thread::panicking() {
            self.end_faults();
            // The namespace controller waits for some seconds first, and the next scene should not.
            for resource in [
                "poddisruptionbudgets",
                "daemonsets",
                "deployments",
                "replicasets",
                "statefulsets",
                "jobs",
            ] {
                self.delete(resource);
            }
            eventually("pods left", 0, || {
                self.admin
                    .call("DELETE", &self.path("pods"), &Value::Null)
                    .body["items"]
                    .items()
                    .len()
            });
            self.admin
                .delete("/api/v1/nodes?labelSelector=pool!=system");
            self.kubelets.held.lock().unwrap().clear();
            self.admin.call(
                "DELETE",
                &format!("/api/v1/namespaces/{}", self.namespace),
                &Value::Null,
            );
        }
    }
}
