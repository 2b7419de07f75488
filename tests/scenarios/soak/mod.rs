//! Random changes, faults and racing evictions, checked against a model.
//!
//! `SOAK_SEED` and `SOAK_ROUNDS` steer it; `scripts/soak` sets them for a long run.

mod drains;
mod history;
mod model;

use std::{collections::BTreeSet, env, thread};

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{
    Component, Json, Lease, Scene, eventually,
    objects::{is_healthy, numbers},
    tap::Fault,
};

use self::model::{Limit, Model, Node};
use crate::options;

#[derive(Clone, Copy, Debug)]
enum Strike {
    Nothing,
    KillLeader,
    KillAll,
    FreezeLeader,
    Watches(Fault),
    Restart(Component),
    RevokePermissions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    NodeJoins,
    NodeLeaves,
    Taint,
    Cordon,
    Unready,
    Limit,
    SwitchInstall,
    /// Nodes are deleted while their pods stay, and one joins.
    NodesVanish,
    WidenSelector,
}

struct Soak {
    scene: Scene,
    rng: Rng,
    model: Model,
    /// The pods that nobody but we could be blamed for losing.
    protected: BTreeSet<String>,
    /// The values of the label `pool` that the DaemonSet wants.
    pools: Vec<String>,
    vanished: Vec<String>,
}

fn wanting(pools: &[String]) -> Value {
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": pools}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    json!({"spec": {"updateStrategy": {"type": "OnDelete"}, "template": {"spec": {"nodeSelector": null, "affinity": affinity}}}})
}

impl Soak {
    fn strike(&self, strike: Strike) {
        match strike {
            Strike::Nothing => {}
            Strike::KillLeader => self.scene.leader().signal("KILL"),
            Strike::KillAll => self.scene.begin_outage(),
            Strike::FreezeLeader => self.scene.leader().signal("STOP"),
            Strike::Watches(fault) => self.scene.inject(fault),
            Strike::Restart(component) => self.scene.launch(component),
            Strike::RevokePermissions => drop(
                self.scene
                    .kubectl("delete clusterrolebindings daemonset-scale daemonset-scale:link")
                    .success(),
            ),
        }
    }

    fn relent(&mut self, strike: Strike, change: Change) {
        let Self {
            scene,
            model,
            vanished,
            ..
        } = self;
        scene.end_outage();
        scene.inject(Fault::None);
        for replica in scene.replicas().iter() {
            replica.signal("CONT");
        }
        if let Strike::RevokePermissions = strike {
            scene
                .kubectl(&format!("apply -k {}", model.kustomization()))
                .success();
        }
        if change == Change::SwitchInstall {
            scene.await_install();
            model.is_hands_off.then(|| scene.cli("unlink").success());
        }
        for node in vanished.drain(..) {
            scene.delete(&format!("pods?fieldSelector=spec.nodeName={node}"));
        }
    }

    fn join(&mut self, pool: &str) {
        let node = self
            .scene
            .add_node(json!({"metadata": {"labels": {"pool": pool}}}));
        self.model.nodes.insert(node, Node::default());
    }

