//! What a seed decides before the run: the cluster, and what happens to it when.
//!
//! Each seed has only a few kinds of event, so that those meet often.

use std::time::Duration;

use fastrand::Rng;
use judge::json::desired_healthy;
use serde_json::{Value, json};

use crate::{
    etcd::Kind,
    nodes::{ZONE, zone_name},
    world::APPS,
};

/// Every event begins within this time.
pub const BUSY_TIME: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Install {
    Default,
    HandsOff,
    WebhookOnly,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drainer {
    Kubectl,
    /// It cordons, and gives up after some seconds.
    Impatient,
    Karpenter,
    ClusterAutoscaler,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Afterwards {
    Uncordon,
    Reboot,
    /// As system-upgrade-controller does.
    UncordonAndReboot,
    Delete,
    /// Its replacement has come first.
    DeleteForGood,
    RegisterAgain,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Drain(Drainer, Afterwards),
    DrainZone(Drainer, Afterwards),
    /// The second drain begins about when the first one's reservation ends.
    DrainTwice,
    /// A node joins, and is drained as soon as it is guarded.
    DrainNewNode,
    /// A node joins, and then another in its zone is drained and deleted.
    Surge,
    SetAside,
    Evict,
    Rollout,
    BreakPod,
    NodeDies,
    NodeVanishes,
    WayPast,
    ReplacePdb,
    TightenPdb,
    ReplaceDaemonSet,
    RemoveGuard,
    UnlistedPdb,
    Unregister,
    Crash,
    CrashBetweenWrites,
    Stall(Kind),
    LagOfPods,
    LagOfAll,
    LoseEtcd,
    MissChanges,
    LoseAnswers,
    SlowRequests,
    FailLists,
    StallDisruptionController,
    Restart,
    Restore,
    DeleteGuardPods,
    DeleteConfigMap,
}

/// How every node is patched, once all else is over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patch {
    ByPlan,
    /// A pod stays unhealthy throughout.
    ByPlanBesideABrokenPod,
    ReserveAllAtOnce,
}

/// What the cluster's admission makes of guard pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Plain,
    DemandsProbes,
    /// So our own policy admits only those that finish first.
    AddsSidecar,
}

impl Event {
    /// Whether a replica that runs may be unable to act, or to know that it should, for a while after it.
    pub fn disturbs_replicas(self) -> bool {
        use Event::*;
        !matches!(
            self,
            Drain(..)
                | DrainZone(..)
                | DrainTwice
                | DrainNewNode
                | Evict
                | Rollout
                | BreakPod
                | NodeDies
                | NodeVanishes
                | WayPast
                | TightenPdb
                | Crash
                | DeleteGuardPods
                | Surge
                | SetAside
        )
    }
}

/// Each is a fault and a change that it hides. By chance alone they would seldom meet.
const UNSEEN_CHANGES: &[&[Event]] = {
    use Event::*;
    &[
        &[Stall(Kind::PodDisruptionBudget), TightenPdb],
        &[Stall(Kind::DaemonSet), ReplaceDaemonSet],
        &[Stall(Kind::Node), DrainNewNode],
        &[
            Stall(Kind::Node),
            Drain(Drainer::Kubectl, Afterwards::Delete),
        ],
        &[SlowRequests, DrainTwice],
        &[StallDisruptionController, BreakPod, Evict],
        &[
            StallDisruptionController,
            FailLists,
            ReplacePdb,
            BreakPod,
            Evict,
        ],
        &[
            StallDisruptionController,
            Crash,
            Unregister,
            BreakPod,
            Evict,
        ],
        &[LagOfAll, ReplacePdb],
        &[Restore, BreakPod],
    ]
};

