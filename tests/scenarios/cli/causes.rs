//! `check` and `explain` name the true cause, and call nothing healthy that they have not seen work.

use k8s_openapi::{ByteString, jiff::Timestamp};
use serde_json::{Value, json};
use testbed::{
    API_SERVICE, Json, Scene, eventually,
    objects::{merged, pod_path, workload},
    pki::Authority,
    tap::Fault,
};

use crate::{WEBHOOK_ONLY, assert_has, check, codes, shared, shared_with};

fn set_status(scene: &Scene, pod: &Value, status: Value) {
    scene.admin.merge(
        &format!("{}/status", pod_path(pod)),
        &json!({"status": status}),
    );
}

#[test]
fn unhealthy_pods_are_grouped_by_what_the_kubelet_reports() {
    let scene = shared(4);
    scene.budgeted_agent(4);
    let pods = [0, 1, 2].map(|at| scene.pods_on(&format!("worker-{at}")).remove(0));
    let container = |state: Value| {
        merged(
            json!({"name": "main", "image": "agent.invalid/agent", "imageID": "", "ready": false, "restartCount": 1}),
            state,
        )
    };
    let pulling = json!({"state": {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image \"agent.invalid/agent\""}}});
    let crashing = json!({
        "state": {"waiting": {"reason": "CrashLoopBackOff", "message": format!("back-off 5m0s restarting pod={}", pods[2].name())}},
        "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}},
    });
    for (pod, state) in pods.iter().zip([&pulling, &pulling, &crashing]) {
        scene.set_ready(pod, false);
        set_status(
            &scene,
            pod,
            json!({"containerStatuses": [container(state.clone())]}),
        );
    }
    scene.await_numbers("agent", [4, 1, 3, 0]);

    let report = scene
        .cli(&format!("explain pdb/agent -n {} -o json", scene.namespace))
        .json();
    assert_eq!(
        report["accounting"],
        check(&scene, "-o json").json()["budgets"][0]["accounting"]
    );
    let [crash, pull] = report["findings"].items() else {
        panic!("{report:#}")
    };
    assert_has(
        crash["message"].text(),
        "CrashLoopBackOff after OOMKilled (exit code 137)",
    );
    assert_has(
        crash["remedy"].text(),
        &format!("logs {} -c main --previous", pods[2].name()),
    );
    assert_has(
        pull["message"].text(),
        "ImagePullBackOff: Back-off pulling image",
    );
    assert_eq!(pull["nodes"].items().len(), 2);
    assert_has(
        &scene
            .cli(&format!("explain pdb agent -n {}", scene.namespace))
            .success(),
        "With 1 healthy, it allows 0",
    );
}

#[test]
fn a_deleted_node_is_said_to_end_by_itself() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    scene.set_ready(&scene.pods_on("worker-0")[0], false);
    scene.admin.delete("/api/v1/nodes/worker-0");
    scene.await_numbers("agent", [3, 2, 2, 0]);
    let report = check(&scene, "-o json").json();
    assert_eq!(codes(&report, "/agent"), ["DeletedNodes"]);
    assert_has(report["findings"][0]["remedy"].text(), "ends by itself");
}

#[test]
fn a_policy_that_came_after_the_link_is_foreseen_and_unsafe_specs_are_found() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let policy = scene.refuse_updates(
        &["pods"],
        "object.metadata.?ownerReferences != oldObject.metadata.?ownerReferences",
        "a pod keeps its owners",
    );
    let report = check(&scene, "-o json").json();
    assert_eq!(codes(&report, "/agent"), ["UnlinkRefused"]);
    assert_has(
        report["findings"][0]["message"].text(),
        "a pod keeps its owners",
    );
    drop(policy);

    let rolling = |update: Value| json!({"spec": {"updateStrategy": {"rollingUpdate": update}}});
    scene.merge(
        "daemonsets/agent",
        rolling(json!({"maxUnavailable": "50%"})),
    );
    let port = json!({"spec": {"template": {"spec": {"hostNetwork": true, "containers": [{"name": "c", "image": "x", "ports": [{"containerPort": 80}]}]}}}});
    scene.daemonset(
        "ingress",
        3,
        merged(rolling(json!({"maxUnavailable": 0, "maxSurge": 1})), port),
    );
    scene.budget("ingress", json!({"maxUnavailable": 1}));
    scene.budget("agnet", json!({"maxUnavailable": 1}));
    scene.create("deployments", &workload("web"));
    scene.await_pods("web", 1);
    scene.budget("web", json!({"maxUnavailable": 1}));
    eventually(
        "the findings",
        [
            "RolloutWiderThanBudget",
            "SurgeCannotSchedule",
            "ProtectsNothing",
            "",
        ],
        || {
            let report = check(&scene, "-o json").json();
            ["/agent", "/ingress", "/agnet", "/web"].map(|name| codes(&report, name).join(" "))
        },
    );

    let foreign = check(&scene, "web");
    assert!(
        foreign.code == 2
            && foreign.stdout.contains("was not examined")
            && !foreign.stdout.contains("Healthy"),
        "{foreign:?}"
    );
    assert!(!check(&scene, "-l team=absent").stdout.contains("Healthy"));
    assert_has(
        &scene
            .cli(&format!("explain pdb/web -n {}", scene.namespace))
            .success(),
        "selects no DaemonSet's pods",
    );
}

