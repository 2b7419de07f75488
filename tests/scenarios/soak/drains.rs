//! Random drains, evictions, rollouts, reboots and other changes, which the simulation's judge then reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use judge::Fact;
use serde_json::{Value, json};
use testbed::{
    Component, EtcdFault, Json, Lease, Options, Scene, eventually,
    guard::{ZONE, annotated, annotation, in_zone, tolerant},
    objects::{is_healthy, merged, workload},
};

use super::{history::History, setting};
use crate::options;

const ZONES: [&str; 3] = ["a", "b", "c"];
/// Each has a pinned member of a database, of which one may be down.
const DATABASE_NODES: [&str; 3] = ["worker-0", "worker-1", "worker-2"];
const AGENTS: &str = "pods?labelSelector=app=agent";

#[derive(Clone, Copy, Debug)]
enum Step {
    Drain,
    Uncordon,
    Evict,
    Rollout {
        surge: i64,
    },
    Reboot,
    Relabel,
    ReplaceNode,
    ReplacePdb,
    Unready,
    Kill,
    /// These two strike the second kube-apiserver.
    Etcd(EtcdFault),
    Restart,
}

#[derive(Clone, Copy)]
struct Limit {
    most_down: usize,
    is_one_zone_at_a_time: bool,
}

struct Soak {
    scene: Scene,
    limit: Limit,
    rng: Rng,
    history: History,
    /// Of each node. All of these go by its name.
    zones: BTreeMap<String, &'static str>,
    /// The nodes whose drain has begun, and has not been admitted.
    waiting: BTreeSet<String>,
    drained: BTreeSet<String>,
}

impl Soak {
    /// `SOAK_INSTALL` names another kustomization with the guard.
    fn start(limit: Limit, daemonset: Value, seed: u64) -> Self {
        let install = std::env::var("SOAK_INSTALL").unwrap_or("manifests".into());
        let scene = Scene::new(
            Lease::bare(Options {
                has_second_api_server: true,
                ..options()
            }),
            0,
        );
        scene.install(&install);
        let mut soak = Self {
            history: History::begin(&scene),
            scene,
            limit,
            rng: Rng::with_seed(seed),
            zones: BTreeMap::new(),
            waiting: BTreeSet::new(),
            drained: BTreeSet::new(),
        };
        for zone in ZONES.repeat(3) {
            soak.add_node(zone);
        }
        let scene = &soak.scene;
        scene.daemonset("agent", 9, daemonset);
        soak.set_strategy(json!({"type": "OnDelete"}));
        for node in DATABASE_NODES {
            let pinned = json!({"metadata": {"labels": {"part": "db"}}, "spec": {"nodeSelector": {"kubernetes.io/hostname": node}}});
            scene.create(
                "deployments",
                &merged(
                    workload(&format!("db-{node}")),
                    json!({"spec": {"template": pinned}}),
                ),
            );
        }
        scene.budget(
            "db",
            json!({"maxUnavailable": 1, "selector": {"matchLabels": {"part": "db"}}}),
        );
        scene.await_numbers("db", [3, 3, 2, 1]);
        soak.make_pdb();
        scene.await_guard_pods(9);
        soak
    }

    fn make_pdb(&self) {
        let metadata = if self.limit.is_one_zone_at_a_time {
            annotation("one-at-a-time", ZONE)
        } else {
            annotated()
        };
        self.scene.guard(
            "agent",
            json!({"maxUnavailable": self.limit.most_down}),
            metadata,
        );
    }

    fn add_node(&mut self, zone: &'static str) -> String {
        let node = self.scene.add_node(in_zone(zone));
        self.zones.insert(node.clone(), zone);
        node
    }

    fn set_strategy(&self, strategy: Value) {
        let changed = self.scene.merge(
            "daemonsets/agent",
            json!({"spec": {"updateStrategy": strategy}}),
        );
        eventually(
            "the DaemonSet's controller",
            changed["metadata"]["generation"].int(),
            || self.scene.get("daemonsets/agent")["status"]["observedGeneration"].int(),
        );
    }

    fn note(&mut self, fact: fn(String) -> Fact, node: &str) {
        let uid = self
            .scene
            .admin
            .get(&format!("/api/v1/nodes/{node}"))
            .uid()
            .into();
        self.history.note(&self.scene, fact(uid));
    }

    fn down(&self) -> BTreeSet<String> {
        let pods = self.scene.pods("agent");
        let is_up = |node: &&String| {
            !self.drained.contains(*node)
                && pods
                    .iter()
                    .any(|pod| is_healthy(pod) && pod["spec"]["nodeName"] == **node)
        };
        self.zones
            .keys()
            .filter(|node| !is_up(node))
            .cloned()
            .collect()
    }

    fn pods_on(&self, node: &str, collection: &str) -> Vec<Value> {
        self.scene.admin.list(
            &self
                .scene
                .path(&format!("{collection}&fieldSelector=spec.nodeName={node}")),
        )
    }

