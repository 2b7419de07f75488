//! The kubelets of all nodes. They mark bound pods Running and Ready and finish deletions, and they
//! really run our replicas and hook Jobs.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU8, Ordering},
    },
    time::Duration,
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, watch},
    task::JoinHandle,
};

use crate::{
    Json, RUNTIME, Replica,
    balancer::{Balancer, Routing},
    client::{Client, STRATEGIC},
    objects::pod_path,
    plane::Plane,
};

const FIRST_POD_HOST: u8 = 130;

pub struct Kubelets {
    pub plane: Arc<Plane>,
    /// By pod uid.
    pub replicas: Mutex<BTreeMap<String, Arc<Replica>>>,
    /// Namespaces whose new pods start but stay unready.
    pub held: Mutex<HashSet<String>>,
    /// The nodes whose kubelet does nothing.
    pub silent: Mutex<HashSet<String>>,
    /// While set, our containers are not started.
    pub outage: AtomicBool,
    /// While set, a failed liveness probe kills nothing.
    pub spares_frozen: AtomicBool,
    pub routing: watch::Sender<Routing>,
    balancers: Mutex<HashMap<SocketAddr, Balancer>>,
    next_host: AtomicU8,
    writers: Semaphore,
}

impl Kubelets {
    pub fn start(plane: Arc<Plane>) -> (Arc<Self>, JoinHandle<()>) {
        let (replicas, held, outage, spares_frozen, routing, balancers, next_host) =
            Default::default();
        let api = plane.admin.on_new_connection();
        let kubelets = Arc::new(Self {
            plane,
            replicas,
            held,
            silent: Mutex::default(),
            outage,
            spares_frozen,
            routing,
            balancers,
            next_host,
            writers: Semaphore::new(16),
        });
        let task = RUNTIME.spawn(follow(api, Arc::downgrade(&kubelets)));
        (kubelets, task)
    }

    pub fn observe(self: &Arc<Self>, event: &str, pod: Value) {
        let is_ending = event == "DELETED" || !pod["metadata"]["deletionTimestamp"].is_null();
        let is_new = pod["status"]["phase"] == "Pending" && !is_ending;
        let node = pod["spec"]["nodeName"].text();
        if node.is_empty() || self.silent.lock().unwrap().contains(node) {
            return;
        }
        let container = &pod["spec"]["containers"][0];
        let is_guard_pod = container["args"][0] == "pause";
        let mut replicas = self.replicas.lock().unwrap();
        if let Some(replica) = replicas.get(pod.uid()) {
            replica.is_ending.fetch_or(is_ending, Ordering::Relaxed);
        } else if is_new && !is_guard_pod && container["image"].text().contains("daemonset-scale") {
            let host = FIRST_POD_HOST + self.next_host.fetch_add(1, Ordering::Relaxed) % 120;
            replicas.insert(
                pod.uid().into(),
                Replica::start(pod, self.plane.ip(host), self),
            );
        } else if is_new || is_ending && event != "DELETED" {
            let (this, is_ready) = (
                self.clone(),
                !self
                    .held
                    .lock()
                    .unwrap()
                    .contains(pod["metadata"]["namespace"].text()),
            );
            RUNTIME.spawn(async move {
                let _turn = this.writers.acquire().await;
                if is_new {
                    report(&this.plane.admin, &pod, "Running", is_ready).await
                } else {
                    finish(&this.plane.admin, &pod).await
                }
            });
        }
    }

    /// How many connections the routing has yet to close.
    pub fn stray_connections(&self) -> usize {
        let (balancers, routing) = (self.balancers.lock().unwrap(), *self.routing.borrow());
        let strays = balancers.values().map(|balancer| balancer.strays(routing));
        strays.sum()
    }

    /// Makes a Service's address lead to our ready pods.
    pub fn route(self: &Arc<Self>, service: SocketAddr) {
        let this = Arc::downgrade(self);
        let ready = move || {
            let replicas = this
                .upgrade()
                .map(|kubelets| kubelets.replicas.lock().unwrap().clone())
                .unwrap_or_default();
            replicas
                .values()
                .filter(|replica| replica.is_ready())
                .map(|replica| replica.address())
                .collect()
        };
        self.balancers
            .lock()
            .unwrap()
            .entry(service)
            .or_insert_with(|| Balancer::start(service, self.routing.subscribe(), ready));
    }
}

async fn follow(api: Client, kubelets: Weak<Kubelets>) {
    let observe = |event: &str, pod| {
        kubelets
            .upgrade()
            .into_iter()
            .next()
            .map_or((), |kubelets| kubelets.observe(event, pod))
    };
    loop {
        let mut listed = api.exchange("GET", "/api/v1/pods", "", &Value::Null).await;
        if let (200, Value::Array(pods)) = (
            listed.code,
            listed
                .body
                .get_mut("items")
                .map(Value::take)
                .unwrap_or_default(),
        ) {
            pods.into_iter().for_each(|pod| observe("ADDED", pod));
            let mut version = listed.body["metadata"]["resourceVersion"].text().to_owned();
            while api
                .watch("/api/v1/pods", &mut version, observe)
                .await
                .is_ok()
            {}
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Writes a pod's status. Its address is never dialled, but an endpoint may not be a loopback one.
pub async fn report(api: &Client, pod: &Value, phase: &str, is_ready: bool) {
    let [a, b, c] =
        [0, 2, 4].map(|at| u8::from_str_radix(&pod.uid()[at..at + 2], 16).unwrap_or_default());
    let now = Time(
        Timestamp::from_second(time::OffsetDateTime::now_utc().unix_timestamp()).expect("a time"),
    );
    let condition = |kind, holds| json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": now});
    let container = |spec: &Value| {
        json!({
            "name": spec["name"], "image": spec["image"], "imageID": format!("{}@sha256:{:064}", spec["image"].text(), 0),
            "containerID": format!("containerd://{:064}", 0), "ready": is_ready, "restartCount": 0,
            "state": {"running": {"startedAt": now}},
        })
    };
    let status = json!({
        "phase": phase, "podIP": format!("10.{a}.{b}.{c}"),
        "conditions": [condition("Initialized", true), condition("ContainersReady", is_ready), condition("Ready", is_ready)],
        "containerStatuses": pod["spec"]["containers"].items().iter().map(container).collect::<Vec<_>>(),
    });
    let patch = json!({"metadata": {"uid": pod.uid()}, "status": status});
    insist(
        api,
        "PATCH",
        &format!("{}/status", pod_path(pod)),
        STRATEGIC,
        &patch,
    )
    .await;
}

pub async fn finish(api: &Client, pod: &Value) {
    let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}});
    insist(api, "DELETE", &pod_path(pod), "application/json", &options).await;
}

/// Outlasts a restart of kube-apiserver.
async fn insist(api: &Client, method: &str, path: &str, content_type: &str, body: &Value) {
    for _ in 0..120 {
        if !matches!(
            api.exchange(method, path, content_type, body).await.code,
            0 | 429 | 500..
        ) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
