//! Random drains, evictions, rollouts, reboots and other changes, against a model of the drain guard's limit.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{
    Json, Lease, Scene,
    client::Recording,
    eventually,
    guard::{NODE_LEASES, ZONE, annotated, annotation, in_zone, tolerant},
    objects::{is_healthy, merged, workload},
};

use super::{
    history::{Fact, Limit, State, replay, revision_of},
    setting,
};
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
    Rollout { surge: i64 },
    Reboot,
    Relabel,
    ReplaceNode,
    ReplacePdb,
    Unready,
    Kill,
}

struct Soak {
    scene: Scene,
    limit: Limit,
    rng: Rng,
    facts: Vec<(u64, Fact)>,
    pods: Recording,
    /// The nodes whose drain has begun, and has not been admitted.
    waiting: BTreeSet<String>,
    unready_since: BTreeMap<String, Instant>,
}

impl Soak {
    /// `SOAK_INSTALL` names another kustomization with the guard.
    fn start(limit: Limit, daemonset: Value, seed: u64) -> Self {
        let install = std::env::var("SOAK_INSTALL").unwrap_or("manifests".into());
        let scene = Scene::new(Lease::bare(options()), 0);
        scene.install(&install);
        let pods = scene.admin.record(&scene.path("pods"));
        let mut soak = Self {
            scene,
            limit,
            rng: Rng::with_seed(seed),
            facts: Vec::new(),
            pods,
            waiting: BTreeSet::new(),
            unready_since: BTreeMap::new(),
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
        let node = self.scene.add_node(merged(
            in_zone(zone),
            json!({"status": {"nodeInfo": {"bootID": "first"}}}),
        ));
        self.note(Fact::Joined(node.clone(), zone));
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

    fn note(&mut self, fact: Fact) {
        let now = self.scene.get("pods?limit=1");
        self.facts.push((revision_of(&now), fact));
    }

    /// It also checks all that has happened so far.
    fn state(&self) -> State {
        let agents = self
            .pods
            .states()
            .into_iter()
            .filter(|pod| pod["metadata"]["labels"]["app"] == "agent");
        let facts = agents
            .map(|pod| (revision_of(&pod), Fact::Pod(pod)))
            .chain(self.facts.clone());
        replay(facts.collect(), self.limit)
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
        let admitted = thread::scope(|scope| {
            for pod in &evictions {
                scope.spawn(|| scene.evict(pod));
            }
            // 404 follows an admission whose answer was lost.
            let ask = |node: String| {
                scope.spawn(move || {
                    [201, 404]
                        .contains(&scene.evict_guard_pod(&node, "").code)
                        .then_some(node)
                })
            };
            let asks = Vec::from_iter(self.waiting.iter().cloned().map(ask));
            Vec::from_iter(asks.into_iter().filter_map(|ask| ask.join().unwrap()))
        });
        for node in admitted {
            self.waiting.remove(&node);
            let is_long_broken = self
                .unready_since
                .get(&node)
                .is_some_and(|since| since.elapsed().as_secs() >= 299);
            self.note(Fact::Drained(node, is_long_broken));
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
        let state = self.state();
        let down = state.down();
        let is_database_whole = DATABASE_NODES
            .iter()
            .all(|node| self.database_on(node).is_some());
        let has_room = |node: &&String| {
            let another_zone_waits = self
                .waiting
                .iter()
                .any(|other| state.zones[other] != state.zones[*node]);
            let may_have_to_queue =
                self.limit.is_one_zone_at_a_time && another_zone_waits && !down.is_empty();
            state.is_within(self.limit, &down.iter().chain([*node]).cloned().collect())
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
        self.unready_since.remove(node);
        self.waiting.remove(node);
        self.note(Fact::Back(node.into()));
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

    fn begin_drains(&mut self, state: &State) {
        for node in state
            .zones
            .keys()
            .filter(|node| !state.drained.contains(*node))
        {
            if self.rng.u8(..3) == 0 {
                self.scene.set_cordoned(node, true);
                self.waiting.insert(node.clone());
            }
        }
    }

    fn take(&mut self, step: Step) {
        let state = self.state();
        let any = self.rng.choice(state.zones.keys()).unwrap().clone();
        let drained = self.rng.choice(state.drained.iter()).cloned();
        match (step, drained) {
            (Step::Uncordon, _) => {
                let node = self.rng.choice(state.down()).unwrap_or(any);
                self.bring_back(&node);
            }
            (Step::Evict, drained) => {
                self.free_a_place(drained);
                self.begin_drains(&state);
                let mut pods = self.scene.admin.list(&self.scene.path(AGENTS));
                self.rng.shuffle(&mut pods);
                pods.truncate(4);
                self.pass(pods);
                self.await_whole_daemonset();
            }
            (Step::Rollout { surge }, drained) => {
                self.free_a_place(drained);
                // The rollout's webhook fails open, so it needs replicas that work.
                self.scene.await_install();
                self.scene.await_caches();
                self.begin_drains(&state);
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
                let zone = self.rng.choice(ZONES).unwrap();
                let new = self.add_node(zone);
                self.note(Fact::Replaced(node));
                self.await_one_pod_on(&new);
                eventually("its guard pod", 1, || self.scene.guard_pods_on(&new).len());
            }
            (Step::ReplacePdb, _) => {
                self.scene.delete("poddisruptionbudgets/agent");
                self.pass_for(1);
                self.make_pdb();
            }
            (Step::Unready, _) if !state.down().contains(&any) => {
                self.scene.set_ready(&self.await_one_pod_on(&any), false);
                self.unready_since.insert(any, Instant::now());
                self.scene.await_caches();
            }
            (Step::Kill, _) => self
                .rng
                .choice(self.scene.replicas())
                .unwrap()
                .signal("KILL"),
            _ => self.begin_drains(&state),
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
        self.scene.renew_lease(node);
        self.scene.power_off(node);
        self.scene.set_cordoned(node, false);
        self.pass_for(3);
        self.scene.admin.delete(&format!("{NODE_LEASES}/{node}"));
        let booted = json!({"status": {"nodeInfo": {"bootID": self.rng.u64(..).to_string()}}});
        self.scene
            .admin
            .merge(&format!("/api/v1/nodes/{node}/status"), &booted);
        self.scene.power_on(node);
        self.bring_back(node);
    }
}

fn no_mix_goes_over_the_limit_and_all_drains_end(limit: Limit, daemonset: Value) {
    use Step::*;
    let (seed, rounds) = (setting("SOAK_SEED", 2), setting("SOAK_ROUNDS", 26));
    println!("seed {seed}, {rounds} rounds");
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
            ];
            soak.rng.shuffle(&mut deck);
        }
        let step = deck.pop().unwrap();
        soak.take(step);
        println!(
            "{step:?}: {:?} down, {:?} waiting",
            soak.state().down(),
            soak.waiting
        );
    }

    // No drain is given up now, so a deadlock would show.
    while !soak.waiting.is_empty() {
        let state = soak.state();
        let node = state
            .down()
            .pop_first()
            .expect("drains wait, and no node is down");
        if state.drained.contains(&node) {
            soak.bring_back(&node);
        } else {
            soak.scene.set_ready(&soak.await_one_pod_on(&node), true);
            soak.unready_since.remove(&node);
        }
        soak.let_drains_run();
    }
}

#[test]
fn with_two_nodes_at_a_time() {
    let limit = Limit {
        most_down: 2,
        is_one_zone_at_a_time: false,
    };
    no_mix_goes_over_the_limit_and_all_drains_end(limit, json!({}));
}

#[test]
fn with_one_zone_at_a_time() {
    let limit = Limit {
        most_down: 2,
        is_one_zone_at_a_time: true,
    };
    no_mix_goes_over_the_limit_and_all_drains_end(limit, tolerant());
}
