//! What is true in one run: the stored objects, the machines, the replicas, and the judge who sees it all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use judge::{
    Fact, Judge,
    json::{Json, is_guard_pod, is_terminating, reserved_uids},
};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::{
    dice::one_in,
    etcd::{Etcd, KINDS, Kind},
    scenario::Scenario,
};

pub const OURS: &str = "daemonset-scale";
pub const GUARD: &str = "daemonset-scale-guard";
pub const APPS: &str = "apps";
/// A namespace in which a list of pods always fails.
pub const UNLISTED: &str = "unlisted";
/// The time of day at which each run begins, by a clock that is right.
const EPOCH: i64 = 1_800_000_000;

#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

pub struct State {
    pub scenario: Arc<Scenario>,
    pub etcd: Etcd,
    /// By their node's uid.
    pub machines: BTreeMap<String, Machine>,
    pub replicas: [Process; 2],
    /// kube-apiserver is down until then.
    pub outage_until: Duration,
    /// How often etcd has been restored. What began before a restore is given up.
    pub restores: u32,
    /// Until then, some answers are lost, and some deletions are slow or fail.
    pub lossy_until: Duration,
    pub without_disruption_controller_until: Duration,
    /// Until then, nothing is expected of the replicas within a second.
    pub disturbed_until: Duration,
    pub guard_pod_deletions: u32,
    /// The uids of the pods that do not turn Ready until then, and of those that never finish terminating.
    pub broken_pods: BTreeMap<String, Duration>,
    pub stuck_pods: BTreeSet<String>,
    /// The uids of the pods with a request in flight.
    pub asked_about: BTreeSet<String>,
    /// By the DaemonSet's uid.
    pub deletions: BTreeMap<String, Deletions>,
    /// Wakes the watches of each kind.
    pub watches: [Arc<Notify>; KINDS],
    pub controllers: Arc<Notify>,
    pub disruption_controller: Arc<Notify>,
    /// When the controllers have work, also if nothing changes.
    pub alarms: BTreeSet<Duration>,
    pub judge: Judge,
    pub breach: Option<String>,
    pub notes: Vec<String>,
    started: Instant,
    ids: u64,
}

/// Those that a DaemonSet's controller has asked for.
#[derive(Default)]
pub struct Deletions {
    pub are_in_flight: bool,
    /// Whether the DaemonSet or a pod has changed since.
    pub has_news: bool,
    pub failed_syncs: u32,
    pub retry_at: Duration,
}

#[derive(Default)]
pub struct Machine {
    pub name: String,
    pub zone: usize,
    pub off_since: Option<Duration>,
    pub boots: u32,
    /// When its kubelet has started, and reports on pods again.
    pub reports_from: Duration,
    pub next_heartbeat: Duration,
    /// When each pod on it last started, by uid.
    pub pods: BTreeMap<String, Duration>,
    pub clock_skew: i64,
    pub has_lease: bool,
    /// It has no slot for a guard pod.
    pub is_full: bool,
    /// A drainer or a fault is at work on it.
    pub is_busy: bool,
}

