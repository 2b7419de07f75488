//! `daemonset-scale explain`.

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    objects::{merged, workload},
};

use crate::{assert_has, rows, shared};

fn explain(scene: &Scene, arguments: &str) -> testbed::process::Outcome {
    scene.cli(&format!("explain {arguments} -n {}", scene.namespace))
}

#[test]
fn the_kwok_puzzle_is_solved_by_the_printed_toleration() {
    let scene = shared(5);
    for _ in 0..11 {
        scene.add_node(
            json!({"spec": {"taints": [{"key": "kwok.x-k8s.io/node", "value": "fake", "effect": "NoSchedule"}]}}),
        );
    }
    scene.daemonset(
        "agent",
        7,
        json!({"spec": {"template": {"spec": {"nodeSelector": null}}}}),
    );
    scene.budget("agent", json!({"maxUnavailable": "10%"}));
    scene.await_numbers("agent", [7, 7, 6, 1]);
    let text = explain(&scene, "agent").success();
    for part in [
        "has a scale of 7",
        "Nodes: 18 in the cluster, 7 wanted",
        "11 nodes left out",
        "taint kwok.x-k8s.io/node=fake:NoSchedule",
        "It expects 7 pods; 10% of that, rounded up to 1, may be unavailable, so 6 must stay healthy. With 7 healthy, it allows 1 disruption.",
    ] {
        assert_has(&text, part);
    }
    let toleration = text
        .lines()
        .find(|line| line.trim().starts_with("- {"))
        .unwrap();
    let patch = scene.sandbox.write(
        "toleration.yaml",
        format!("spec:\n template:\n  spec:\n   tolerations:\n{toleration}\n"),
    );
    scene
        .kubectl(&format!(
            "patch daemonset agent --patch-file {patch} -n {}",
            scene.namespace
        ))
        .success();
    scene.await_numbers("agent", [18, 18, 16, 2]);
    assert_eq!(
        scene.admin.get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"],
        18
    );
    for spelling in ["ds/agent", "daemonset agent"] {
        assert_has(&explain(&scene, spelling).success(), "has a scale of 18");
    }
    assert_has(
        &explain(&scene, "absent").failure(),
        "there is no DaemonSet absent",
    );
}

