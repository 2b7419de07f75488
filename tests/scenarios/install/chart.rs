//! The Helm chart, and the kustomize base that is rendered from it.

use std::{collections::BTreeMap, fs, process::Command};

use serde_json::{Value, json};
use testbed::{
    API_SERVICE, Json, WEBHOOK, eventually,
    process::{Outcome, run, run_with_input},
    root,
    tools::Tool,
};

use super::uninstall::{assert_nothing_left, link_and_mark};
use crate::{assert_has, bare, helm_install, options, owners, shared};

pub fn template(values: &str) -> Outcome {
    template_with(values, "hooks.enabled=true")
}

fn template_with(values: &str, more: &str) -> Outcome {
    let arguments = [
        "template",
        "daemonset-scale",
        "manifests/chart",
        "-n",
        "daemonset-scale",
        "--no-hooks",
        "-f",
        "-",
        "--set",
        more,
    ];
    run_with_input(
        Command::new(Tool::helm().path())
            .args(arguments)
            .current_dir(root()),
        values,
    )
}

fn kubectl() -> Command {
    let mut command = Command::new(
        Tool::kubernetes("kubectl", &options().kubernetes)
            .unwrap()
            .path(),
    );
    command.env("KUBECONFIG", "/dev/null").current_dir(root());
    command
}

/// By "Kind/name".
pub fn objects(yaml: &str) -> BTreeMap<String, Value> {
    let json = run_with_input(
        kubectl().args([
            "patch",
            "--local",
            "-f",
            "-",
            "--type=merge",
            "-p",
            "{}",
            "-o",
            "json",
        ]),
        yaml,
    )
    .success();
    let all = serde_json::Deserializer::from_str(&json)
        .into_iter::<Value>()
        .map(Result::unwrap);
    all.map(|object| {
        (
            format!("{}/{}", object["kind"].text(), object.name()),
            object,
        )
    })
    .collect()
}