    fn make(&mut self, change: Change) {
        let Self {
            scene,
            rng,
            model,
            protected,
            pools,
            vanished,
        } = self;
        let (name, node) = rng.choice(model.nodes.clone()).unwrap();
        let is_spare = node.is_tainted || model.desired() > 3;
        let pod_on = |node: &str| {
            scene
                .pods("agent")
                .into_iter()
                .find(|pod| pod["spec"]["nodeName"] == node)
        };
        match (change, pod_on(&name)) {
            (Change::NodeLeaves, pod) if is_spare => {
                pod.inspect(|pod| assert!(protected.remove(pod.uid())));
                scene.remove_node(&name);
                model.nodes.remove(&name);
            }
            (Change::Taint, _) if is_spare => {
                scene.set_tainted(&name, !node.is_tainted, "agent");
                model.nodes.insert(
                    name,
                    Node {
                        is_tainted: !node.is_tainted,
                        is_bare: false,
                        ..node
                    },
                );
                self.await_count();
            }
            (Change::Cordon, _) => {
                scene.set_cordoned(&name, !node.is_cordoned);
                model.nodes.insert(
                    name,
                    Node {
                        is_cordoned: !node.is_cordoned,
                        ..node
                    },
                );
            }
            (Change::Unready, Some(pod)) => scene.set_ready(&pod, false),
            (Change::Limit, _) => {
                let (pods, percent) = (rng.i64(0..4), rng.i64(0..=100));
                let (limit, most, least) = match rng.u8(..4) {
                    0 => (Limit::MaxUnavailable(pods), json!(pods), Value::Null),
                    1 => (
                        Limit::MaxUnavailablePercent(percent),
                        json!(format!("{percent}%")),
                        Value::Null,
                    ),
                    2 => (Limit::MinAvailable(pods + 1), Value::Null, json!(pods + 1)),
                    _ => (
                        Limit::MinAvailablePercent(percent),
                        Value::Null,
                        json!(format!("{percent}%")),
                    ),
                };
                scene.merge(
                    "poddisruptionbudgets/agent",
                    json!({"spec": {"maxUnavailable": most, "minAvailable": least}}),
                );
                model.limit = limit;
            }
            (Change::SwitchInstall, _) => {
                model.is_hands_off ^= true;
                scene
                    .kubectl(&format!("apply -k {}", model.kustomization()))
                    .success();
            }
            (Change::NodesVanish, _) => {
                while vanished.len() < 3 && model.desired() > 3 {
                    let (name, _) = model.nodes.pop_first().unwrap();
                    pod_on(&name).inspect(|pod| assert!(protected.remove(pod.uid())));
                    scene.admin.delete(&format!("/api/v1/nodes/{name}"));
                    vanished.push(name);
                }
                self.join("worker");
                self.await_count();
            }
            (Change::WidenSelector, _) => {
                let pool = format!("pool-{}", pools.len());
                pools.push(pool.clone());
                for _ in 0..3 {
                    self.join(&pool);
                }
                self.scene.release_pods();
                self.scene.merge("daemonsets/agent", wanting(&self.pools));
            }
            _ => self.join("worker"),
        }
    }

    /// Three clients try to evict every healthy pod. Returns how many they got that the PDB must hold against them.
    fn race(&mut self) -> i64 {
        let mut pods = self.scene.pods("agent");
        pods.retain(is_healthy);
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        self.rng.shuffle(&mut pods);
        let evict = |pods: &[Value]| {
            pods.iter()
                .filter(|pod| self.scene.try_eviction(pod, "").code == 201)
                .cloned()
                .collect::<Vec<_>>()
        };
        let granted: Vec<Value> = thread::scope(|scope| {
            let clients: Vec<_> = pods
                .chunks(pods.len().div_ceil(3).max(1))
                .map(|share| scope.spawn(|| evict(share)))
                .collect();
            clients
                .into_iter()
                .flat_map(|client| client.join().unwrap())
                .collect()
        });
        // A counted pod that will not come back takes its replica with it, as when a Deployment scales down.
        let shrinks = self.model.needs_scale();
        let mut held_against = 0;
        for pod in &granted {
            self.protected.remove(pod.uid());
            let node = self.model.nodes.get_mut(pod["spec"]["nodeName"].text());
            let comes_back = node.is_some_and(|node| {
                node.is_bare = node.is_tainted;
                !node.is_tainted
            });
            held_against += i64::from(comes_back || !shrinks);
        }
        held_against
    }

    /// Waits for the DaemonSet's own count, and wakes its controller while that is wrong, since a node's deletion does
    /// not. A controller that hears of the pod's deletion first, as it can after a restart of kube-apiserver, keeps
    /// counting the node and makes another pod for it.
    fn await_count(&self) {
        let Self { scene, model, .. } = self;
        eventually("the DaemonSet's count", model.desired(), || {
            let desired = scene.get("daemonsets/agent")["status"]["desiredNumberScheduled"].int();
            if desired != model.desired() {
                scene.resync("agent");
            }
            desired
        });
    }

    /// Waits until the cluster is as the model says, with no help for the server.
    fn settle(&mut self) {
        self.await_count();
        let Self {
            scene,
            model,
            protected,
            ..
        } = self;
        eventually(
            "the health of the pods",
            vec![true; model.pods().try_into().unwrap()],
            || {
                scene.release_pods();
                scene
                    .pods("agent")
                    .iter()
                    .map(is_healthy)
                    .collect::<Vec<_>>()
            },
        );
        for replica in scene.replicas() {
            let client = scene.proxied_admin(&replica);
            eventually("a replica's scale", model.desired(), || {
                client.fetch(&scene.view("daemonsets/agent/scale")).body["spec"]["replicas"].int()
            });
        }
        eventually(
            "linked pods",
            usize::try_from(model.linked()).unwrap(),
            || scene.linked("agent"),
        );
        scene.await_numbers("agent", model.numbers());
        let alive = scene.uids("agent");
        assert!(alive.is_superset(protected), "a pod was lost");
        assert_eq!(scene.linked("bystander"), 0);
        *protected = alive;
        scene.hold_new_pods();
    }

