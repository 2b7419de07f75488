//! What the manual says of `kubectl drain`.

use serde_json::json;
use testbed::{
    Scene,
    process::{Outcome, run},
    tools::Tool,
};

use crate::{assert_has, shared};

fn drain(scene: &Scene, version: &str, flags: &str) -> Outcome {
    let kubectl = Tool::kubernetes("kubectl", version).unwrap().path();
    run(scene.command(kubectl).args(["drain", "worker-0", "--ignore-daemonsets"]).args(flags.split_whitespace()))
}

#[test]
fn only_1_34_evicts_a_linked_pod_and_it_keeps_to_the_budget() {
    let scene = shared(3);
    scene.daemonset("free", 3, json!({}));
    scene.daemonset(
        "agent",
        3,
        json!({"spec": {"template": {"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}}}}),
    );
    scene.budget("agent", json!({"maxUnavailable": 0}));
    scene.await_numbers("agent", [3, 3, 3, 0]);
    let (uids, unbudgeted) = (scene.uids("agent"), scene.uids("free"));

    assert_has(&drain(&scene, "1.33", "").success(), "drained");
    assert_has(&drain(&scene, "1.34", "--pod-selector=!pod-template-generation").success(), "drained");
    assert_has(&drain(&scene, "1.34", "").failure(), "--delete-emptydir-data");
    assert_has(
        &drain(&scene, "1.34", "--delete-emptydir-data --timeout=3s").failure(),
        "violate the pod's disruption budget",
    );
    assert_eq!(scene.uids("agent"), uids);

    scene.merge("poddisruptionbudgets/agent", json!({"spec": {"maxUnavailable": 1}}));
    scene.await_agent(3);
    assert_has(&drain(&scene, "1.34", "--delete-emptydir-data").success(), "evicted");
    // It comes back on the cordoned node.
    scene.await_agent(3);
    assert_eq!((scene.uids("agent").intersection(&uids).count(), scene.uids("free")), (2, unbudgeted));
}