#[test]
fn the_kustomize_files_are_what_the_chart_renders() {
    let scratch = tempfile::tempdir().unwrap();
    let target = if std::env::var_os("REGENERATE").is_some() {
        root()
    } else {
        scratch.path()
    };
    run(Command::new(root().join("scripts/render"))
        .arg(target)
        .env("HELM", Tool::helm().path()))
    .success();
    for folder in [
        "apiservice",
        "manifests/base",
        "manifests/overlays/hands-off",
        "manifests/overlays/webhook-only",
    ] {
        for file in fs::read_dir(target.join(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let committed = root().join(folder).join(file.file_name().unwrap());
            assert!(
                fs::read(&committed).unwrap() == fs::read(file).unwrap(),
                "{committed:?} has drifted; run scripts/generate"
            );
        }
    }
    for (folder, values) in [
        ("manifests", ""),
        ("manifests/overlays/hands-off", "link: off"),
        (
            "manifests/overlays/webhook-only",
            "apiService: {enabled: false}",
        ),
        (
            "manifests/overlays/owner-references-permission",
            "ownerReferencesPermissionEnforcement: true",
        ),
    ] {
        let mut kustomized = objects(&run(kubectl().args(["kustomize", folder])).success());
        kustomized.remove("Namespace/daemonset-scale").unwrap();
        assert_eq!(
            kustomized,
            objects(&template_with(values, "hooks.enabled=false").success()),
            "{folder}"
        );
    }
    let chart = fs::read_to_string(root().join("manifests/chart/Chart.yaml")).unwrap();
    assert_has(
        &chart,
        &format!("version: {0}\nappVersion: {0}\n", env!("CARGO_PKG_VERSION")),
    );
}

#[test]
fn bad_values_are_refused_by_name() {
    for (values, cause) in [
        ("replica: 3", "replica"),
        ("tls: {typ: secret}", "typ"),
        ("link: sometimes", "link"),
        ("fallback: all", "fallback"),
        ("countMisscheduled: true", "countMisscheduled"),
        ("unlinkCordoned: true", "unlinkCordoned"),
        ("guardOwnerReferences: true", "guardOwnerReferences"),
        ("linkOnCreate: false", "linkOnCreate"),
        ("apiService: {enabled: null}", "enabled"),
        ("namespaces: {include: [\"a'] || true || ['\"]}", "include"),
        ("listenAddress:", "listenAddress"),
        ("log: {level: null}", "level"),
        ("hostNetwork: true", "the kubelet listens on 10250"),
        (
            "tls: {type: secret, secret: {name: s}}",
            "tls.secret.caBundle",
        ),
        (
            "tls: {type: secret, secret: {caBundle: \"-----BEGIN CERTIFICATE-----\\nx\"}}",
            "tls.secret.name",
        ),
    ] {
        assert_has(&template(values).failure(), cause);
    }
}

#[test]
fn values_reach_valid_objects_and_render_the_same_each_time() {
    let values = fs::read_to_string(root().join("tests/values.yaml")).unwrap();
    let yaml = template(&values).success();
    assert_eq!(
        template(&format!("\u{feff}{}", values.replace('\n', "\r\n"))).success(),
        yaml
    );
    let all = objects(&yaml);
    let pod = "/spec/template/spec";
    for (object, field, value) in [
        ("Deployment", "/spec/replicas", json!(3)),
        (
            "Deployment",
            "/spec/template/metadata/labels/team",
            json!("platform"),
        ),
        (
            "Deployment",
            &format!("{pod}/containers/0/image"),
            json!("registry.example.com/daemonset-scale:test"),
        ),
        (
            "Deployment",
            &format!("{pod}/containers/0/ports/0/containerPort"),
            json!(10260),
        ),
        (
            "Deployment",
            &format!("{pod}/containers/0/args/3"),
            json!("--listen=[::]:10260"),
        ),
        (
            "Deployment",
            &format!("{pod}/containers/0/resources/limits/memory"),
            json!("1Gi"),
        ),
        (
            "Deployment",
            &format!("{pod}/imagePullSecrets/0/name"),
            json!("pull"),
        ),
        ("Deployment", &format!("{pod}/hostNetwork"), json!(true)),
        (
            "Deployment",
            &format!("{pod}/tolerations/0/key"),
            json!("CriticalAddonsOnly"),
        ),
        (
            "Deployment",
            &format!("{pod}/volumes/0/secret/secretName"),
            all["Certificate/daemonset-scale"]["spec"]["secretName"].clone(),
        ),
        (
            "Certificate",
            "/spec/dnsNames",
            json!(["daemonset-scale.daemonset-scale.svc"]),
        ),
        (
            "MutatingWebhookConfiguration",
            "/metadata/annotations/cert-manager.io~1inject-ca-from",
            json!("daemonset-scale/daemonset-scale"),
        ),
        (
            "Deployment",
            &format!("{pod}/containers/0/env/2/name"),
            json!("NO_PROXY"),
        ),
        (
            "ServiceAccount",
            "/metadata/annotations/role",
            json!("scaler"),
        ),
        (
            "ServiceMonitor",
            "/metadata/labels/release",
            json!("monitoring"),
        ),
        (
            "PrometheusRule",
            "/spec/groups/0/rules/0/alert",
            json!("DaemonSetScaleDown"),
        ),
        (
            "NetworkPolicy",
            "/spec/ingress/0/from/0/ipBlock/cidr",
            json!("10.0.0.0/8"),
        ),
    ] {
        assert_eq!(
            all[&format!("{object}/daemonset-scale")].pointer(field),
            Some(&value),
            "{object}{field}"
        );
    }
    for (name, object) in all.iter() {
        assert_eq!(
            object["metadata"]["annotations"]["owner"], "platform",
            "{name}"
        );
    }
    assert!(!all.contains_key("Secret/daemonset-scale-tls"));

    // The bed has neither cert-manager's definitions nor the Prometheus operator's.
    let is_built_in = |object: &&Value| {
        !["cert-manager.io/v1", "monitoring.coreos.com/v1"].contains(&object["apiVersion"].text())
    };
    let scene = shared(0);
    for namespace in ["storage", "ingress"] {
        scene.admin.create(
            "/api/v1/namespaces",
            &json!({"metadata": {"name": namespace}}),
        );
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": all.values().filter(is_built_in).collect::<Vec<_>>()});
    let file = scene.sandbox.write("rendered.json", list.to_string());
    scene
        .kubectl(&format!(
            "apply --dry-run=server --validate=strict -f {file}"
        ))
        .success();
}

#[test]
fn applying_the_manifests_again_changes_nothing() {
    let scene = crate::own(0);
    let state = || {
        let pods: Vec<_> = scene
            .replicas()
            .iter()
            .map(|replica| replica.name().to_owned())
            .collect();
        (
            scene.ca_bundle(),
            scene.admin.get(WEBHOOK)["metadata"]["generation"].int(),
            pods,
        )
    };
    let (before, states) = (
        state(),
        scene.admin.record(API_SERVICE.rsplit_once('/').unwrap().0),
    );
    for flags in [
        "",
        "--server-side",
        "--server-side --field-manager=flux --force-conflicts",
    ] {
        scene
            .kubectl(&format!("apply -k manifests {flags}"))
            .success();
        assert_eq!(
            scene
                .kubectl(&format!("diff -k manifests {flags}"))
                .success(),
            ""
        );
    }
    assert_eq!(state(), before);
    assert!(
        states
            .states()
            .iter()
            .all(|state| state["spec"]["caBundle"].is_string())
    );
}

#[test]
fn helm_installs_upgrades_and_uninstalls_under_restricted_pod_security() {
    let scene = bare(3);
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    scene.admin.create(
        "/api/v1/namespaces",
        &json!({"metadata": {"name": "addons", "labels": labels}}),
    );
    eventually("the refusal of an unconfined pod", true, || {
        scene
            .kubectl("run unconfined --image=agent.invalid/agent -n addons")
            .failure()
            .contains("violates PodSecurity")
    });
    helm_install(&scene, "addons", "");
    let original = link_and_mark(&scene);
    let bundle = scene.ca_bundle();

    let states = scene.admin.record(API_SERVICE.rsplit_once('/').unwrap().0);
    helm_install(&scene, "addons", "--set link=opt-in,ports.api=9443");
    eventually("linked pods", 0, || scene.linked("agent"));
    assert!(
        scene.ca_bundle() == bundle
            && states
                .states()
                .iter()
                .all(|state| state["spec"]["caBundle"].is_string())
    );
    assert_eq!(
        scene.cli("check -o json").json()["install"]["link"],
        "opt-in"
    );

    helm_install(&scene, "addons", "--set link=all");
    scene.await_agent(3);
    helm_install(&scene, "addons", "--set link=off");
    assert_eq!(
        owners(&scene, "agent"),
        original,
        "turning the link off unlinks"
    );
    helm_install(&scene, "addons", "--set link=all");
    scene.await_agent(3);

    scene.helm("uninstall daemonset-scale -n addons").success();
    assert_nothing_left(&scene, &original);
}