#[test]
fn a_webhook_is_healthy_only_when_it_is_seen_to_work() {
    let scene = shared_with(WEBHOOK_ONLY, 1);
    scene.guarded_agent(1, json!({"maxUnavailable": 1}));
    let health = |flags| {
        let mut report = check(&scene, &format!("-o json {flags}")).json();
        [
            report["install"]["webhook"].take(),
            report["guard"]["webhook"].take(),
        ]
    };
    eventually("the webhooks", ["Healthy", "Healthy"], || health(""));
    scene
        .kubectl(&format!(
            "create rolebinding v --clusterrole=view --user=viewer -n {}",
            scene.namespace
        ))
        .success();
    assert_eq!(health("--as viewer")[0], "Unknown");

    scene.inject(Fault::CutWatches);
    eventually("the cause", true, || {
        check(&scene, "").stdout.contains("cache is stale")
    });
    scene.inject(Fault::None);
    scene.begin_outage();
    assert_eq!(health(""), ["Broken", "Broken"]);
    assert_eq!(scene.cli("explain node/worker-0 --fail-on blocked").code, 1);
}

#[test]
fn a_rejected_certificate_is_named() {
    let scene = shared(0);
    // The server would put its own bundle back.
    scene.inject(Fault::DelayPatches("/apiservices/"));
    scene.admin.merge(
        API_SERVICE,
        &json!({"spec": {"caBundle": ByteString(Authority::new("other").pem().into())}}),
    );
    eventually("the cause", true, || {
        check(&scene, "")
            .stdout
            .contains("x509: certificate signed by unknown authority")
    });
}

#[test]
fn a_script_can_ask_whether_a_node_can_go() {
    let scene = shared(2);
    scene.daemonset("agent", 2, testbed::guard::tolerant());
    let pod = scene.pods_on("worker-0").remove(0);
    let explain = || scene.cli("explain node/worker-0 --fail-on blocked -o json");
    assert_eq!(
        (explain().code, explain().json()["blocked"].take()),
        (0, json!(false))
    );

    let started = Timestamp::from_second(Timestamp::now().as_second() - 1800).unwrap();
    set_status(&scene, &pod, json!({"startTime": started}));
    scene.admin.merge(
        &pod_path(&pod),
        &json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}),
    );
    assert_eq!(
        explain().code,
        0,
        "without Karpenter, its annotation stops nothing"
    );
    scene.merge_node(
        "worker-0",
        json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}}),
    );
    for (value, action, code) in [
        ("true", "Blocked", 1),
        ("1h", "Blocked", 1),
        ("10m", "Skips", 0),
        ("1d", "Skips", 0),
    ] {
        scene.admin.merge(
            &pod_path(&pod),
            &json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}}),
        );
        let outcome = explain();
        assert_eq!(
            (
                outcome.json()["pods"][0]["karpenter"]["action"].text(),
                outcome.code
            ),
            (action, code),
            "{value}"
        );
    }

    scene.create(
        "deployments",
        &merged(
            workload("web"),
            json!({"spec": {"template": {"spec": {"nodeName": "worker-0"}}}}),
        ),
    );
    scene.budget("web", json!({"maxUnavailable": 0}));
    scene.await_numbers("web", [1, 1, 1, 0]);
    let outcome = explain();
    assert_eq!(
        (
            outcome.json()["otherPods"][0]["drain"]["action"].text(),
            outcome.code
        ),
        ("Blocked", 1)
    );
    assert_eq!(scene.cli("explain node/worker-0").code, 0);
}