    fn round(&mut self, strike: Strike, change: Change, races: bool) {
        let before = self.model.clone();
        self.strike(strike);
        // A restart of kube-apiserver would have ended a recording that began earlier.
        let states = self
            .scene
            .admin
            .record(&self.scene.path("poddisruptionbudgets"));
        self.make(change);
        // Nothing new turns Ready in a race, and the controller may act on the state before the change or after it.
        let most = match change {
            Change::NodesVanish => before.allowed(),
            _ => (before.pods() - before.must_stay().min(self.model.must_stay())).max(0),
        };
        // A replica that does not know yet that it lags serves the old count, while the controller sees the new pods.
        let lags = matches!(
            strike,
            Strike::Watches(Fault::StallWatches) | Strike::FreezeLeader
        );
        let on_old_count = if lags {
            self.model.pods() - before.must_stay()
        } else {
            0
        };
        let widest = before.allowed().max(self.model.allowed()).max(on_old_count);
        let granted = if races && change != Change::WidenSelector || change == Change::NodesVanish {
            self.race()
        } else {
            0
        };
        println!("{strike:?}, {change:?}: {granted} of at most {most} evictions granted");
        assert!(granted <= most, "{before:?}");
        self.relent(strike, change);
        self.settle();
        if [Change::SwitchInstall, Change::Cordon, Change::WidenSelector].contains(&change) {
            let stored: Vec<_> = states.states().iter().map(numbers).collect();
            assert!(
                stored.iter().all(|numbers| numbers[3] <= widest),
                "{stored:?} after {before:?}"
            );
        }

        // A replica that is only now coming back may still fail a read, and then fewer are granted.
        let allowed = self.model.allowed();
        assert!(self.race() <= allowed, "{:?}", self.model);
        self.settle();
    }
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Every change occurs once before any occurs again.
#[test]
fn nothing_widens_a_budget_or_loses_a_pod() {
    use Change::*;
    let changes = [
        NodeJoins,
        NodeLeaves,
        Taint,
        Cordon,
        Unready,
        Limit,
        NodesVanish,
        WidenSelector,
        SwitchInstall,
        SwitchInstall,
    ];
    let (seed, rounds) = (
        setting("SOAK_SEED", 2),
        setting("SOAK_ROUNDS", changes.len() as u64),
    );
    println!("seed {seed}, {rounds} rounds");
    let nodes = (0..6)
        .map(|at| (format!("worker-{at}"), Node::default()))
        .collect();
    let model = Model {
        nodes,
        limit: model::Limit::MaxUnavailable(1),
        is_hands_off: false,
    };
    let scene = Scene::new(
        Lease::pooled(options(), model.kustomization()).for_good(),
        6,
    );
    let pools = vec!["worker".into()];
    scene.daemonset("bystander", 6, json!({}));
    scene.daemonset("agent", 6, wanting(&pools));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    let rng = Rng::with_seed(seed);
    let mut soak = Soak {
        scene,
        rng,
        model,
        protected: BTreeSet::new(),
        pools,
        vanished: Vec::new(),
    };
    let watches =
        [Fault::CutWatches, Fault::StallWatches, Fault::ExpireWatches].map(Strike::Watches);
    let restarts = [Component::ApiServer, Component::ControllerManager].map(Strike::Restart);
    let others = [
        Strike::Nothing,
        Strike::KillLeader,
        Strike::KillAll,
        Strike::FreezeLeader,
        Strike::RevokePermissions,
    ];
    let strikes = [&watches[..], &restarts, &others].concat();
    soak.settle();
    let mut deck = Vec::new();
    for round in 1..=rounds {
        if deck.is_empty() {
            deck = changes.to_vec();
            soak.rng.shuffle(&mut deck);
        }
        let strike = *soak.rng.choice(&strikes).unwrap();
        // Evictions wake the disruption controller, so some rounds go without them to see that we do.
        soak.round(strike, deck.pop().unwrap(), round % 2 == 0);
    }
}
