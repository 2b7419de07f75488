//! What our own ServiceAccount can and cannot do.

use serde_json::{Value, json};
use testbed::{
    API_SERVICE, Json, Lease, NAMESPACE, Options, Scene, VALIDATING_WEBHOOK, WEBHOOK,
    client::{Answer, JSON_PATCH, MERGE},
    eventually,
    objects::{merged, pod_path, workload},
};

use crate::{assert_has, may, options, owners, shared};

#[track_caller]
fn assert_fenced(answer: Answer, attempt: &Value) {
    assert!(
        answer.code == 403 && answer.message().contains("daemonset-scale may"),
        "{attempt} gave {answer:?}"
    );
}

#[test]
fn our_account_can_only_link_nudge_and_set_the_ca() {
    let scene = shared(1);
    scene.budgeted_agent(1);
    scene.create("deployments", &workload("web"));
    scene.await_pods("web", 1);
    let us = scene.client_as(NAMESPACE, "daemonset-scale");
    let (pod, web) = (scene.pods("agent").remove(0), scene.pods("web").remove(0));
    let [ours, real] = [0, 1].map(|at| pod["metadata"]["ownerReferences"][at].clone());
    let foreign = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "x", "uid": "x"});
    let with_owners = |owners: Value| json!({"metadata": {"ownerReferences": owners}});
    let changed = |owner: &Value, change| merged(owner.clone(), change);
    let (pod, web, budget) = (
        pod_path(&pod),
        pod_path(&web),
        scene.path("poddisruptionbudgets/agent"),
    );
    let status = format!("{budget}/status");
    let try_out =
        |path: &str, kind, patch: &Value| us.patch(&format!("{path}?dryRun=All"), kind, patch);
    eventually("the fence", 403, || {
        try_out(&pod, MERGE, &json!({"metadata": {"labels": {"a": "b"}}})).code
    });

    for (path, patch) in [
        (&*pod, json!({"metadata": {"annotations": {"a": "b"}}})),
        (&pod, json!({"metadata": {"labels": {"app": null}}})),
        (
            &pod,
            json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        ),
        (&pod, json!({"spec": {"activeDeadlineSeconds": 1}})),
        (&pod, with_owners(json!([ours, real, foreign]))),
        (&pod, with_owners(json!(null))),
        (&pod, with_owners(json!([ours]))),
        (&pod, with_owners(json!([real]))),
        (
            &pod,
            with_owners(json!([changed(&ours, json!({"uid": "x"})), real])),
        ),
        (
            &pod,
            with_owners(json!([ours, changed(&real, json!({"name": "absent"}))])),
        ),
        (
            &pod,
            with_owners(json!([
                ours,
                changed(&real, json!({"blockOwnerDeletion": false}))
            ])),
        ),
        (&web, with_owners(json!([ours, real]))),
        (&budget, json!({"spec": {"maxUnavailable": 9}})),
        (
            &budget,
            json!({"metadata": {"annotations": {"daemonset-scale.io/link": "true"}}}),
        ),
        (
            &budget,
            json!({"metadata": {"annotations": {"daemonset-scale.io/guard-drains": "false"}}}),
        ),
        (&budget, with_owners(json!([foreign]))),
        (&status, json!({"status": {"disruptionsAllowed": 9}})),
        (&status, json!({"status": {"observedGeneration": 9}})),
        (&status, json!({"metadata": {"annotations": {"a": "b"}}})),
        (&status, with_owners(json!([foreign]))),
        (
            API_SERVICE,
            json!({"spec": {"groupPriorityMinimum": 20000}}),
        ),
        (
            API_SERVICE,
            json!({"spec": {"caBundle": null, "insecureSkipTLSVerify": true}}),
        ),
        (
            API_SERVICE,
            json!({"spec": {"service": {"name": "elsewhere"}}}),
        ),
        (WEBHOOK, json!({"metadata": {"labels": {"a": "b"}}})),
        (
            VALIDATING_WEBHOOK,
            json!({"metadata": {"labels": {"a": "b"}}}),
        ),
        (VALIDATING_WEBHOOK, json!({"webhooks": null})),
        (
            &budget,
            json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        ),
    ] {
        assert_fenced(try_out(path, MERGE, &patch), &patch);
        assert_eq!(
            scene
                .admin
                .patch(&format!("{path}?dryRun=All"), MERGE, &patch)
                .code,
            200,
            "others are not fenced: {patch}"
        );
    }
    let replica = format!("{}/status", pod_path(&scene.leader().pod));
    for patch in [
        json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
        json!({"metadata": {"annotations": {"a": "b"}}}),
        json!({"status": {"phase": "Failed", "conditions": [{"type": "Ready", "status": "False"}]}}),
        json!({"metadata": {"labels": {"a": "b"}}, "status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
    ] {
        assert_fenced(try_out(&replica, MERGE, &patch), &patch);
    }
    let second = merged(
        scene.admin.get(WEBHOOK)["webhooks"][0].take(),
        json!({"name": "second.example.com"}),
    );
    for (path, field, value) in [
        (
            &*pod,
            "/spec/containers/0/image",
            json!("other.invalid/image"),
        ),
        (WEBHOOK, "/webhooks/0/rules/0/resources", json!(["secrets"])),
        (WEBHOOK, "/webhooks/0/matchConditions", json!([])),
        (WEBHOOK, "/webhooks/0/failurePolicy", json!("Fail")),
        (
            WEBHOOK,
            "/webhooks/0/clientConfig/service/name",
            json!("elsewhere"),
        ),
        (WEBHOOK, "/webhooks/-", second),
        (
            VALIDATING_WEBHOOK,
            "/webhooks/0/failurePolicy",
            json!("Ignore"),
        ),
        (VALIDATING_WEBHOOK, "/webhooks/1/matchConditions", json!([])),
        (
            VALIDATING_WEBHOOK,
            "/webhooks/1/clientConfig/service/name",
            json!("elsewhere"),
        ),
    ] {
        let patch = json!([{"op": "add", "path": field, "value": value}]);
        assert_fenced(try_out(path, JSON_PATCH, &patch), &patch);
    }
    for (path, patch) in [
        (
            &*pod,
            with_owners(json!([changed(&real, json!({"controller": true}))])),
        ),
        (
            &budget,
            json!({"metadata": {"annotations": {"daemonset-scale.io/nudged-at": "now"}}}),
        ),
        (
            &status,
            json!({"metadata": {"annotations": {"daemonset-scale.io/nudged-at": "now"}}}),
        ),
        (&status, json!({"status": {"observedGeneration": null}})),
        (API_SERVICE, json!({"spec": {"caBundle": "eA=="}})),
        (
            &replica,
            json!({"metadata": {"annotations": {"daemonset-scale.io/barrier": "any"}}}),
        ),
    ] {
        assert_eq!(try_out(path, MERGE, &patch).code, 200, "{patch}");
    }
    let rights = [
        "delete pods",
        "create pods",
        "create pods --subresource=eviction",
        "patch daemonsets.apps",
        "patch nodes",
        "patch deployments --subresource=scale",
    ];
    for right in rights.into_iter().chain([
        "list secrets -n daemonset-scale",
        "create secrets -n daemonset-scale",
        "patch apiservices/v1.apps",
    ]) {
        assert!(!may(&scene, right), "{right}");
    }
    // What a stolen key could add to the controller's status write arrives under the controller's name.
    let controller = scene.client_as("kube-system", "disruption-controller");
    for metadata in [
        json!({"ownerReferences": [foreign]}),
        json!({"finalizers": ["example.com/hold"]}),
        json!({"annotations": {"daemonset-scale.io/link": "false"}}),
    ] {
        let forged = merged(scene.admin.get(&budget), json!({"metadata": metadata}));
        assert_fenced(
            controller.call("PUT", &format!("{budget}/status?dryRun=All"), &forged),
            &metadata,
        );
    }
}

#[test]
fn the_overlay_links_where_owner_references_need_permission() {
    let api_server_flags = "enable-admission-plugins=OwnerReferencesPermissionEnforcement";
    let scene = Scene::new(
        Lease::bare(Options {
            api_server_flags,
            ..options()
        }),
        2,
    );
    scene.install("manifests");
    scene.daemonset("agent", 2, json!({}));
    let original = owners(&scene, "agent");
    scene.budget("agent", json!({"maxUnavailable": 1}));
    let event = testbed::wait_for("an Event", || {
        scene.events("LinkFailed").pop().ok_or("none")
    });
    assert_has(
        event["message"].text(),
        "cannot set an ownerRef on a resource you can't delete",
    );

    scene
        .kubectl("apply -k manifests/overlays/owner-references-permission")
        .success();
    scene.await_agent(2);
    let delete = scene.client_as(NAMESPACE, "daemonset-scale").call(
        "DELETE",
        &pod_path(&scene.pods("agent")[0]),
        &Value::Null,
    );
    assert_fenced(delete, &json!("a delete"));
    let node = scene.add_node(json!({}));
    scene.await_agent(3);
    scene.remove_node(&node);
    scene.delete("poddisruptionbudgets/agent");
    eventually("the references", original, || owners(&scene, "agent"));
}
