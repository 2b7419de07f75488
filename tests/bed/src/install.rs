//! Installing daemonset-scale on a cluster, and getting at its replicas.

use std::sync::{Arc, atomic::Ordering};

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{
    API, API_SERVICE, Cluster, GUARD_WEBHOOK, Json, Replica, VALIDATING_WEBHOOK, WEBHOOK,
    balancer::Routing,
    client::Client,
    eventually,
    guard::{CONFIG_MAPS, PODS},
    pki::Credential,
    tap::Fault,
    wait_for,
};

impl Cluster {
    /// Applies a kustomization, and waits until budgets can use it.
    pub fn install(&self, kustomization: &str) {
        // Validation makes kube-apiserver build its OpenAPI documents, which takes seconds. The chart's tests do it.
        self.kubectl(&format!("apply --validate=false -k {kustomization}"))
            .success();
        self.await_install();
        self.refresh_discovery();
    }

    /// Waits until the Deployment has rolled out and kube-apiserver reaches it.
    pub fn await_install(&self) {
        wait_for("our pods", || {
            let all = self
                .admin
                .fetch("/apis/apps/v1/deployments?fieldSelector=metadata.name=daemonset-scale")
                .body;
            let Value::Object(_) = all else {
                return Err(all.to_string());
            };
            let (deployment, replicas) = (&all["items"][0], self.replicas());
            let (status, wanted) = (&deployment["status"], &deployment["spec"]["replicas"]);
            let is_rolled_out = status["observedGeneration"]
                == deployment["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|count| status[count] == *wanted);
            let is_up = is_rolled_out
                && *wanted == replicas.len()
                && replicas.iter().all(|replica| replica.is_ready());
            is_up.then_some(()).ok_or_else(|| status.to_string())
        });
        eventually("webhooks without a caBundle", 0, || {
            let configurations = [WEBHOOK, VALIDATING_WEBHOOK, GUARD_WEBHOOK]
                .map(|path| self.admin.fetch(path).body);
            let webhooks = configurations
                .iter()
                .flat_map(|configuration| configuration["webhooks"].items());
            webhooks
                .filter(|webhook| webhook["clientConfig"]["caBundle"].is_null())
                .count()
        });
        if self.is_webhook_only() {
            return;
        }
        eventually("our API's answer", 200, || self.admin.fetch(API).code);
        eventually("our short name in discovery", true, || {
            let aggregated = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";
            let groups = self
                .admin
                .with_header("accept", aggregated)
                .fetch("/apis")
                .body;
            groups["kind"] == "APIGroupList" || groups.to_string().contains("dsscale")
        });
    }

    fn is_webhook_only(&self) -> bool {
        self.replicas().iter().any(|replica| {
            replica.container()["args"]
                .items()
                .contains(&"--api-service=false".into())
        })
    }

    /// The controller manager reads discovery every 30 s, and as it starts.
    pub fn refresh_discovery(&self) {
        self.launch_controller_managers();
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.kubelets
            .replicas
            .lock()
            .unwrap()
            .values()
            .cloned()
            .collect()
    }

    pub fn leader(&self) -> Arc<Replica> {
        wait_for("a leader", || {
            self.replicas()
                .into_iter()
                .find(|replica| replica.try_metric("leader ") == Some(1.0))
                .ok_or("none")
        })
    }

    pub fn follower(&self) -> Arc<Replica> {
        let leader = self.leader();
        self.replicas()
            .into_iter()
            .find(|replica| replica.name() != leader.name())
            .expect("two replicas")
    }

    /// Kills every replica with SIGKILL, and keeps them down.
    pub fn begin_outage(&self) {
        self.kubelets.outage.store(true, Ordering::Relaxed);
        eventually("running replicas", 0, || {
            self.replicas()
                .iter()
                .inspect(|replica| replica.signal("KILL"))
                .filter_map(|replica| replica.process_id())
                .count()
        });
    }

    /// Puts the fault between every replica and kube-apiserver.
    pub fn inject(&self, fault: Fault) {
        let replicas = self.replicas();
        let taps: Vec<_> = replicas
            .iter()
            .filter_map(|replica| replica.tap.get())
            .collect();
        assert!(
            fault == Fault::None || !taps.is_empty(),
            "no replica has started"
        );
        for tap in taps.iter() {
            tap.inject(fault);
        }
    }

    /// Keeps liveness probes from killing a replica that a scenario freezes.
    pub fn spare_frozen_replicas(&self) {
        self.kubelets.spares_frozen.store(true, Ordering::Relaxed);
    }

    /// Sends kube-apiserver's calls to this replica alone, or with `None` to any.
    pub fn route_to(&self, replica: Option<&Replica>) {
        self.kubelets
            .routing
            .send_replace(replica.map_or(Routing::Any, |replica| Routing::Only(replica.address())));
        eventually("connections to other replicas", 0, || {
            self.kubelets.stray_connections()
        });
        if !self.is_webhook_only() {
            eventually("our API's answer", 200, || self.admin.fetch(API).code);
        }
    }

    /// Makes the packets between kube-apiserver and this replica vanish.
    pub fn drop_packets_to(&self, replica: &Replica) {
        self.kubelets
            .routing
            .send_replace(Routing::BlackHole(replica.address()));
    }

    /// The sum over all replicas.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let values: Vec<f64> = self
            .replicas()
            .iter()
            .filter_map(|replica| replica.try_metric(series))
            .collect();
        assert!(!values.is_empty(), "no replica has the series {series}");
        values.iter().sum()
    }

