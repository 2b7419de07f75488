//! A budget does not care who owns the pod.

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    objects::{is_healthy, merged, template, workload},
};

use crate::{HANDS_OFF, assert_never_failed, shared, shared_with};

const KINDS: [&str; 4] = ["deployment", "statefulset", "widget", "daemonset"];

fn prepared() -> Scene {
    let scene = shared(5);
    scene.define("Widget");
    scene.refresh_discovery();
    scene
}

/// Five pods with the label `app=NAME`. For a custom resource, this stands in for its controller.
pub fn start(scene: &Scene, kind: &str, name: &str) {
    let five = json!({"spec": {"replicas": 5}});
    let object = match kind {
        "daemonset" => workload(name),
        "deployment" => merged(workload(name), five),
        "statefulset" => merged(
            merged(workload(name), five),
            json!({"spec": {"podManagementPolicy": "Parallel"}}),
        ),
        _ => merged(
            five,
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}}),
        ),
    };
    let made = scene.create(&format!("{kind}s"), &object);
    if made["apiVersion"] == "example.com/v1" {
        let owner = json!({"apiVersion": made["apiVersion"], "kind": made["kind"], "name": name, "uid": made.uid(), "controller": true});
        let pod = merged(
            template(name),
            json!({"metadata": {"generateName": format!("{name}-"), "ownerReferences": [owner]}}),
        );
        for _ in 0..5 {
            scene.create("pods", &pod);
        }
    }
}

struct Case {
    spec: Value,
    unready: usize,
    numbers: [i64; 4],
    /// For the unready pods first.
    answers: [u16; 5],
}

fn cases() -> Vec<Case> {
    const Y: u16 = 201;
    const N: u16 = 429;
    let case = |spec, unready, numbers, answers| Case {
        spec,
        unready,
        numbers,
        answers,
    };
    let policy = |policy| json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": policy});
    vec![
        case(json!({"maxUnavailable": 0}), 0, [5, 5, 5, 0], [N; 5]),
        case(
            json!({"maxUnavailable": 2}),
            0,
            [5, 5, 3, 2],
            [Y, Y, N, N, N],
        ),
        case(json!({"maxUnavailable": "0%"}), 0, [5, 5, 5, 0], [N; 5]),
        case(
            json!({"maxUnavailable": "21%"}),
            0,
            [5, 5, 3, 2],
            [Y, Y, N, N, N],
        ),
        case(json!({"maxUnavailable": "100%"}), 0, [5, 5, 0, 5], [Y; 5]),
        case(json!({"minAvailable": 0}), 0, [5, 5, 0, 5], [Y; 5]),
        case(json!({"minAvailable": 4}), 0, [5, 5, 4, 1], [Y, N, N, N, N]),
        case(
            json!({"minAvailable": "41%"}),
            0,
            [5, 5, 3, 2],
            [Y, Y, N, N, N],
        ),
        case(json!({"minAvailable": "100%"}), 0, [5, 5, 5, 0], [N; 5]),
        case(
            json!({"maxUnavailable": 2}),
            1,
            [5, 4, 3, 1],
            [Y, Y, N, N, N],
        ),
        case(policy("IfHealthyBudget"), 1, [5, 4, 4, 0], [Y, N, N, N, N]),
        case(policy("IfHealthyBudget"), 2, [5, 3, 4, 0], [N; 5]),
        case(policy("AlwaysAllow"), 2, [5, 3, 4, 0], [Y, Y, N, N, N]),
    ]
}

#[test]
fn every_kind_of_owner_gets_the_same_status_and_answers() {
    run_table(&prepared(), &KINDS, 5);
}

#[test]
fn an_unlinked_daemonset_gets_what_a_deployment_gets() {
    run_table(&shared_with(HANDS_OFF, 5), &["deployment", "daemonset"], 0);
}

/// All of it but the time.
fn status(scene: &Scene, name: &str) -> Value {
    let mut status = scene.get(&format!("poddisruptionbudgets/{name}"))["status"].take();
    assert!(
        status["conditions"][0]["lastTransitionTime"]
            .take()
            .is_string()
    );
    status
}

