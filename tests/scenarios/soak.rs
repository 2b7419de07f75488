//! Random changes, faults and racing evictions, checked against a model that shares no code with the product.
//!
//! `SOAK_SEED` and `SOAK_ROUNDS` steer it; `scripts/soak` sets them for a long run.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, thread,
};

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{Component, Json, Scene, eventually, objects::is_healthy, tap::Fault};

use crate::own;

#[derive(Clone, Copy, Debug)]
enum Limit {
    MaxUnavailable(i64),
    MaxUnavailablePercent(i64),
    MinAvailable(i64),
    MinAvailablePercent(i64),
}

#[derive(Clone, Debug)]
struct Model {
    /// Whether each node is tainted.
    nodes: BTreeMap<String, bool>,
    /// A tainted node keeps its pod until that is evicted, and then gets no other.
    bare_nodes: BTreeSet<String>,
    limit: Limit,
}

impl Model {
    fn scale(&self) -> i64 {
        self.nodes.values().map(|is_tainted| i64::from(!is_tainted)).sum()
    }

    fn pods(&self) -> usize {
        self.nodes.len() - self.bare_nodes.len()
    }

    fn needs_link(&self) -> bool {
        !matches!(self.limit, Limit::MinAvailable(_))
    }

    fn must_stay(&self) -> i64 {
        let share = |percent| (0..).find(|pods| pods * 100 >= percent * self.scale()).unwrap();
        match self.limit {
            Limit::MaxUnavailable(pods) => (self.scale() - pods).max(0),
            Limit::MaxUnavailablePercent(percent) => self.scale() - share(percent),
            Limit::MinAvailable(pods) => pods,
            Limit::MinAvailablePercent(percent) => share(percent),
        }
    }

    /// With every pod healthy.
    fn numbers(&self) -> [i64; 4] {
        let pods = i64::try_from(self.pods()).unwrap();
        [if self.needs_link() { self.scale() } else { pods }, pods, self.must_stay(), (pods - self.must_stay()).max(0)]
    }
}

#[derive(Clone, Copy, Debug)]
enum Strike {
    Nothing,
    KillLeader,
    KillAll,
    FreezeLeader,
    Watches(Fault),
    Restart(Component),
    RevokeRights,
}