    /// Ends every fault that needs no repair.
    pub(crate) fn end_faults(&self) {
        self.end_outage();
        self.inject(Fault::None);
        self.kubelets.spares_frozen.store(false, Ordering::Relaxed);
        self.kubelets.routing.send_replace(Routing::Any);
        self.kubelets.silent.lock().unwrap().clear();
    }

    /// Makes a cluster that a scene has left like one that was just installed: new processes, no reservation, no guard
    /// pod, and empty logs. The replicas go in turn, so that the APIService stays available.
    pub(crate) fn forget_the_past(&self) {
        // First, or the new processes would take them for signs of lost nodes.
        self.admin.delete(&format!(
            "{PODS}?labelSelector=app.kubernetes.io/name=daemonset-scale-guard"
        ));
        for replica in self.replicas() {
            replica.renew(self);
        }
        self.admin.merge(
            &format!("{CONFIG_MAPS}/daemonset-scale-guard"),
            &json!({"data": {"reservations": r#"{"version":3,"nodes":{}}"#}}),
        );
        eventually("guard pods", 0, || self.guard_pods().len());
        self.await_install();
        self.leader();
        self.forget_audit();
    }

    pub fn end_outage(&self) {
        self.kubelets.outage.store(false, Ordering::Relaxed);
    }

    pub fn ca_bundle(&self) -> String {
        let (path, field) = match self.is_webhook_only() {
            true => (WEBHOOK, "/webhooks/0/clientConfig/caBundle"),
            false => (API_SERVICE, "/spec/caBundle"),
        };
        let bundle = serde_json::from_value(
            self.admin
                .get(path)
                .pointer(field)
                .cloned()
                .unwrap_or_default(),
        );
        String::from_utf8(bundle.map_or(Vec::new(), |ByteString(bytes)| bytes)).expect("PEM")
    }

    /// Calls a replica past kube-apiserver, trusting what kube-apiserver trusts.
    pub fn direct(&self, replica: &Replica, credential: Option<&Credential>) -> Client {
        let host = format!(
            "daemonset-scale.{}.svc",
            replica.pod["metadata"]["namespace"].text()
        );
        Client::new(replica.address(), &host, &self.ca_bundle(), credential)
    }

    /// Calls a replica as the front proxy does for a user.
    pub fn proxied(&self, replica: &Replica, user: &str) -> Client {
        self.direct(
            replica,
            Some(&self.front_proxy_ca.client("front-proxy", None)),
        )
        .with_header("x-remote-user", user)
    }

    pub fn proxied_admin(&self, replica: &Replica) -> Client {
        self.proxied(replica, "admin")
            .with_header("x-remote-group", "system:masters")
    }
}
