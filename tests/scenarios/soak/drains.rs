//! Random drains, uncordons, deleted nodes, unready pods and killed replicas, against a model of the drain guard.

use std::{collections::BTreeMap, thread};

use fastrand::Rng;
use serde_json::json;
use testbed::{Lease, Scene, eventually, objects::is_healthy};

use super::setting;
use crate::options;

const MAX_UNAVAILABLE: usize = 2;

#[derive(Clone, Copy, Debug, Default)]
struct Node {
    is_draining: bool,
    is_drained: bool,
    is_unready: bool,
}

/// This shares no code with the product.
#[derive(Debug)]
struct Model(BTreeMap<String, Node>);

impl Model {
    fn down(&self) -> usize {
        self.0
            .values()
            .filter(|node| node.is_drained || node.is_unready)
            .count()
    }

    fn waiting(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, node)| node.is_draining && !node.is_drained)
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn may_go(&self, node: &str) -> bool {
        self.0[node].is_unready || self.down() < MAX_UNAVAILABLE
    }

    /// The drains of one pass were at once, so it is enough that some order allows them.
    fn admit(&mut self, mut nodes: Vec<String>) {
        nodes.sort_by_key(|node| self.0[node].is_unready);
        for name in nodes {
            assert!(self.may_go(&name), "{name} went over the limit: {self:?}");
            self.0.entry(name).and_modify(|node| node.is_drained = true);
        }
    }
}

/// All waiting drains ask at once, again and again, until none is left that has room.
fn let_drains_run(scene: &Scene, model: &mut Model) {
    eventually("drains that have room", false, || {
        let admitted = thread::scope(|scope| {
            // 404 follows an admission whose answer was lost.
            let ask = |node: String| {
                scope.spawn(move || {
                    [201, 404]
                        .contains(&scene.evict_guard_pod(&node, "").code)
                        .then_some(node)
                })
            };
            Vec::from_iter(model.waiting().into_iter().map(ask))
                .into_iter()
                .filter_map(|asking| asking.join().unwrap())
                .collect()
        });
        model.admit(admitted);
        model.waiting().iter().any(|node| model.may_go(node))
    });
}

/// A replica may act on a cache that is up to 15 s old, so a change counts once both have it.
fn await_caches(scene: &Scene) {
    let now = k8s_openapi::jiff::Timestamp::now().as_second() as f64;
    for (replica, resource) in scene
        .replicas()
        .iter()
        .flat_map(|replica| [(replica, "pods"), (replica, "nodes")])
    {
        let series = format!("cache_confirmed_timestamp_seconds{{resource={resource:?}");
        eventually("a replica's cache", true, || {
            replica.try_metric(&series).is_some_and(|at| at > now)
        });
    }
}

fn bring_back(scene: &Scene, model: &mut Model, name: &str) {
    scene.set_ready(&scene.pods_on(name)[0], true);
    scene.set_cordoned(name, false);
    model.0.insert(name.into(), Node::default());
    eventually("its guard pod", true, || {
        scene.guard_pod(name).is_some() && !scene.reserved().iter().any(|reserved| reserved == name)
    });
}

/// `SOAK_INSTALL` names another kustomization with the guard.
#[test]
fn no_drain_goes_over_the_limit_and_all_end() {
    let (seed, rounds) = (setting("SOAK_SEED", 2), setting("SOAK_ROUNDS", 14));
    println!("seed {seed}, {rounds} rounds");
    let mut rng = Rng::with_seed(seed);
    let install = std::env::var("SOAK_INSTALL").map_or("manifests", |folder| folder.leak());
    let scene = Scene::new(Lease::pooled(options(), install).for_good(), 7);
    scene.guarded_agent(7, json!({"maxUnavailable": MAX_UNAVAILABLE}));
    let mut model = Model(
        (0..7)
            .map(|at| (format!("worker-{at}"), Node::default()))
            .collect(),
    );

    let mut deck = Vec::new();
    for _ in 0..rounds {
        if deck.is_empty() {
            deck = vec![
                "drain", "drain", "uncordon", "uncordon", "delete", "unready", "kill",
            ];
            rng.shuffle(&mut deck);
        }
        let step = deck.pop().unwrap();
        let is_down = |node: &Node| node.is_drained || node.is_unready;
        let down = Vec::from_iter(
            model
                .0
                .iter()
                .filter(|(_, node)| is_down(node))
                .map(|(name, _)| name.clone()),
        );
        let any = rng.choice(model.0.keys()).unwrap().clone();
        match (step, rng.choice(down)) {
            ("uncordon", node) => bring_back(&scene, &mut model, &node.unwrap_or(any)),
            ("delete", Some(node)) => {
                let new = scene.add_node(json!({}));
                eventually("the new node's pods", true, || {
                    scene.pods_on(&new).iter().any(is_healthy) && scene.guard_pod(&new).is_some()
                });
                scene.admin.delete(&format!("/api/v1/nodes/{node}"));
                model.0.remove(&node);
                model.0.insert(new, Node::default());
            }
            ("unready", _) => {
                scene.set_ready(&scene.pods_on(&any)[0], false);
                model.0.entry(any).and_modify(|node| node.is_unready = true);
                await_caches(&scene);
            }
            ("kill", _) => rng.choice(scene.replicas()).unwrap().signal("KILL"),
            _ => {
                for (name, node) in model.0.iter_mut().filter(|_| rng.bool()) {
                    scene.set_cordoned(name, true);
                    node.is_draining = true;
                }
            }
        }
        let_drains_run(&scene, &mut model);
        println!(
            "{step}: {} down, {} waiting",
            model.down(),
            model.waiting().len()
        );
    }

    while !model.waiting().is_empty() {
        let down = model
            .0
            .iter()
            .find(|(_, node)| node.is_drained || node.is_unready)
            .map(|(name, _)| name.clone());
        bring_back(&scene, &mut model, &down.unwrap());
        let_drains_run(&scene, &mut model);
    }
}