/// `linked` is how many of a DaemonSet's five pods are linked where its PDB needs a scale.
fn run_table(scene: &Scene, kinds: &[&'static str], linked: usize) {
    let cases = cases();
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    let runs: Vec<_> = cases
        .iter()
        .enumerate()
        .flat_map(|(at, case)| {
            kinds
                .iter()
                .map(move |kind| (format!("{kind}-{at}"), *kind, case))
        })
        .collect();
    // The fallback waits only a second for the list of a new PDB's pods, so the PDBs come while there are none.
    for (name, _, case) in runs.iter() {
        scene.budget(name, case.spec.clone());
    }
    for (name, ..) in runs.iter() {
        eventually("the PDB's first status", true, || {
            scene.numbers(name).is_some()
        });
    }
    for (name, kind, case) in &runs {
        start(scene, kind, name);
        scene.await_pods(name, 5);
        for pod in scene.pods(name).iter().take(case.unready) {
            scene.set_ready(pod, false);
        }
    }
    scene.hold_new_pods();
    for (name, _, case) in runs.iter() {
        scene.await_numbers(name, case.numbers);
    }
    for (at, case) in cases.iter().enumerate() {
        let name = format!("daemonset-{at}");
        eventually(
            "linked pods",
            if case.spec["minAvailable"].is_number() {
                0
            } else {
                linked
            },
            || scene.linked(&name),
        );
        assert_eq!(
            status(scene, &name),
            status(scene, &format!("deployment-{at}")),
            "{}",
            case.spec
        );
    }

    // What `check` and `explain` predict must be what happens.
    let predicted = scene
        .cli(&format!("check -o json -n {}", scene.namespace))
        .json();
    assert_eq!(predicted["budgets"].items().len(), cases.len());
    for budget in predicted["budgets"].items().iter() {
        assert_eq!(budget["withScale"], budget["now"], "{budget}");
    }
    for (name, kind, case) in &runs {
        let mut pods = scene.pods(name);
        pods.sort_by_key(is_healthy);
        let rehearsed: Vec<_> = pods
            .iter()
            .map(|pod| scene.eviction(pod, "dryRun=All").code)
            .collect();
        let alone: Vec<_> = (0..5)
            .map(|at| case.answers[at.min(case.unready)])
            .collect();
        assert_eq!(
            (&rehearsed, scene.numbers(name)),
            (&alone, Some(case.numbers)),
            "a dry run of {name} uses nothing up"
        );
        if *kind == "daemonset" {
            let explained = scene
                .cli(&format!("explain {name} -o json -n {}", scene.namespace))
                .json();
            let is_allowed = |pod: &Value| {
                explained["evictions"].items().iter().any(|eviction| {
                    eviction["allowed"] == true
                        && eviction["pods"].items().contains(&json!(pod.name()))
                })
            };
            assert_eq!(
                pods.iter()
                    .map(|pod| if is_allowed(pod) { 201 } else { 429 })
                    .collect::<Vec<_>>(),
                rehearsed,
                "{name}"
            );
        }
        assert_eq!(
            pods.iter().map(|pod| scene.evict(pod)).collect::<Vec<_>>(),
            case.answers,
            "{name}: {}",
            case.spec
        );
    }
    for at in 0..cases.len() {
        eventually(
            &format!("the status after case {at}'s evictions"),
            true,
            || {
                let ours = status(scene, &format!("daemonset-{at}"));
                ours["disruptedPods"].is_null()
                    && ours == status(scene, &format!("deployment-{at}"))
            },
        );
    }
    assert_never_failed(&states);
}

#[test]
fn one_budget_sums_the_scales_of_several_kinds() {
    let scene = prepared();
    for kind in KINDS.iter() {
        start(&scene, kind, kind);
    }
    scene.budget("all", json!({"maxUnavailable": "10%", "selector": {}}));
    scene.await_numbers("all", [20, 20, 18, 2]);
    let report = scene
        .cli(&format!("check -o json -n {}", scene.namespace))
        .json();
    assert_eq!(
        report["budgets"][0]["withScale"],
        report["budgets"][0]["now"]
    );
    scene.hold_new_pods();
    assert_eq!(
        ["daemonset", "widget", "deployment", "statefulset"]
            .map(|kind| scene.evict(&scene.pods(kind)[0])),
        [201, 201, 429, 429]
    );
}