/// One replica, and the faults of the kube-apiserver that it talks to.
#[derive(Default)]
pub struct Process {
    /// While it is in the Service.
    pub serving: Option<Arc<daemonset_scale::Replica>>,
    pub kill: Arc<Notify>,
    pub starts: u32,
    pub writes_until_crash: Option<u32>,
    /// Its watches of each kind hang until then, and drop what is queued.
    pub stalled_until: [Duration; KINDS],
    /// kube-apiserver's cache of each kind stays at this revision until then. Watches still end on time.
    pub lag: [(u64, Duration); KINDS],
    pub without_etcd_until: Duration,
    /// Until then, each answer takes up to a second or so.
    pub slow_until: Duration,
    /// Until then, a list of one namespace's pods fails.
    pub without_lists_until: Duration,
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        Self(Arc::new(Mutex::new(State {
            scenario: Arc::new(scenario),
            etcd: Etcd::default(),
            machines: BTreeMap::new(),
            replicas: Default::default(),
            outage_until: Duration::ZERO,
            restores: 0,
            lossy_until: Duration::ZERO,
            without_disruption_controller_until: Duration::ZERO,
            disturbed_until: Duration::ZERO,
            guard_pod_deletions: 0,
            broken_pods: BTreeMap::new(),
            stuck_pods: BTreeSet::new(),
            asked_about: BTreeSet::new(),
            deletions: BTreeMap::new(),
            watches: Default::default(),
            controllers: Arc::default(),
            disruption_controller: Arc::default(),
            alarms: BTreeSet::new(),
            judge: Judge::default(),
            breach: None,
            notes: Vec::new(),
            started: Instant::now(),
            ids: 0,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with<T>(&self, look: impl FnOnce(&mut State) -> T) -> T {
        look(&mut self.lock())
    }

    pub async fn until(&self, mut holds: impl FnMut(&mut State) -> bool) {
        while !self.with(&mut holds) {
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Takes the step once kube-apiserver is up.
    pub async fn call<T>(&self, step: impl FnOnce(&mut State) -> T) -> T {
        self.until(|state| state.is_up()).await;
        self.with(step)
    }
}

impl State {
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn is_up(&self) -> bool {
        self.now() >= self.outage_until
    }

    pub fn loses_this(&self) -> bool {
        self.now() < self.lossy_until && one_in(5)
    }

    /// By a clock that is that many seconds ahead.
    pub fn time_of_day(&self, skew: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_secs(EPOCH + skew) + self.now()
    }

    /// Kubernetes stores whole seconds.
    pub fn stamp(&self, skew: i64) -> String {
        format!("{:.0}", self.time_of_day(skew))
    }

    pub fn new_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    pub fn note(&mut self, what: impl std::fmt::Display) {
        if self.breach.is_none() {
            self.notes
                .push(format!("{:8.3}  {what}", self.now().as_secs_f64()));
        }
    }

    pub fn tell(&mut self, fact: Fact) {
        if let Err(breach) = self.judge.observe(self.now(), &fact) {
            self.breach.get_or_insert(breach);
        }
    }

    pub fn wake_controllers_at(&mut self, moment: Duration) {
        if self.alarms.insert(moment) {
            self.controllers.notify_one();
        }
    }

    pub fn create(&mut self, kind: Kind, mut object: Value) -> Arc<Value> {
        object["kind"] = format!("{kind:?}").into();
        let metadata = json!({"uid": format!("uid-{}", self.new_id()), "creationTimestamp": self.stamp(0), "generation": 1});
        json_patch::merge(&mut object["metadata"], &metadata);
        self.write(kind, object, false)
    }

    /// A write that changes nothing makes no version.
    pub fn update(&mut self, kind: Kind, object: Value) -> Arc<Value> {
        match self.etcd.get(kind, object.name()) {
            Some(stored) if *stored == object => stored,
            _ => self.write(kind, object, false),
        }
    }

    pub fn merge(&mut self, kind: Kind, name: &str, patch: Value) {
        if let Some(stored) = self.etcd.get(kind, name) {
            let mut object = (*stored).clone();
            json_patch::merge(&mut object, &patch);
            self.update(kind, object);
        }
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        if let Some(stored) = self.etcd.get(kind, name) {
            self.write(kind, (*stored).clone(), true);
        }
    }

    /// A guard pod has no grace period.
    pub fn delete_pod(&mut self, pod: &Value) {
        if is_guard_pod(pod) || pod["spec"]["nodeName"].is_null() {
            self.remove(Kind::Pod, pod.name());
        } else if !is_terminating(pod) {
            self.merge(
                Kind::Pod,
                pod.name(),
                json!({"metadata": {"deletionTimestamp": self.stamp(30)}}),
            );
        }
    }

    pub fn pods_on(&self, node: &str) -> Vec<Arc<Value>> {
        let mut pods = self.etcd.all(Kind::Pod);
        pods.retain(|pod| pod["spec"]["nodeName"] == node);
        pods
    }

    /// The node of this machine, and not a later one of its name.
    pub fn node(&self, uid: &str) -> Option<Arc<Value>> {
        self.etcd
            .get(Kind::Node, &self.machines.get(uid)?.name)
            .filter(|node| node.uid() == uid)
    }

    pub fn machine(&mut self, uid: &str) -> &mut Machine {
        self.machines
            .get_mut(uid)
            .expect("machines are never forgotten")
    }

    fn write(&mut self, kind: Kind, object: Value, is_deletion: bool) -> Arc<Value> {
        let earlier = self.etcd.get(kind, object.name());
        let object = self.etcd.write(kind, object, is_deletion);
        self.watches[kind as usize].notify_waiters();
        if kind == Kind::ConfigMap
            && earlier.is_some_and(|earlier| reserved_uids(&earlier) != reserved_uids(&object))
        {
            let names = Vec::from_iter(
                reserved_uids(&object)
                    .iter()
                    .map(|uid| self.machine(uid).name.clone()),
            );
            self.note(format_args!("reserved now: {names:?}"));
        }
        if kind != Kind::Lease {
            self.controllers.notify_one();
            self.disruption_controller.notify_one();
            self.tell(if is_deletion {
                Fact::Deleted
            } else {
                Fact::Stored
            }(object.clone()));
        }
        object
    }
}