struct Soak {
    scene: Scene,
    rng: Rng,
    model: Model,
    /// The pods that nobody but we could be blamed for losing.
    protected: BTreeSet<String>,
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
            Strike::RevokeRights => {
                drop(self.scene.kubectl("delete clusterrolebindings daemonset-scale daemonset-scale:link").success())
            }
        }
    }

    fn relent(&self, strike: Strike) {
        self.scene.end_outage();
        self.scene.inject(Fault::None);
        self.scene.replicas().iter().for_each(|replica| replica.signal("CONT"));
        if let Strike::RevokeRights = strike {
            self.scene.kubectl("apply -k manifests").success();
        }
    }

    /// Returns what it did.
    fn change(&mut self) -> String {
        let Self { scene, rng, model, protected } = self;
        let (node, is_tainted) = rng.choice(model.nodes.clone()).unwrap();
        let is_spare = is_tainted || model.scale() > 3;
        let pod = scene.pods("agent").into_iter().find(|pod| pod["spec"]["nodeName"] == node);
        match (rng.u8(..6), pod) {
            (0, pod) if is_spare => {
                pod.inspect(|pod| assert!(protected.remove(pod.uid())));
                scene.remove_node(&node);
                model.nodes.remove(&node);
                model.bare_nodes.remove(&node);
                format!("{node} leaves")
            }
            (1 | 2, _) if is_spare => {
                scene.set_tainted(&node, !is_tainted, "agent");
                model.nodes.insert(node.clone(), !is_tainted);
                model.bare_nodes.remove(&node);
                let scale = model.scale();
                eventually("the DaemonSet's count", scale, || scene.resync("agent")["desiredNumberScheduled"].int());
                format!("{node} is tainted: {}", !is_tainted)
            }
            (3, Some(pod)) => {
                scene.set_ready(&pod, false);
                format!("the pod on {node} turns unready")
            }
            (4, _) => {
                let (pods, percent) = (rng.i64(0..4), rng.i64(0..=100));
                let (limit, most, least) = match rng.u8(..4) {
                    0 => (Limit::MaxUnavailable(pods), json!(pods), Value::Null),
                    1 => (Limit::MaxUnavailablePercent(percent), json!(format!("{percent}%")), Value::Null),
                    2 => (Limit::MinAvailable(pods + 1), Value::Null, json!(pods + 1)),
                    _ => (Limit::MinAvailablePercent(percent), Value::Null, json!(format!("{percent}%"))),
                };
                scene.merge(
                    "poddisruptionbudgets/agent",
                    json!({"spec": {"maxUnavailable": most, "minAvailable": least}}),
                );
                model.limit = limit;
                format!("the budget becomes {limit:?}")
            }
            _ => {
                let node = scene.add_node(json!({}));
                model.nodes.insert(node.clone(), false);
                format!("{node} joins")
            }
        }
    }

    /// Three clients try to evict every healthy pod. Returns how many they got.
    fn race(&mut self) -> i64 {
        let mut pods = self.scene.pods("agent");
        pods.retain(is_healthy);
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        self.rng.shuffle(&mut pods);
        let evict =
            |pods: &[Value]| pods.iter().filter(|pod| self.scene.evict(pod) == 201).cloned().collect::<Vec<_>>();
        let granted: Vec<Value> = thread::scope(|scope| {
            let clients: Vec<_> =
                pods.chunks(pods.len().div_ceil(3).max(1)).map(|share| scope.spawn(|| evict(share))).collect();
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        });
        for pod in &granted {
            let node = pod["spec"]["nodeName"].text();
            self.protected.remove(pod.uid());
            self.model.bare_nodes.extend(self.model.nodes[node].then(|| node.to_owned()));
        }
        granted.len().try_into().unwrap()
    }

    /// Waits until the cluster is as the model says, with nobody's help.
    fn settle(&mut self) {
        let Self { scene, model, protected, .. } = self;
        eventually("the health of the pods", vec![true; model.pods()], || {
            scene.release_pods();
            scene.pods("agent").iter().map(is_healthy).collect::<Vec<_>>()
        });
        for replica in scene.replicas() {
            let client = scene.proxied_admin(&replica);
            eventually("a replica's scale", model.scale(), || {
                client.fetch(&scene.view("daemonsets/agent/scale")).body["spec"]["replicas"].int()
            });
        }
        eventually("linked pods", if model.needs_link() { model.pods() } else { 0 }, || scene.linked("agent"));
        scene.await_numbers("agent", model.numbers());
        let alive = scene.uids("agent");
        assert!(alive.is_superset(protected), "a pod was lost");
        assert_eq!(scene.linked("bystander"), 0);
        *protected = alive;
        scene.hold_new_pods();
    }
}

#[test]
fn nothing_breaks_the_invariants() {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse::<u64>().expect(name));
    let (seed, rounds) = (setting("SOAK_SEED", 2), setting("SOAK_ROUNDS", 8));
    println!("seed {seed}, {rounds} rounds");
    let scene = own(6);
    scene.daemonset("bystander", 6, json!({}));
    scene.budgeted_agent(6);
    let nodes = (0..6).map(|at| (format!("worker-{at}"), false)).collect();
    let model = Model { nodes, bare_nodes: BTreeSet::new(), limit: Limit::MaxUnavailable(1) };
    let mut soak = Soak { scene, rng: Rng::with_seed(seed), model, protected: BTreeSet::new() };
    let watches = [Fault::CutWatches, Fault::StallWatches, Fault::ExpireWatches].map(Strike::Watches);
    let restarts = [Component::ApiServer, Component::ControllerManager].map(Strike::Restart);
    let others = [Strike::Nothing, Strike::KillLeader, Strike::KillAll, Strike::FreezeLeader, Strike::RevokeRights];
    let strikes = [&watches[..], &restarts, &others].concat();
    soak.settle();
    for round in 1..=rounds {
        let (strike, before) = (*soak.rng.choice(&strikes).unwrap(), soak.model.clone());
        soak.strike(strike);
        let change = soak.change();
        // Nothing new turns Ready in a race, and the controller may act on the state before the change or after it.
        let most = (before.numbers()[1] - before.must_stay().min(soak.model.must_stay())).max(0);
        // Evictions wake the disruption controller, so some rounds go without them to see that we do.
        let granted = if round % 2 == 0 { soak.race() } else { 0 };
        println!("round {round}: {strike:?}, {change}; {granted} of at most {most} evictions granted");
        assert!(granted <= most, "seed {seed}: {before:?}");
        soak.relent(strike);
        soak.settle();

        // A replica that is only now coming back may still fail a read, and then fewer are granted.
        let allowed = soak.model.numbers()[3];
        assert!(soak.race() <= allowed, "seed {seed}: {:?}", soak.model);
        soak.settle();
    }
}
