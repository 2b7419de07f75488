//! `check` and the live PDB agree, with links and without.

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    objects::{merged, workload},
};

use crate::{check, shared, shared_with};

const PDBS: [&str; 4] = ["integer", "mixed", "opted-out", "plain"];

fn assert_agreement(scene: &Scene) {
    for name in PDBS {
        scene.daemonset(name, 4, json!({}));
    }
    scene.create(
        "deployments",
        &merged(workload("web"), json!({"spec": {"replicas": 2}})),
    );
    scene.await_pods("web", 2);
    let both =
        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["mixed", "web"]}]});
    scene.merge(
        "daemonsets/opted-out",
        json!({"metadata": {"annotations": {"daemonset-scale.io/link": "false"}}}),
    );
    scene.budget("integer", json!({"minAvailable": 2}));
    scene.budget("mixed", json!({"minAvailable": "50%", "selector": both}));
    scene.budget("opted-out", json!({"maxUnavailable": 1}));
    scene.budget("plain", json!({"maxUnavailable": "30%"}));

    scene.set_cordoned("worker-0", true);
    scene.set_tainted("worker-1", true, "plain");
    scene.set_ready(&scene.pods("plain")[0], false);
    eventually("what the PDBs expect", [4, 6, 4, 4].map(Some), || {
        PDBS.map(|name| {
            scene.resync(name);
            scene.numbers(name).map(|numbers| numbers[0])
        })
    });

    let foreseen = |budget: &Value| {
        budget["withScale"] == budget["now"] && budget["podsLinked"] == budget["podsToLink"]
    };
    eventually("the PDBs that check foresees", PDBS, || {
        let report = check(scene, "-o json").json();
        Vec::from_iter(
            report["budgets"]
                .items()
                .iter()
                .filter(|budget| foreseen(budget))
                .map(|budget| budget["name"].text().to_owned()),
        )
    });
}

#[test]
fn by_default() {
    assert_agreement(&shared(4));
}

#[test]
fn webhook_only() {
    assert_agreement(&shared_with(crate::WEBHOOK_ONLY, 4));
}
