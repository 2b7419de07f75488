//! What admits the server's pods admits a guard pod, and a node that is open all the same is reported.

use serde_json::{Value, json};
use testbed::{
    Json, NAMESPACE, Scene, eventually,
    guard::{PODS, annotated},
    injector::Injector,
};

use crate::{assert_has, bare, check, codes, own};

const QUOTAS: &str = "/api/v1/namespaces/daemonset-scale/resourcequotas";
const LIMIT_RANGES: &str = "/api/v1/namespaces/daemonset-scale/limitranges";

/// Each has room for a pod that requests what the server does, and more.
fn guard_three_nodes(scene: &Scene) {
    let room = json!({"memory": "1Gi", "ephemeral-storage": "10Gi"});
    for _ in 0..3 {
        scene.add_node(json!({"status": {"capacity": room, "allocatable": room}}));
    }
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
}

/// Deletes the guard pods, and waits until the three nodes have new ones in these phases.
#[track_caller]
fn renew(scene: &Scene, phases: [&str; 3]) -> Vec<Value> {
    let annotate = |value: Value| {
        scene.merge(
            "poddisruptionbudgets/agent",
            testbed::guard::annotation("guard-drains", value),
        )
    };
    annotate(Value::Null);
    eventually("guard pods", 0, || scene.guard_pods().len());
    annotate("true".into());
    testbed::wait_for("the guard pods", || {
        let mut pods =
            Vec::from_iter((0..3).flat_map(|node| scene.guard_pods_on(&format!("worker-{node}"))));
        pods.sort_by_key(|pod| pod["status"]["phase"].to_string());
        let seen = Vec::from_iter(
            pods.iter()
                .map(|pod| pod["status"]["phase"].text().to_owned()),
        );
        if seen == phases { Ok(pods) } else { Err(seen) }
    })
}

fn dry_run_of_a_replica(scene: &Scene) -> testbed::client::Answer {
    let pod = json!({"metadata": {"name": "replica"}, "spec": scene.replicas()[0].pod["spec"]});
    scene
        .admin
        .call("POST", &format!("{PODS}?dryRun=All"), &pod)
}