    fn database_on(&self, node: &str) -> Option<Value> {
        self.pods_on(node, "pods?labelSelector=part=db")
            .into_iter()
            .find(is_healthy)
    }

    /// Every waiting drain evicts all its pods once, at the same time as these further evictions.
    fn pass(&mut self, evictions: Vec<Value>) {
        let databases = self
            .waiting
            .iter()
            .filter_map(|node| self.database_on(node));
        let (scene, evictions) = (&self.scene, Vec::from_iter(databases.chain(evictions)));
        self.history
            .evicted
            .extend(evictions.iter().map(|pod| pod.uid().to_owned()));
        let admitted = thread::scope(|scope| {
            for pod in &evictions {
                scope.spawn(|| scene.try_eviction(pod, ""));
            }
            // 404 follows an admission whose answer was lost.
            let ask = |node: String| {
                scope.spawn(move || {
                    [201, 404]
                        .contains(&scene.try_to_evict_guard_pod(&node, "").code)
                        .then_some(node)
                })
            };
            let asks = Vec::from_iter(self.waiting.iter().cloned().map(ask));
            Vec::from_iter(asks.into_iter().filter_map(|ask| ask.join().unwrap()))
        });
        for node in admitted {
            self.waiting.remove(&node);
            self.note(Fact::Drained, &node);
            self.drained.insert(node);
        }
    }

    fn pass_for(&mut self, seconds: u64) {
        let start = Instant::now();
        while start.elapsed().as_secs() < seconds {
            self.pass(Vec::new());
            thread::sleep(Duration::from_millis(200));
        }
    }

    fn drains_with_room(&self) -> Vec<String> {
        let down = self.down();
        let is_database_whole = DATABASE_NODES
            .iter()
            .all(|node| self.database_on(node).is_some());
        let has_room = |node: &&String| {
            let another_zone_waits = self
                .waiting
                .iter()
                .any(|other| self.zones[other] != self.zones[*node]);
            let may_have_to_queue =
                self.limit.is_one_zone_at_a_time && another_zone_waits && !down.is_empty();
            let with_it = BTreeSet::from_iter(down.iter().chain([*node]));
            let is_one_zone = with_it
                .iter()
                .all(|other| self.zones[*other] == self.zones[*node]);
            with_it.len() <= self.limit.most_down
                && (is_one_zone || !self.limit.is_one_zone_at_a_time)
                && (is_database_whole || self.database_on(node).is_none())
                && !may_have_to_queue
        };
        self.waiting.iter().filter(has_room).cloned().collect()
    }

    fn let_drains_run(&mut self) {
        eventually("drains that have room", [""; 0], || {
            self.pass(Vec::new());
            self.drains_with_room()
        });
    }

