//! What managed clusters and GitOps tools do, done here by hand.

use std::process::Command;

use serde_json::json;
use testbed::{
    Json, Lease, NAMESPACE, Options, Scene, VALIDATING_WEBHOOK, WEBHOOK, client::JSON_PATCH,
    eventually, process::run, root, tools::Tool,
};

use super::{
    chart,
    uninstall::{assert_nothing_left, link_and_mark},
};
use crate::{assert_has, bare, helm_install, options, webhooks};

const LIMITED_PRIORITY: &str = "
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes:
            - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
";

#[test]
fn where_the_priority_class_needs_a_quota_both_installs_start_and_helm_uninstalls() {
    let api_server_flags = "admission-control-config-file=admission.yaml";
    let scene = Scene::new(
        Lease::bare(Options {
            api_server_flags,
            files: &[("admission.yaml", LIMITED_PRIORITY)],
            ..options()
        }),
        3,
    );
    let critical = format!(
        r#"run critical --image=x -n {} --overrides={{"spec":{{"priorityClassName":"system-cluster-critical"}}}}"#,
        scene.namespace
    );
    assert_has(&scene.kubectl(&critical).failure(), "insufficient quota");
    scene.install("manifests");
    scene.kubectl("delete -k manifests").success();

    helm_install(&scene, "addons", "");
    let original = link_and_mark(&scene);
    scene.helm("uninstall daemonset-scale -n addons").success();
    assert_nothing_left(&scene, &original);
}

#[test]
fn the_chart_has_no_lease_and_its_only_delete_hook_is_a_job() {
    for values in ["link=all", "link=off", "apiService.enabled=false"] {
        let arguments = [
            "template",
            "daemonset-scale",
            "manifests/chart",
            "--set",
            values,
        ];
        let all = chart::objects(
            &run(Command::new(Tool::helm().path())
                .args(arguments)
                .current_dir(root()))
            .success(),
        );
        assert!(
            all.contains_key("Deployment/daemonset-scale")
                && !all.contains_key("Lease/daemonset-scale")
        );
        let hooks = all.iter().map(|(name, object)| {
            (
                name.as_str(),
                object["metadata"]["annotations"]["helm.sh/hook"].text(),
            )
        });
        let expected = [("Job/daemonset-scale-uninstall", "pre-delete")];
        assert_eq!(
            hooks
                .filter(|(_, when)| when.contains("delete"))
                .collect::<Vec<_>>(),
            expected,
            "{values}"
        );
    }
}

#[test]
fn a_providers_namespace_selector_causes_no_conflict_and_no_refusal() {
    let scene = bare(2);
    helm_install(&scene, NAMESPACE, "--set namespaces.exclude={kube-system}");
    let selector =
        json!({"matchExpressions": [{"key": "control-plane", "operator": "DoesNotExist"}]});
    let policy = |name| {
        format!(
            "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/daemonset-scale{name}"
        )
    };
    let mut places = vec![(WEBHOOK.to_owned(), "/webhooks/0/namespaceSelector")];
    places.extend(
        [
            "/webhooks/0/namespaceSelector",
            "/webhooks/1/namespaceSelector",
        ]
        .map(|field| (VALIDATING_WEBHOOK.into(), field)),
    );
    places.extend(
        ["", "-guard", "-fallback"]
            .map(|name| (policy(name), "/spec/matchConstraints/namespaceSelector")),
    );
    let set = |field: &str| json!([{"op": "add", "path": field, "value": selector}]);

    // A provider's mutating admission makes its change part of our own write.
    let us = scene.client_as(NAMESPACE, "daemonset-scale");
    for (path, field) in &places[..3] {
        us.patch(&format!("{path}?dryRun=All"), JSON_PATCH, &set(field))
            .ok();
    }
    for (path, field) in &places {
        scene
            .admin
            .patch(
                &format!("{path}?fieldManager=admissionsenforcer"),
                JSON_PATCH,
                &set(field),
            )
            .ok();
    }
    helm_install(
        &scene,
        NAMESPACE,
        "--set namespaces.exclude={kube-system,other}",
    );
    let bundle = scene.ca_bundle();
    scene
        .admin
        .delete("/api/v1/namespaces/daemonset-scale/secrets/daemonset-scale-tls");
    eventually("a new bundle everywhere", true, || {
        let wanted = scene.admin.get(testbed::API_SERVICE)["spec"]["caBundle"].take();
        let has_it = |path| {
            scene.admin.get(path)["webhooks"]
                .items()
                .iter()
                .all(|webhook| webhook["clientConfig"]["caBundle"] == wanted)
        };
        scene.ca_bundle() != bundle && has_it(WEBHOOK) && has_it(VALIDATING_WEBHOOK)
    });
    for (path, field) in places.iter() {
        assert_eq!(
            scene.admin.get(path).pointer(field),
            Some(&selector),
            "{path}"
        );
    }
    scene.budgeted_agent(2);
}

#[test]
fn the_autopilot_values_need_no_webhook_on_nodes_or_in_kube_system() {
    let scene = bare(2);
    helm_install(
        &scene,
        NAMESPACE,
        "-f manifests/chart/values-gke-autopilot.yaml",
    );
    assert_eq!(
        webhooks(&scene),
        ["fallback", "eviction", "guard", "rollout"]
    );
    assert_has(
        &scene.admin.get(WEBHOOK)["webhooks"][0]["matchConditions"].to_string(),
        "kube-system",
    );
    scene.daemonset("agent", 2, json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_numbers("agent", [2, 2, 1, 1]);
    scene
        .helm(&format!("uninstall daemonset-scale -n {NAMESPACE}"))
        .success();
    crate::wake(&scene, "agent");
    scene.await_failure("agent");
    assert!(!crate::has_mark(&scene, "agent"));
}
