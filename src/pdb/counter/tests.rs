//! The count against a model that shares no code with it.

use fastrand::Rng;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::*;
use crate::{
    cache::fixture::Fixture,
    names,
    pdb::{install::Install, numbers::Numbers, room::Room},
};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pod {
    Ready,
    Unready,
    Terminating,
    Evicted,
    Unscheduled,
}

#[derive(Debug)]
struct Place {
    is_tainted: bool,
    is_deleted: bool,
    is_reserved: bool,
    pods: Vec<Pod>,
}

#[derive(Debug)]
struct Model {
    places: Vec<Place>,
    floor: i64,
    max_unavailable: i64,
    is_guarded: bool,
}

impl Place {
    fn random(rng: &mut Rng) -> Self {
        use Pod::*;
        let kinds = [
            Ready,
            Ready,
            Ready,
            Ready,
            Ready,
            Unready,
            Terminating,
            Evicted,
            Unscheduled,
        ];
        let pods = rng.choice([0, 1, 1, 1, 1, 2]).unwrap();
        Self {
            is_tainted: rng.u8(..4) == 0,
            is_deleted: rng.u8(..6) == 0,
            is_reserved: rng.u8(..8) == 0,
            pods: (0..pods).map(|_| rng.choice(kinds).unwrap()).collect(),
        }
    }

    fn has_bound_pod(&self) -> bool {
        self.pods.iter().any(|pod| *pod != Pod::Unscheduled)
    }

    fn serves(&self) -> bool {
        self.pods.contains(&Pod::Ready)
    }
}

impl Model {
    fn places(&self, chosen: impl Fn(&Place) -> bool) -> i64 {
        self.places
            .iter()
            .map(|place| i64::from(chosen(place)))
            .sum()
    }

    /// How many more nodes may go down.
    fn room(&self) -> i64 {
        let is_counted = |place: &Place| {
            !place.is_tainted || place.has_bound_pod() || self.is_guarded && place.is_reserved
        };
        let present = self.places(|place| !place.is_deleted && is_counted(place));
        let lost =
            self.places(|place| place.is_deleted && place.has_bound_pod() && !place.serves());
        let up = self.places(|place| {
            !place.is_deleted && place.serves() && !(self.is_guarded && place.is_reserved)
        });
        let all = present.max(self.floor) + if self.is_guarded { 0 } else { lost };
        (self.max_unavailable - (all - up)).clamp(0, up)
    }

    fn cluster(&self, now: Timestamp) -> Fixture {
        let mut cluster = Fixture::new(Install::default());
        cluster.set_clock(now);
        cluster.add("a", 0, 0);
        let mut evicted = BTreeMap::new();
        let mut reserved = Vec::new();
        for (at, place) in self.places.iter().enumerate() {
            let node = format!("node-{at}");
            let taints = Vec::from_iter(
                place
                    .is_tainted
                    .then(|| json!({"key": "busy", "effect": "NoSchedule"})),
            );
            if !place.is_deleted {
                cluster.put_node(&node, json!({"taints": taints}));
                reserved.extend(place.is_reserved.then(|| node.clone()));
            }
            for (number, pod) in place.pods.iter().enumerate() {
                let name = format!("a-{at}-{number}");
                let pinned = json!({"key": "metadata.name", "operator": "In", "values": [node]});
                let required = json!({"nodeSelectorTerms": [{"matchFields": [pinned]}]});
                let is_ready = ![Pod::Unready, Pod::Unscheduled].contains(pod);
                let changes = json!({
                    "metadata": {"deletionTimestamp": (*pod == Pod::Terminating).then_some(Time(now))},
                    "spec": {
                        "nodeName": (*pod != Pod::Unscheduled).then_some(&node),
                        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
                    },
                    "status": {"conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]},
                });
                cluster.put_custom_pod("a", &name, changes);
                evicted.extend((*pod == Pod::Evicted).then_some((name, Time(now))));
            }
        }
        cluster.reserve(&Vec::from_iter(reserved.iter().map(String::as_str)));
        let annotations = json!({
            names::FLOOR_ANNOTATION: self.floor.to_string(),
            names::GUARD_ANNOTATION: self.is_guarded.to_string(),
        });
        cluster.put_daemonset(
            "a",
            annotations,
            self.places(|place| !place.is_deleted && !place.is_tainted),
        );
        cluster.put_pdb(
            "a",
            json!({"maxUnavailable": self.max_unavailable}),
            json!({"disruptedPods": evicted}),
        );
        cluster
    }
}

#[test]
fn the_room_is_the_limit_less_the_nodes_that_are_down() {
    let now = Timestamp::from_second(1_800_000_000).unwrap();
    let mut rooms = BTreeSet::new();
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let places = Vec::from_iter((0..rng.usize(1..9)).map(|_| Place::random(&mut rng)));
        let model = Model {
            places,
            floor: rng.i64(-8..9).max(0),
            max_unavailable: rng.i64(0..7),
            is_guarded: rng.bool(),
        };
        if model.places.iter().all(|place| place.pods.is_empty()) {
            continue;
        }

        let cluster = model.cluster(now);
        let snapshot = cluster.snapshot();
        let coverage = snapshot
            .coverage(snapshot.pdbs().get("n", "a").unwrap())
            .unwrap();
        let count = coverage
            .count(&Workloads::default(), Purpose::Decision, now)
            .unwrap();
        let room = model.room();
        assert_eq!(
            count.numbers().disruptions_allowed,
            room,
            "seed {seed}: {model:#?}"
        );
        let shortage = |cost| Room::of(&count).shortage(None, cost);
        assert!(
            shortage(room + 1).is_some() && (room == 0 || shortage(room).is_none()),
            "seed {seed}"
        );
        assert_eq!(Room::of(&count).size(), room, "seed {seed}");

        let size = |gap: &Gap| match gap.cause {
            Cause::BelowFloor(nodes) | Cause::Unseen(nodes) => nodes,
            _ => 1,
        };
        assert_eq!(
            count.gaps.iter().map(size).sum::<i64>(),
            count.expected - count.healthy(),
            "seed {seed}"
        );
        rooms.insert(room);
    }
    assert_eq!(rooms, (0..=6).collect());
}

#[test]
fn a_deleted_nodes_ready_pod_shows_in_the_status_and_does_not_widen_a_percentage() {
    let mut cluster = Fixture::new(Install::default());
    cluster.add("a", 10, 0);
    cluster.put_pdb("a", json!({"minAvailable": "50%"}), json!({}));
    for at in 0..6 {
        cluster.delete_node(&format!("node-{at}"));
    }
    let snapshot = cluster.snapshot();
    let coverage = snapshot
        .coverage(snapshot.pdbs().get("n", "a").unwrap())
        .unwrap();
    let numbers = coverage
        .count(&Workloads::default(), Purpose::Status, Timestamp::now())
        .unwrap()
        .numbers();
    assert_eq!(
        numbers,
        Numbers {
            expected_pods: 10,
            current_healthy: 10,
            desired_healthy: 8,
            disruptions_allowed: 2
        }
    );
}