#[derive(Debug)]
pub struct Scenario {
    pub install: Install,
    /// How many nodes each has.
    pub zones: Vec<usize>,
    /// Nodes that the namespace's own selector keeps every DaemonSet off.
    pub excluded_nodes: usize,
    pub has_karpenter: bool,
    pub has_virtual_nodes: bool,
    pub guard_pods_stay_pending: bool,
    pub admission: Admission,
    /// If so, about half of them have no slot for a guard pod.
    pub has_full_nodes: bool,
    /// On the first node. Its PDB never lets it go, and every drain leaves it out.
    pub has_skipped_pod: bool,
    /// In seconds.
    pub replica_skew: [i64; 2],
    pub kubelet_skews: Vec<i64>,
    /// In milliseconds, the most by which each replica's watches trail.
    pub watch_delay: [u64; 2],
    /// In milliseconds, the most by which a deletion follows its admission.
    pub deletion_delay: u64,
    /// Whether a drainer that cordons first waits for its turn, as with `daemonset-scale reserve`.
    pub reserves_first: bool,
    pub patch: Option<Patch>,
    pub pdbs: Vec<Value>,
    pub daemonsets: Vec<Value>,
    pub events: Vec<(Duration, Event)>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let has_skew = rng.u8(..4) == 0;
        let mut skew = || {
            if has_skew {
                pick(rng, &[-310, -40, 0, 40, 310])
            } else {
                0
            }
        };
        let (replica_skew, kubelet_skews) = ([skew(), skew()], vec![skew(), skew()]);
        let has_virtual_nodes = rng.u8(..12) == 0;
        let mut scenario = Self {
            install: pick(
                rng,
                &[Install::Default, Install::HandsOff, Install::WebhookOnly],
            ),
            zones: pick::<&[usize]>(
                rng,
                &[
                    &[3],
                    &[5],
                    &[2, 2],
                    &[3, 2],
                    &[1, 1, 1],
                    &[2, 2, 2],
                    &[1, 2, 3],
                ],
            )
            .to_vec(),
            excluded_nodes: pick(rng, &[0, 0, 0, 0, 0, 0, 1, 2]),
            has_karpenter: rng.u8(..4) == 0,
            has_virtual_nodes,
            guard_pods_stay_pending: has_virtual_nodes && rng.bool(),
            admission: Admission::Plain,
            has_full_nodes: false,
            has_skipped_pod: false,
            replica_skew,
            kubelet_skews,
            watch_delay: [pick(rng, &[3, 30, 400]), pick(rng, &[3, 30, 400])],
            deletion_delay: pick(rng, &[20, 20, 3000]),
            reserves_first: false,
            patch: None,
            pdbs: Vec::new(),
            daemonsets: Vec::new(),
            events: Vec::new(),
        };
        for app in ["storage", "ingress"]
            .into_iter()
            .take(pick(rng, &[1, 1, 2]))
        {
            scenario.add_app(rng, app);
        }
        scenario.add_events(rng);
        scenario.add_threats_to_guard_pods(rng);
        for event in [
            Event::Rollout,
            Event::NodeVanishes,
            Event::Surge,
            Event::SetAside,
        ] {
            if rng.u8(..6) == 0 {
                scenario.add_beside_others(rng, event);
            }
        }
        scenario.events.sort_by_key(|(at, _)| *at);
        scenario.reserves_first = rng.u8(..4) == 0;
        scenario.patch = [
            Patch::ByPlan,
            Patch::ByPlanBesideABrokenPod,
            Patch::ReserveAllAtOnce,
        ]
        .get(rng.usize(..6))
        .copied();
        scenario
    }

    fn add_threats_to_guard_pods(&mut self, rng: &mut Rng) {
        self.admission = match rng.u8(..12) {
            0 => Admission::DemandsProbes,
            1 => Admission::AddsSidecar,
            _ => Admission::Plain,
        };
        self.has_full_nodes = rng.u8(..8) == 0;
        self.has_skipped_pod = rng.u8(..8) == 0;
        for event in [Event::DeleteGuardPods, Event::DeleteConfigMap] {
            if rng.u8(..6) == 0 {
                self.add_beside_others(rng, event);
            }
        }
    }

    fn add_beside_others(&mut self, rng: &mut Rng, event: Event) {
        for _ in 0..rng.usize(1..4) {
            let at = pick(rng, &self.events).0
                + Duration::from_millis(pick(rng, &[0, 290, 2000, 15_000]));
            self.events
                .push((at.saturating_sub(Duration::from_millis(10)), event));
        }
    }

    fn add_app(&mut self, rng: &mut Rng, app: &str) {
        let (selectors, pods_per_node) = match rng.u8(..5) {
            0 => (vec![json!({}); 2], 2),
            1 | 2 => (
                Vec::from_iter((0..self.zones.len()).map(|zone| json!({ZONE: zone_name(zone)}))),
                1,
            ),
            _ => (vec![json!({})], 1),
        };
        let guard = json!({"daemonset-scale.io/guard-drains": "true"});
        let (mut annotations, mut first_annotations) = match rng.u8(..8) {
            0 => (json!({}), json!({})),
            1 => (json!({}), guard),
            2 | 3 => (json!({"daemonset-scale.io/one-at-a-time": ZONE}), json!({})),
            4 => (json!({"daemonset-scale.io/limit-per": ZONE}), json!({})),
            _ => (guard, json!({})),
        };
        if let Some(timeout) = pick(
            rng,
            &[
                None,
                Some("0s"),
                Some("30s"),
                Some("30s"),
                Some("70s"),
                Some("70s"),
            ],
        ) {
            annotations["daemonset-scale.io/replacement-timeout"] = timeout.into();
        }

        let nodes = self.zones.iter().sum::<usize>();
        if rng.u8(..5) == 0 {
            let floor = if selectors[0][ZONE].is_null() {
                nodes
            } else {
                self.zones[0]
            };
            first_annotations["daemonset-scale.io/min-replicas"] = floor.to_string().into();
        }
        let surge = pick(rng, &[0, 0, 1]);
        let rolling = json!({"maxSurge": surge, "maxUnavailable": if surge > 0 { 0 } else { pick(rng, &[1, 1, 3]) }});
        let tolerations = if rng.bool() {
            json!([{"operator": "Exists"}])
        } else {
            json!([])
        };
        let min_ready_seconds = pick(rng, &[0, 0, 12]);
        for (at, selector) in selectors.into_iter().enumerate() {
            let template = json!({"metadata": {"labels": {"app": app, "revision": "0"}}, "spec": {"nodeSelector": selector, "tolerations": tolerations}});
            self.daemonsets.push(json!({
                "metadata": {"name": format!("{app}{at}"), "namespace": APPS, "annotations": if at == 0 { first_annotations.clone() } else { json!({}) }},
                "spec": {"minReadySeconds": min_ready_seconds, "updateStrategy": {"rollingUpdate": rolling}, "template": template},
            }));
        }

        // Whatever the limit is, each node can go when all are up.
        let smallest = if annotations["daemonset-scale.io/limit-per"].is_null() {
            nodes
        } else {
            self.zones.iter().copied().min().unwrap_or(0)
        };
        let pods = smallest as i64 * pods_per_node;
        let mut spec = match rng.u8(..7) {
            0 => json!({"maxUnavailable": 2 * pods_per_node}),
            1 => json!({"maxUnavailable": pick(rng, &["25%", "50%", "100%"])}),
            2 => json!({"minAvailable": pick(rng, &["50%", "60%"])}),
            3 | 4 => json!({"minAvailable": (pods - pods_per_node * rng.i64(1..3)).max(0)}),
            _ => json!({"maxUnavailable": pods_per_node}),
        };
        if pods - desired_healthy(&spec, pods) < pods_per_node {
            spec = json!({"maxUnavailable": pods_per_node});
        }
        if !annotations["daemonset-scale.io/one-at-a-time"].is_null() && rng.bool() {
            spec = json!({"maxUnavailable": "100%"});
        }
        spec["selector"] = json!({"matchLabels": {"app": app}});
        if rng.u8(..8) == 0 {
            spec["unhealthyPodEvictionPolicy"] = "AlwaysAllow".into();
        }
        self.pdbs.push(json!({"metadata": {"name": app, "namespace": APPS, "annotations": annotations}, "spec": spec}));
    }

    fn add_events(&mut self, rng: &mut Rng) {
        use Event::*;
        let drain = |rng: &mut Rng| {
            let drainer = match rng.u8(..6) {
                0..3 if self.has_karpenter => return (Drainer::Karpenter, Afterwards::Delete),
                3 => return (Drainer::ClusterAutoscaler, Afterwards::Delete),
                4 => Drainer::Impatient,
                _ => Drainer::Kubectl,
            };
            // A virtual node does not reboot.
            let all = [
                Afterwards::Uncordon,
                Afterwards::Delete,
                Afterwards::RegisterAgain,
                Afterwards::Reboot,
                Afterwards::UncordonAndReboot,
            ];
            (
                drainer,
                pick(rng, &all[..if self.has_virtual_nodes { 3 } else { 5 }]),
            )
        };
        let ((first, then), (second, later)) = (drain(rng), drain(rng));
        let work = [
            Drain(first, then),
            Drain(first, then),
            pick(
                rng,
                &[
                    Drain(second, later),
                    Drain(second, later),
                    DrainTwice,
                    DrainNewNode,
                ],
            ),
            pick(rng, &[DrainZone(first, then), Evict]),
            pick(rng, &[Evict, Evict, Rollout]),
        ];
        let troubles = [
            BreakPod,
            BreakPod,
            BreakPod,
            NodeDies,
            NodeVanishes,
            WayPast,
            ReplacePdb,
            ReplacePdb,
            TightenPdb,
            ReplaceDaemonSet,
            RemoveGuard,
            UnlistedPdb,
            Unregister,
            Crash,
            Crash,
            CrashBetweenWrites,
            Stall(Kind::Pod),
            Stall(Kind::Pod),
            Stall(Kind::Node),
            Stall(Kind::Node),
            Stall(Kind::PodDisruptionBudget),
            Stall(Kind::DaemonSet),
            Stall(Kind::ConfigMap),
            LagOfPods,
            LagOfAll,
            LoseEtcd,
            MissChanges,
            LoseAnswers,
            SlowRequests,
            FailLists,
            StallDisruptionController,
            Restart,
            Restore,
        ];
        let mut troubles = Vec::from_iter((0..rng.usize(..4)).map(|_| pick(rng, &troubles)));
        if rng.u8(..3) == 0 {
            troubles.extend(pick(rng, UNSEEN_CHANGES));
        }

        // Events come in bursts, each with the troubles just before some work.
        for _ in 0..rng.usize(2..5) {
            let mut at = rng.u64(..BUSY_TIME.as_secs() - 20) * 1000;
            let mut burst = troubles.clone();
            burst.retain(|_| rng.u8(..3) > 0);
            burst.extend((0..rng.usize(1..4)).map(|_| pick(rng, &work)));
            if rng.u8(..3) == 0 {
                rng.shuffle(&mut burst);
            }
            for event in burst {
                at += pick(rng, &[0, 5, 300, 2500]);
                self.events.push((Duration::from_millis(at), event));
            }
        }
    }

    /// Whether some replica sees each change within seconds, or finds what shows it afterwards.
    pub fn spares_the_replicas(&self) -> bool {
        self.events
            .iter()
            .all(|(_, event)| !event.disturbs_replicas() && *event != Event::DeleteGuardPods)
    }

    /// For a person who reads a failure.
    pub fn summary(&self) -> String {
        let Self {
            install,
            zones,
            excluded_nodes,
            has_virtual_nodes,
            guard_pods_stay_pending,
            admission,
            has_full_nodes,
            replica_skew,
            kubelet_skews,
            ..
        } = self;
        let mut lines = vec![format!(
            "{install:?} install; nodes by zone {zones:?}, and {excluded_nodes} excluded; virtual: {has_virtual_nodes}; \
             guard pods stay Pending: {guard_pods_stay_pending}; admission: {admission:?}; full nodes: {has_full_nodes}; \
             skew of replicas {replica_skew:?}, of kubelets {kubelet_skews:?}"
        )];
        for object in self.pdbs.iter().chain(&self.daemonsets) {
            lines.push(format!(
                "{} {} {}",
                object["metadata"]["name"], object["metadata"]["annotations"], object["spec"]
            ));
        }
        lines.join("\n")
    }
}