#[test]
fn limits_probe_rules_and_injectors_leave_no_node_open() {
    let scene = bare(0);
    scene
        .kubectl("create namespace daemonset-scale --save-config")
        .success();
    for case in ["limits-min", "require-probes"] {
        scene
            .kubectl(&format!("apply -f tests/fixtures/cases/{case}.yaml"))
            .success();
    }
    let plain = testbed::objects::workload("plain");
    eventually("the probe rule", true, || {
        let path = format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets?dryRun=All");
        scene
            .admin
            .call("POST", &path, &plain)
            .message()
            .contains("needs a readiness probe")
    });
    scene.install("manifests");
    guard_three_nodes(&scene);

    let container = "/spec/containers/0";
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let spread =
        json!([{"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}]);
    let injector = Injector::start(&scene);
    injector.apply(json!([
        add(
            &format!("{container}/env"),
            json!([{"name": "HTTPS_PROXY", "value": "http://proxy.invalid"}])
        ),
        add(
            &format!("{container}/envFrom"),
            json!([{"configMapRef": {"name": "proxy", "optional": true}}])
        ),
        add(
            &format!("{container}/resources"),
            json!({"requests": {"cpu": "250m", "memory": "512Mi", "ephemeral-storage": "1Gi"}})
        ),
        add(
            "/spec/dnsConfig",
            json!({"options": [{"name": "ndots", "value": "2"}]})
        ),
        add(
            "/spec/hostAliases",
            json!([{"ip": "10.0.0.1", "hostnames": ["proxy.invalid"]}])
        ),
        add("/spec/nodeSelector", json!({"pool": "worker"})),
        add("/spec/topologySpreadConstraints", spread),
        add(
            "/spec/tolerations/-",
            json!({"key": "team", "operator": "Exists"})
        ),
        add("/spec/terminationGracePeriodSeconds", json!(5)),
    ]));
    let pods = renew(&scene, ["Running"; 3]);
    assert_eq!(
        pods[0]["spec"]["containers"][0]["env"][0]["name"],
        "HTTPS_PROXY"
    );
    let metadata = &pods[0]["metadata"];
    assert_eq!(metadata["labels"]["sidecar.istio.io/inject"], "false");
    assert_eq!(
        metadata["annotations"]["descheduler.alpha.kubernetes.io/prefer-no-eviction"],
        "true"
    );
    check(&scene, "").success();

    // None of these may run with our rights.
    injector.apply(json!([
        add(
            &format!("{container}/image"),
            json!("mirror.invalid/daemonset-scale:1")
        ),
        add(
            "/spec/volumes",
            json!([{"name": "certificates", "configMap": {"name": "ca"}}])
        ),
    ]));
    renew(&scene, ["Succeeded"; 3]);
    // A node that has just lost its guard pod can get a finished one before any other is tried.
    eventually("the refusal's Event", true, || {
        scene
            .node_events("worker-0")
            .contains(&"GuardPodFailed".into())
    });
    let report = check(&scene, "-o json").json();
    assert_eq!(codes(&report, "install"), ["FinishedGuardPods"]);
    assert_has(
        report["findings"][0]["remedy"].text(),
        "this pod differs in spec.volumes",
    );
    scene.drain("worker-0", 60).success();
    assert_has(
        &scene.drain("worker-1", 1).failure(),
        "Being drained: worker-0.",
    );
}

#[test]
fn each_kind_of_limit_range_and_quota_leaves_no_node_open_and_the_server_its_room() {
    let scene = own(0);
    guard_three_nodes(&scene);
    let limits = json!([
        {"type": "Container", "max": {"cpu": "1"}, "defaultRequest": {"ephemeral-storage": "1Mi"}, "maxLimitRequestRatio": {"memory": "4"}},
        {"type": "Pod", "min": {"memory": "20Mi"}},
    ]);
    scene.admin.create(
        LIMIT_RANGES,
        &json!({"metadata": {"name": "team"}, "spec": {"limits": limits}}),
    );
    let least = json!({"metadata": {"name": "least"}, "spec": scene.guard_pods()[0]["spec"]});
    eventually("the LimitRange", 403, || {
        scene
            .admin
            .call("POST", &format!("{PODS}?dryRun=All"), &least)
            .code
    });
    renew(&scene, ["Running"; 3]);

    // Each has room for two replicas, two more pods like them, and no fifth.
    for (at, hard) in [
        json!({"pods": "4"}),
        json!({"requests.cpu": "40m", "limits.memory": "512Mi"}),
    ]
    .into_iter()
    .enumerate()
    {
        scene.admin.delete(QUOTAS);
        scene.admin.create(
            QUOTAS,
            &json!({"metadata": {"name": format!("team-{at}")}, "spec": {"hard": hard}}),
        );
        eventually("the quota's status", false, || {
            scene.admin.list(QUOTAS)[0]["status"]["used"].is_null()
        });
        scene.merge(
            "poddisruptionbudgets/agent",
            testbed::guard::annotation("guard-drains", Value::Null),
        );
        eventually("guard pods", 0, || scene.guard_pods().len());
        scene.merge("poddisruptionbudgets/agent", annotated());
        eventually("nodes with a guard pod", [1; 3], || {
            [0, 1, 2].map(|node| scene.guard_pods_on(&format!("worker-{node}")).len())
        });
        eventually("room for a replica", 201, || {
            dry_run_of_a_replica(&scene).code
        });
    }
    scene.drain("worker-0", 60).success();
    assert_has(
        &scene.drain("worker-1", 1).failure(),
        "Being drained: worker-0.",
    );
}

#[test]
fn a_guard_pod_with_a_platforms_finalizer_holds_its_node_and_comes_back() {
    let scene = own(2);
    let injector = Injector::start(&scene);
    injector.apply(
        json!([{"op": "add", "path": "/metadata/finalizers", "value": ["example.com/track"]}]),
    );
    scene.guarded_agent(2, json!({"maxUnavailable": 1}));
    let pod = scene.guard_pods_on("worker-0").remove(0);
    assert_eq!(pod["metadata"]["finalizers"][0], "example.com/track");

    scene.kubectl("cordon worker-0").success();
    scene.evict_guard_pod("worker-0", "").ok();
    assert_has(
        &scene.drain("worker-1", 1).failure(),
        "Being drained: worker-0.",
    );
    scene.admin.merge(
        &format!("{PODS}/{}", pod.name()),
        &json!({"metadata": {"finalizers": null}}),
    );
    scene.kubectl("uncordon worker-0").success();
    eventually("a new guard pod", true, || {
        let pods = scene.guard_pods_on("worker-0");
        pods.iter().any(|new| new.uid() != pod.uid())
    });
}

#[test]
fn a_node_that_is_open_is_an_error_an_event_and_a_metric() {
    let scene = own(1);
    let full = json!({"pods": "1"});
    scene.add_node(json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}, "status": {"capacity": full, "allocatable": full}}));
    scene.daemonset("agent", 2, json!({}));
    let injector = Injector::start(&scene);
    injector.apply(json!([{"op": "add", "path": "/metadata/labels/app.kubernetes.io~1name", "value": "other"}]));
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());

    let assert_open = |nodes: f64, cause: &str| {
        eventually("the gauge", nodes, || {
            scene.leader().metric("unguarded_nodes")
        });
        eventually("the cause", true, || {
            check(&scene, "").stdout.contains(cause)
        });
        let report = check(&scene, "-o json");
        assert_eq!(
            (report.code, codes(&report.json(), "install")[0]),
            (1, "UnguardedNodes")
        );
        assert_has(
            &scene
                .cli(&format!("explain pdb/agent -n {}", scene.namespace))
                .stdout,
            cause,
        );
    };
    assert_open(2.0, "this pod differs in metadata.labels");
    eventually("the Event", true, || {
        let mut events = scene.events("NodesUnguarded").into_iter();
        events.any(|event| {
            event["message"]
                .text()
                .starts_with("2 nodes (worker-0, worker-1) can go")
        })
    });
    assert_has(
        &scene.cli("explain node/worker-0").stdout,
        "a drain would not wait",
    );

    injector.apply(json!([]));
    assert_open(1.0, "its autoscaler ignores the finished guard pod");
}