#[test]
fn it_tells_of_young_misscheduled_and_returning_pods() {
    let scene = shared(3);
    scene.daemonset("agent", 3, json!({"spec": {"minReadySeconds": 3600}}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.set_taints(
        "worker-1",
        json!([{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]),
    );
    scene.set_tainted("worker-0", true, "agent");
    scene.await_numbers("agent", [3, 3, 2, 1]);
    assert_eq!(
        scene.get("daemonsets/agent")["status"]["numberAvailable"].int(),
        0
    );
    assert_eq!(
        explain(&scene, "agent -o json").json()["pods"]["readyNotAvailable"]
            .items()
            .len(),
        3
    );
    let text = rows(&explain(&scene, "agent").success()).join("\n");
    for part in [
        "To any other, these are already healthy",
        "worker-0 yes no example.com/busy:NoSchedule",
        "worker-1 no yes node.kubernetes.io/unschedulable:NoSchedule",
        "nodeSelector pool=worker",
    ] {
        assert_has(&text, part);
    }
    assert_eq!(explain(&scene, "agent -o json").json()["replicas"], 2);
}

const EFFECTS: [&str; 3] = ["NoSchedule", "NoExecute", "PreferNoSchedule"];
const TAINT_KEYS: [&str; 9] = [
    "a",
    "b",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/pid-pressure",
];
const VALUES: [&str; 4] = ["", "1", "10", "x"];

fn some(rng: &mut Rng, most: usize, mut make: impl FnMut(&mut Rng) -> Value) -> Vec<Value> {
    (0..rng.usize(..=most)).map(|_| make(rng)).collect()
}

fn toleration(rng: &mut Rng) -> Value {
    let (key, effect) = (
        rng.choice(&TAINT_KEYS[..4]),
        rng.choice(EFFECTS).filter(|_| rng.bool()),
    );
    match rng.u8(..8) {
        0 => json!({"operator": "Exists", "effect": effect}),
        1..4 => json!({"key": key, "operator": "Exists", "effect": effect}),
        _ => {
            json!({"key": key, "operator": rng.bool().then_some("Equal"), "value": rng.choice(&VALUES[..2]), "effect": effect})
        }
    }
}

fn term(rng: &mut Rng) -> Value {
    let expression = |rng: &mut Rng| {
        let operator = rng
            .choice(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
            .unwrap();
        let values = match operator {
            "In" | "NotIn" => json!([rng.choice(VALUES), rng.choice(VALUES)]),
            "Gt" | "Lt" => json!([rng.choice(["1", "5"])]),
            _ => Value::Null,
        };
        json!({"key": rng.choice(["p", "q"]), "operator": operator, "values": values})
    };
    let field = json!({"key": "metadata.name", "operator": rng.choice(["In", "NotIn"]), "values": [format!("worker-{}", rng.u8(..30))]});
    json!({"matchExpressions": some(rng, 2, expression), "matchFields": (rng.u8(..4) == 0).then_some([field])})
}

#[test]
fn the_count_of_wanted_nodes_is_the_real_controllers() {
    let (scene, mut rng) = (shared(0), Rng::with_seed(11));
    for at in 0..36 {
        // Every pair of key and effect occurs.
        let first = (at < 27)
            .then(|| json!({"key": TAINT_KEYS[at / 3], "effect": EFFECTS[at % 3], "value": rng.choice(&VALUES[..2])}));
        let second = (rng.u8(..5) == 0).then(|| json!({"key": "c", "effect": rng.choice(EFFECTS)}));
        let labels =
            json!({"p": rng.choice(VALUES), "q": rng.choice(VALUES).filter(|_| rng.bool())});
        scene.add_node(json!({"metadata": {"labels": labels}, "spec": {"taints": first.into_iter().chain(second).collect::<Vec<_>>()}}));
    }
    let mut counts = std::collections::BTreeSet::new();
    for at in 0..40 {
        let (name, terms) = (format!("d{at}"), some(&mut rng, 3, term));
        let required = (!terms.is_empty()).then(|| json!({"nodeSelectorTerms": terms}));
        let spec = json!({
            "schedulerName": "none",
            "hostNetwork": rng.bool(),
            "nodeName": (rng.u8(..10) == 0).then_some("worker-33"),
            "nodeSelector": {"pool": null, "p": rng.choice(VALUES).filter(|_| rng.u8(..4) == 0)},
            "tolerations": some(&mut rng, 3, toleration),
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        });
        scene.create(
            "daemonsets",
            &merged(
                workload(&name),
                json!({"spec": {"template": {"spec": spec}}}),
            ),
        );
        let nodes = explain(&scene, &format!("{name} -o json")).json()["nodes"].take();
        let excluded: usize = nodes["excluded"]
            .items()
            .iter()
            .map(|group| group["nodes"].items().len())
            .sum();
        assert_eq!(nodes["wanted"], 38 - excluded);
        eventually(
            &format!("the controller's count for {spec}"),
            (1, nodes["wanted"].int()),
            || {
                let status = scene.resync(&name);
                (
                    status["observedGeneration"].int(),
                    status["desiredNumberScheduled"].int(),
                )
            },
        );
        counts.insert(nodes["wanted"].int());
        scene.delete(&format!("daemonsets/{name}"));
    }
    assert!(counts.len() > 10, "the cases differ: {counts:?}");
}

#[test]
fn it_says_why_a_node_is_stuck() {
    let scene = shared(3);
    let tolerations = json!([{"key": "karpenter.sh/disrupted", "operator": "Exists"}]);
    scene.daemonset(
        "tolerant",
        3,
        json!({"spec": {"template": {"spec": {"tolerations": tolerations}}}}),
    );
    scene.budgeted_agent(3);
    let on = |node| {
        scene
            .pods_on(node)
            .into_iter()
            .find(|pod| pod.name().starts_with("agent-"))
            .unwrap()
    };
    let actions = || {
        let report = scene.cli("explain node/worker-0 -o json").json();
        let of = |pod: &Value| {
            format!(
                "{}: {} {}",
                pod["daemonSet"].text(),
                pod["drain"]["action"].text(),
                pod["karpenter"]["action"].text()
            )
        };
        report["pods"].items().iter().map(of).collect::<Vec<_>>()
    };
    assert_eq!(actions(), ["agent: Skips Evicts", "tolerant: Skips Skips"]);

    let sick = on("worker-1");
    scene.set_ready(&sick, false);
    scene.await_numbers("agent", [3, 2, 2, 0]);
    assert_eq!(actions(), ["agent: Skips Blocked", "tolerant: Skips Skips"]);
    assert_eq!(scene.eviction(&on("worker-0"), "dryRun=All").code, 429);
    let explain = || scene.cli("explain node/worker-0").success();
    assert!(!explain().contains("Karpenter"), "{}", explain());
    scene.merge_node(
        "worker-0",
        json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}}),
    );
    let text = explain();
    assert_has(
        &text,
        "Karpenter is blocked: budget agent allows 0 disruptions",
    );
    assert_has(
        &text,
        &format!("Not Ready: 1 pod ({} on worker-1)", sick.name()),
    );
    assert_has(
        &scene.cli("explain node worker-0").success(),
        "kubectl drain skips it",
    );
    assert_has(
        &scene.cli("explain node/absent").failure(),
        "there is no node absent",
    );
}