    fn await_one_pod_on(&self, node: &str) -> Value {
        testbed::wait_for("one started pod", || {
            match self.pods_on(node, AGENTS).as_slice() {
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

    fn bring_back(&mut self, node: &str) {
        self.scene
            .merge_node(node, json!({"metadata": {"labels": {"pool": "worker"}}}));
        self.scene.set_ready(&self.await_one_pod_on(node), true);
        self.waiting.remove(node);
        if self.drained.remove(node) {
            self.scene.reboot(node);
        }
        self.note(Fact::Back, node);
        self.scene.set_cordoned(node, false);
        eventually("its return", true, || {
            let has_its_database =
                !DATABASE_NODES.contains(&node) || self.database_on(node).is_some();
            has_its_database
                && !self
                    .scene
                    .reserved()
                    .iter()
                    .any(|reserved| reserved == node)
        });
    }

    fn begin_drains(&mut self) {
        for node in self
            .zones
            .keys()
            .filter(|node| !self.drained.contains(*node))
        {
            if self.rng.u8(..3) == 0 {
                self.scene.set_cordoned(node, true);
                self.waiting.insert(node.clone());
            }
        }
    }

    fn take(&mut self, step: Step) {
        let any = self.rng.choice(self.zones.keys()).unwrap().clone();
        let drained = self.rng.choice(self.drained.iter()).cloned();
        match (step, drained) {
            (Step::Uncordon, _) => {
                let down = self.down();
                let node = self.rng.choice(down).unwrap_or(any);
                self.bring_back(&node);
            }
            (Step::Evict, drained) => {
                self.free_a_place(drained);
                self.begin_drains();
                let mut pods = self.scene.admin.list(&self.scene.path(AGENTS));
                self.rng.shuffle(&mut pods);
                pods.truncate(4);
                self.pass(pods);
                self.await_whole_daemonset();
            }
            (Step::Rollout { surge }, drained) => {
                self.free_a_place(drained);
                self.scene.await_guarded_rollout("agent");
                self.begin_drains();
                self.scene.start_rollout("agent");
                self.set_strategy(json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge}}));
                self.pass_for(3);
                self.set_strategy(json!({"type": "OnDelete"}));
                self.await_whole_daemonset();
            }
            (Step::Reboot, Some(node)) => self.uncordon_while_off(&node),
            (Step::Relabel, Some(node)) => {
                self.scene
                    .merge_node(&node, json!({"metadata": {"labels": {"pool": "other"}}}));
                eventually("its pods", 0, || self.pods_on(&node, AGENTS).len());
                self.pass_for(1);
            }
            (Step::ReplaceNode, Some(node)) if !DATABASE_NODES.contains(&node.as_str()) => {
                self.scene.remove_node(&node);
                self.pass_for(1);
                let new = self.add_node(self.zones[&node]);
                self.zones.remove(&node);
                self.drained.remove(&node);
                self.await_one_pod_on(&new);
                eventually("its guard pod", 1, || self.scene.guard_pods_on(&new).len());
            }
            (Step::ReplacePdb, _) => {
                self.scene.delete("poddisruptionbudgets/agent");
                self.pass_for(1);
                self.make_pdb();
            }
            (Step::Unready, _) if !self.down().contains(&any) => {
                self.scene.set_ready(&self.await_one_pod_on(&any), false);
            }
            (Step::Kill, _) => self
                .rng
                .choice(self.scene.replicas())
                .unwrap()
                .signal("KILL"),
            (Step::Etcd(fault), drained) => {
                self.free_a_place(drained);
                self.scene.second().etcd.inject(fault);
                if !self.down().contains(&any) {
                    self.scene.set_ready(&self.await_one_pod_on(&any), false);
                }
                self.begin_drains();
                self.pass_for(6);
                self.scene.second().etcd.inject(EtcdFault::None);
                // A controller manager ends when it loses its Lease, and its kubelet would start it again.
                self.scene.launch(Component::SecondControllerManager);
            }
            (Step::Restart, _) => {
                self.scene.kill(Component::SecondApiServer);
                self.begin_drains();
                self.pass_for(2);
                self.scene.launch(Component::SecondApiServer);
            }
            _ => self.begin_drains(),
        }
        self.let_drains_run();
    }

    /// So that there is something to compete with the waiting drains for.
    fn free_a_place(&mut self, drained: Option<String>) {
        if let Some(node) = drained {
            self.bring_back(&node);
        }
    }

    fn await_whole_daemonset(&self) {
        for node in self
            .scene
            .admin
            .list("/api/v1/nodes?labelSelector=pool=worker")
        {
            self.await_one_pod_on(node.name());
        }
    }

    fn uncordon_while_off(&mut self, node: &str) {
        self.scene.power_off(node);
        self.scene.set_cordoned(node, false);
        self.pass_for(3);
        self.scene.power_on(node);
        self.bring_back(node);
    }
}

/// The seed also decides whether zones take turns, and whether the DaemonSet tolerates every taint.
#[test]
fn with_two_kube_apiservers_no_mix_goes_over_the_limit_and_all_drains_end() {
    use Step::*;
    let (seed, rounds) = (setting("SOAK_SEED", 2), setting("SOAK_ROUNDS", 16));
    println!("seed {seed}, {rounds} rounds");
    let limit = Limit {
        most_down: 2,
        is_one_zone_at_a_time: seed % 2 == 0,
    };
    let daemonset = if seed % 4 < 2 { json!({}) } else { tolerant() };
    let mut soak = Soak::start(limit, daemonset, seed);
    let mut deck = Vec::new();
    soak.take(Drain);
    for _ in 0..rounds {
        if deck.is_empty() {
            deck = vec![
                Drain,
                Uncordon,
                Uncordon,
                Evict,
                Evict,
                Rollout { surge: 0 },
                Rollout { surge: 1 },
                Reboot,
                Relabel,
                ReplaceNode,
                ReplacePdb,
                Unready,
                Kill,
                Etcd(EtcdFault::Lag),
                Etcd(EtcdFault::Lost),
                Restart,
            ];
            soak.rng.shuffle(&mut deck);
        }
        let step = deck.pop().unwrap();
        soak.take(step);
        println!(
            "{step:?}: {:?} down, {:?} waiting",
            soak.down(),
            soak.waiting
        );
    }

    // No drain is given up now, so a deadlock would show.
    while !soak.waiting.is_empty() {
        let node = soak
            .down()
            .pop_first()
            .expect("drains wait, and no node is down");
        if soak.drained.contains(&node) {
            soak.bring_back(&node);
        } else {
            soak.scene.set_ready(&soak.await_one_pod_on(&node), true);
        }
        soak.let_drains_run();
    }
    for node in soak.drained.clone() {
        soak.bring_back(&node);
    }
    eventually("what the judge finds unfinished", [""; 0], || {
        soak.history.judge().unfinished()
    });
    let judged = soak.history.judge().judged;
    assert!(judged >= 3, "only {judged} admissions were held to a limit");
}
