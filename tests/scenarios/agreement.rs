//! `check` and the live PDB agree, in every install.

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    objects::{merged, workload},
};

use crate::{COUNTING, HANDS_OFF, bare, check, shared, shared_with};

const PDBS: [&str; 4] = ["integer", "mixed", "opted-out", "plain"];

/// For each of [`PDBS`], the pods that it expects, or `None` if it is `SyncFailed`.
fn assert_agreement(scene: &Scene, expected: [Option<i64>; 4]) {
    for name in PDBS {
        scene.daemonset(name, 4, json!({}));
    }
    scene.create("deployments", &merged(workload("web"), json!({"spec": {"replicas": 2}})));
    scene.await_pods("web", 2);
    let both = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["mixed", "web"]}]});
    scene.merge("daemonsets/opted-out", json!({"metadata": {"annotations": {"daemonset-scale.io/link": "false"}}}));
    scene.budget("integer", json!({"minAvailable": 2}));
    scene.budget("mixed", json!({"minAvailable": "50%", "selector": both}));
    scene.budget("opted-out", json!({"maxUnavailable": 1}));
    scene.budget("plain", json!({"maxUnavailable": "30%"}));

    scene.set_cordoned("worker-0", true);
    scene.set_tainted("worker-1", true, "plain");
    scene.set_ready(&scene.pods("plain")[0], false);
    eventually("what the PDBs expect", expected, || {
        PDBS.map(|name| {
            scene.resync(name);
            scene.numbers(name).map(|numbers| numbers[0])
        })
    });

    let foreseen = |budget: &Value| match budget["state"].text() {
        "SyncFailed" => budget["withScale"].is_null(),
        _ => budget["withScale"] == budget["now"] && budget["podsLinked"] == budget["podsToLink"],
    };
    eventually("the PDBs that check foresees", PDBS, || {
        let report = check(scene, "-o json").json();
        Vec::from_iter(
            report["budgets"].items().iter().filter(|it| foreseen(it)).map(|it| it["name"].text().to_owned()),
        )
    });
}

#[test]
fn by_default() {
    assert_agreement(&shared(4), [Some(4), Some(5), None, Some(3)]);
}

#[test]
fn counting_misscheduled_pods() {
    assert_agreement(&shared_with(COUNTING, 4), [Some(4), Some(6), None, Some(4)]);
}

#[test]
fn hands_off() {
    assert_agreement(&shared_with(HANDS_OFF, 4), [Some(4), Some(5), Some(3), Some(3)]);
}

#[test]
fn webhook_only() {
    assert_agreement(&shared_with(crate::RECOMMENDED, 4), [Some(4), Some(6), Some(4), Some(4)]);
}

#[test]
fn read_only() {
    let scene = bare(4);
    scene.install("manifests/overlays/read-only");
    assert_agreement(&scene, [Some(4), None, None, None]);
}
