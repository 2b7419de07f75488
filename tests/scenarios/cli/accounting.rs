//! Whenever a PDB allows fewer or more evictions than its limit, `check` accounts for every pod of the difference.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    objects::{merged, pod_path},
    wait_for,
};

use crate::{assert_has, check, codes, own, shared};

fn pool(scene: &Scene, name: &str, nodes: usize, extra: Value) -> Vec<String> {
    (0..nodes)
        .map(|_| {
            scene.add_node(merged(
                json!({"metadata": {"labels": {"pool": name}}}),
                extra.clone(),
            ))
        })
        .collect()
}

/// Waits for exactly these findings, and returns them.
#[track_caller]
fn await_findings(scene: &Scene, wanted: &str, numbers: [i64; 4]) -> Vec<Value> {
    scene.await_numbers("agent", numbers);
    wait_for(wanted, || {
        scene.resync("agent");
        let report = check(scene, "-o json").json();
        if codes(&report, "/agent").join(" ") == wanted {
            Ok(report["findings"].items().to_vec())
        } else {
            Err(report)
        }
    })
}

fn enter(scene: &mut Scene, case: &str, namespace: &str) {
    scene.enter(&format!("tests/fixtures/cases/{case}.yaml"), namespace);
}

#[test]
fn pods_that_are_missing_pending_or_terminating_are_named() {
    let mut scene = own(0);
    let nodes = pool(&scene, "a", 5, json!({}));

    enter(&mut scene, "pod-security", "psa");
    eventually("the controller's words", true, || {
        check(&scene, "").stdout.contains("violates PodSecurity")
    });
    assert_eq!(
        await_findings(&scene, "MissingPods", [0, 0, 0, 0])[0]["nodes"],
        json!(nodes)
    );
    let outcome = check(&scene, "--fail-on warning");
    assert!(outcome.code == 1 && !outcome.stdout.contains("Healthy"));

    enter(&mut scene, "quota", "quota");
    // A quota can let too many through while pods are being created, so it comes once they all run.
    scene.await_agent(5);
    scene
        .kubectl("create quota pods --hard=pods=3 -n quota")
        .success();
    eventually("the quota to be enforced", true, || {
        scene
            .kubectl("run probe --image=x:1 --dry-run=server -n quota")
            .stderr
            .contains("exceeded quota")
    });
    for pod in scene.pods("agent")[..2].iter() {
        scene.admin.delete(&pod_path(pod));
    }
    eventually("the controller's words", true, || {
        check(&scene, "").stdout.contains("exceeded quota")
    });
    let missing = await_findings(&scene, "MissingPods", [5, 3, 4, 0]).remove(0);
    assert_eq!(
        missing["nodes"],
        json!(
            nodes
                .iter()
                .filter(|node| scene.pods_on(node).is_empty())
                .collect::<Vec<_>>()
        )
    );

    enter(&mut scene, "no-limit", "nolimit");
    scene.await_numbers("agent", [0, 5, 0, 0]);
    assert_has(
        &check(&scene, "").stdout,
        "none of its 5 pods can be evicted",
    );

    enter(&mut scene, "terminating", "term");
    scene.await_agent(5);
    let pod = scene.pods("agent").remove(0);
    scene.admin.merge(
        &pod_path(&pod),
        &json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    scene.admin.delete(&pod_path(&pod));
    let terminating = await_findings(&scene, "TerminatingPods", [5, 4, 4, 0]).remove(0);
    assert_eq!(terminating["pods"], json!([pod.name()]));
    assert_has(terminating["message"].text(), "example.com/hold");
    let explained = scene.cli("explain agent -n term").success();
    assert_has(&explained, "Pods: 5, of which 4 healthy");
    assert_has(&explained, "With 4 healthy");

    let taints = json!([{"key": "eks.amazonaws.com/compute-type", "value": "fargate", "effect": "NoSchedule"}]);
    let serverless = pool(
        &scene,
        "serverless",
        2,
        json!({"spec": {"taints": taints}, "status": {"allocatable": {"pods": "0"}}}),
    );
    enter(&mut scene, "serverless-nodes", "fg");
    eventually("the scheduler's words", true, || {
        check(&scene, "").stdout.contains("Too many pods")
    });
    let pending = await_findings(&scene, "PendingPods PacesNothing", [7, 5, 6, 0]).remove(0);
    assert_eq!(
        pending["nodes"]
            .items()
            .iter()
            .map(Json::text)
            .collect::<BTreeSet<_>>(),
        serverless.iter().map(|node| &**node).collect()
    );
    assert!(!check(&scene, "").stdout.contains("AlwaysAllow"));
}

#[test]
fn dead_nodes_use_it_up_and_a_tainted_one_changes_nothing() {
    let mut scene = own(0);
    let nodes = pool(&scene, "big", 24, json!({}));
    enter(&mut scene, "dead-nodes", "big");
    scene.await_numbers("agent", [24, 24, 22, 2]);
    for node in nodes[..3].iter() {
        scene.kill_node(node);
    }
    scene.set_taints(
        &nodes[3],
        json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
    );
    eventually("the count", 20, || {
        scene.resync("agent")["desiredNumberScheduled"].int()
    });
    let findings = await_findings(&scene, "DeadNodes", [24, 21, 22, 0]);
    assert_eq!(findings[0]["pods"].items().len(), 3);
    let explained = scene.cli("explain ds/agent -n big").success();
    assert_has(&explained, "Pods: 24, of which 21 healthy");
    assert!(!explained.contains("To tolerate"), "{explained}");
}

/// The expected causes come from what is done to each node, and not from the cluster.
#[test]
fn every_cause_at_once_is_accounted_for() {
    let scene = shared(8);
    scene.daemonset("agent", 8, json!({}));
    let most = 4;
    scene.budget("agent", json!({"maxUnavailable": most}));
    eventually("linked pods", 8, || scene.linked("agent"));
    let mut expected = BTreeMap::<String, BTreeSet<String>>::new();
    let (mut scale, mut healthy, mut held) = (8, 8, Vec::new());
    for at in 0..5 {
        let node = format!("worker-{at}");
        let pod = scene.pods_on(&node).remove(0);
        let causes: &[&str] = match at {
            0 => {
                scene.set_ready(&pod, false);
                &["Unready"]
            }
            1 => {
                scene.set_taints(&node, json!([{"key": "busy", "effect": "NoSchedule"}]));
                scale -= 1;
                &[]
            }
            2 => {
                scene.kill_node(&node);
                scale -= 1;
                &["DeadNode"]
            }
            3 => {
                scene.admin.merge(
                    &pod_path(&pod),
                    &json!({"metadata": {"finalizers": ["example.com/hold"]}}),
                );
                scene.admin.delete(&pod_path(&pod));
                held.push(pod.clone());
                &["Terminating"]
            }
            _ => {
                scene.admin.delete(&format!("/api/v1/nodes/{node}"));
                scale -= 1;
                &[]
            }
        };
        for cause in causes {
            expected
                .entry((*cause).into())
                .or_default()
                .insert(pod.name().into());
            healthy -= 1;
        }
    }
    let desired = 8 - most;
    eventually("the count", scale, || {
        scene.resync("agent")["desiredNumberScheduled"].int()
    });
    scene.await_numbers("agent", [8, healthy, desired, (healthy - desired).max(0)]);

    let report = wait_for("the served count", || {
        Some(check(&scene, "-o json").json())
            .filter(|report| report["verdict"] == "Healthy")
            .ok_or("another")
    });
    let accounting = &report["budgets"][0]["accounting"];
    let names = |entry: &Value| {
        entry["pods"]
            .items()
            .iter()
            .map(|name| name.text().to_owned())
            .collect::<BTreeSet<_>>()
    };
    let found: BTreeMap<_, _> = accounting["causes"]
        .items()
        .iter()
        .map(|entry| (entry["cause"].text().to_owned(), names(entry)))
        .collect();
    assert_eq!(found, expected);
    let sum: i64 = accounting["causes"]
        .items()
        .iter()
        .map(|entry| entry["effect"].int())
        .sum();
    assert_eq!(
        (accounting["limitAllows"].int() + sum).max(0),
        report["budgets"][0]["now"]["disruptionsAllowed"].int()
    );
    let text = check(&scene, "").success();
    for pod in expected.values().flatten() {
        assert_has(&text, pod);
    }
    for pod in held.iter() {
        scene
            .admin
            .merge(&pod_path(pod), &json!({"metadata": {"finalizers": null}}));
    }
}
