//! A guarded PDB holds its DaemonSet's rollout, and no other.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use testbed::{
    GUARD_WEBHOOK, Json, NAMESPACE, Scene, client::JSON_PATCH, eventually, guard::in_zone,
    holds_for, objects::is_healthy,
};

use crate::{assert_has, bare, check, codes, helm_install, own};

const CONDITION: &str = "daemonset-scale.io/RolloutWaiting";

fn await_rollout(scene: &Scene, name: &str) {
    scene
        .kubectl(&format!(
            "rollout status daemonset/{name} -n {} --timeout=170s",
            scene.namespace
        ))
        .success();
}

fn restart(scene: &Scene, name: &str) {
    scene
        .kubectl(&format!(
            "rollout restart daemonset/{name} -n {}",
            scene.namespace
        ))
        .success();
}

/// The zones that had a pod down, each time that those changed. `states` follow `before`.
fn zones_down(
    before: Vec<Value>,
    states: Vec<Value>,
    zone_of: impl Fn(&str) -> char,
) -> Vec<String> {
    let nodes = BTreeSet::from_iter(
        before
            .iter()
            .map(|pod| pod["spec"]["nodeName"].text().to_owned()),
    );
    let mut pods = BTreeMap::from_iter(before.into_iter().map(|pod| (pod.uid().to_owned(), pod)));
    let mut timeline = Vec::new();
    for state in states {
        pods.insert(state.uid().into(), state);
        let is_down = |node: &&String| {
            !pods
                .values()
                .any(|pod| pod["spec"]["nodeName"] == **node && is_healthy(pod))
        };
        let zones = BTreeSet::from_iter(nodes.iter().filter(is_down).map(|node| zone_of(node)));
        timeline.extend((!zones.is_empty()).then(|| String::from_iter(zones)));
    }
    timeline.dedup();
    timeline
}

#[test]
fn it_goes_a_zone_at_a_time_says_why_it_waits_and_can_be_undone() {
    let scene = own(0);
    let zone_of = |node: &str| {
        node.rsplit('-')
            .next()
            .and_then(|at| ['a', 'b', 'c'].get(at.parse::<usize>().ok()? / 2).copied())
            .unwrap()
    };
    for zone in ["a", "a", "b", "b", "c", "c"] {
        scene.add_node(in_zone(zone));
    }
    let case = "tests/fixtures/cases/zone-rollout.yaml";
    scene.shell(&format!("sed 's/^    spec: {{/&nodeSelector: {{pool: worker}}, /' {case} | kubectl apply -n {} -f -", scene.namespace)).success();
    scene.await_guard_pods(6);
    scene.await_guarded_rollout("a");
    scene.await_numbers("a", [6, 6, 0, 6]);
    assert_eq!(codes(&check(&scene, "-o json").json(), "/a"), [""; 0]);

    for most in [json!(3), json!("100%")] {
        scene.merge("daemonsets/a", json!({"spec": {"minReadySeconds": 1, "updateStrategy": {"rollingUpdate": {"maxUnavailable": most}}}}));
        let (states, before) = (scene.admin.record(&scene.path("pods")), scene.pods("a"));
        restart(&scene, "a");
        await_rollout(&scene, "a");
        eventually("the zones that were down", ["a", "b", "c"], || {
            let mut turns = zones_down(before.clone(), states.states(), zone_of);
            turns.sort();
            turns
        });
    }

    // The new pods of the first zone never turn Ready.
    scene.hold_new_pods();
    restart(&scene, "a");
    let why = "Only one topology.kubernetes.io/zone may be down at a time";
    eventually("the condition", true, || {
        scene.get("daemonsets/a").condition(CONDITION)["message"]
            .text()
            .contains(why)
    });
    eventually("the view", true, || {
        scene.admin.get(&scene.view("daemonsets/a"))["status"]["rolloutWaiting"]
            .text()
            .contains(why)
    });
    for command in ["check", "explain ds/a", "explain pdb/a"] {
        eventually(command, true, || {
            scene
                .cli(&format!("{command} -n {}", scene.namespace))
                .stdout
                .contains("DaemonSet a has pods left to replace")
        });
    }
    let healthy = || scene.pods("a").iter().filter(|pod| is_healthy(pod)).count();
    eventually("healthy pods", 4, healthy);
    let held = scene.uids("a");
    scene
        .kubectl(&format!("rollout undo daemonset/a -n {}", scene.namespace))
        .success();
    eventually("the pods that stay", 4, || {
        scene.uids("a").intersection(&held).count()
    });
    scene.release_pods();
    await_rollout(&scene, "a");
    eventually("the condition", Value::Null, || {
        scene.get("daemonsets/a").condition(CONDITION).clone()
    });
}

#[test]
fn only_a_guarded_one_waits_for_a_server_that_is_down_and_it_goes_on_by_itself() {
    let scene = bare(2);
    helm_install(&scene, NAMESPACE, "--set apiService.enabled=false");
    assert_eq!(
        scene.admin.get(GUARD_WEBHOOK)["webhooks"][1]["rules"],
        Value::Null
    );
    scene.daemonset("other", 2, json!({}));
    scene.guarded_agent(2, json!({"maxUnavailable": 0}));
    scene.await_guarded_rollout("agent");

    // Neither an upgrade nor a thief can change what it is called for.
    let listed = scene.admin.get(GUARD_WEBHOOK)["webhooks"][1].take();
    let us = scene.client_as(NAMESPACE, "daemonset-scale");
    let position = |name| {
        listed["matchConditions"]
            .items()
            .iter()
            .position(|condition| condition["name"] == name)
            .unwrap()
    };
    for (field, value) in [
        ("rules/0/operations".into(), json!(["CREATE"])),
        (
            format!(
                "matchConditions/{}/expression",
                position("the-daemonset-controller")
            ),
            json!("true"),
        ),
        (
            format!(
                "matchConditions/{}/expression",
                position("a-guarded-daemonset")
            ),
            json!("true"),
        ),
    ] {
        let patch =
            json!([{"op": "replace", "path": format!("/webhooks/1/{field}"), "value": value}]);
        assert_has(
            us.patch(&format!("{GUARD_WEBHOOK}?dryRun=All"), JSON_PATCH, &patch)
                .message(),
            "may only list DaemonSets",
        );
    }
    for status in [
        json!({"numberReady": 9}),
        json!({"conditions": [{"type": "Other", "status": "True"}]}),
    ] {
        let path = scene.path("daemonsets/agent/status?dryRun=All");
        assert_has(
            us.patch(&path, testbed::client::MERGE, &json!({"status": status}))
                .message(),
            "daemonset-scale may only",
        );
    }
    scene.begin_outage();
    scene
        .helm(
            "upgrade daemonset-scale manifests/chart -n daemonset-scale --reuse-values --no-hooks",
        )
        .success();
    assert_eq!(scene.admin.get(GUARD_WEBHOOK)["webhooks"][1], listed);

    let old = scene.uids("agent");
    restart(&scene, "agent");
    restart(&scene, "other");
    await_rollout(&scene, "other");
    holds_for(3, "the guarded pods", old.clone(), || scene.uids("agent"));
    // By then the controller's back-off is longer than this test's patience.
    for _ in 0..20 {
        let failures = || {
            scene
                .log("kube-apiserver")
                .matches("failing closed rollout")
                .count()
        };
        let before = failures();
        eventually("another refusal", true, || {
            scene.resync("agent");
            failures() > before
        });
    }
    assert_eq!(scene.uids("agent"), old);
    scene.end_outage();
    await_rollout(&scene, "agent");
}
