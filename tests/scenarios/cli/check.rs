//! `daemonset-scale check`.

use serde_json::json;
use testbed::{
    Json, WEBHOOK, eventually,
    objects::{template, workload},
};

use crate::{assert_has, bare, check, codes, rows, shared};

#[test]
fn it_works_before_during_and_after_a_healthy_install() {
    let scene = bare(5);
    assert_has(
        &scene.cli("check").success(),
        "No budget selects DaemonSet pods in namespace default.",
    );
    scene.daemonset("agent", 5, json!({}));
    scene.budget("agent", json!({"maxUnavailable": "30%"}));
    scene.await_failure("agent");
    let before = check(&scene, "");
    assert_eq!(
        rows(&before.stdout)[..2],
        [
            "NAME DAEMONSETS LIMIT STATE EXPECTED HEALTHY DESIRED ALLOWED LINKED DRAINS-WAIT",
            "agent agent maxUnavailable=30% SyncFailed 0->5 0->5 0->3 0->2 0->5 no"
        ]
    );
    assert_has(&before.stdout, "Install daemonset-scale.");
    assert!(before.code == 1 && !before.stdout.contains('\x1b'));
    let predicted = check(&scene, "-o json").json()["budgets"][0]["withScale"].take();
    assert_eq!(
        check(&scene, "-o json --link opt-in").json()["budgets"][0]["podsToLink"],
        0
    );

    scene.install("manifests");
    scene.await_numbers("agent", [5, 5, 3, 2]);
    eventually("linked pods", 5, || scene.linked("agent"));
    scene
        .kubectl(&format!(
            "config set-context --current --namespace={}",
            scene.namespace
        ))
        .success();
    let healthy = scene.cli("check -o json");
    let (code, mut healthy) = (healthy.code, healthy.json());
    assert!(healthy["install"]["certificateExpiry"].take().is_string());
    let install = json!({"apiService": "Healthy", "webhook": "Healthy", "certificateExpiry": null, "link": "all",
        "flagsKnown": true, "guardDrains": true, "evictionCheck": "Healthy", "includeNamespaces": [], "excludeNamespaces": [],
        "podsLeftLinked": 0});
    let guard = json!({"webhook": "Healthy", "budgets": [], "reservations": [], "waits": [], "unguardedNodes": []});
    let budget = json!({"namespace": scene.namespace, "name": "agent", "daemonSets": ["agent"], "limit": {"maxUnavailable": "30%"},
        "state": "Synced", "now": predicted, "withScale": predicted, "podsLinked": 5, "podsToLink": 5,
        "needsScale": true, "leftOut": false, "guarded": false, "usesFallback": false, "accounting": {"limitAllows": 2, "causes": []}});
    assert_eq!(
        (code, healthy),
        (
            0,
            json!({"verdict": "Healthy", "install": install, "budgets": [budget], "guard": guard, "findings": [], "unseen": []})
        )
    );
    assert!(
        rows(&scene.cli("check -A").success())[1]
            .starts_with(&format!("{} agent", scene.namespace))
    );
    let as_plugin = r#"cd "$HOME/bin"; ln -s daemonset-scale kubectl-daemonset_scale; kubectl daemonset-scale check"#;
    assert_has(&scene.shell(as_plugin).success(), "Healthy.");

    scene.begin_outage();
    scene.admin.delete(WEBHOOK);
    eventually(
        "the findings",
        "APIServiceUnavailable WebhookBroken EvictionCheckBroken GuardWebhookBroken",
        || codes(&check(&scene, "-o json").json(), "install").join(" "),
    );
    assert_eq!(check(&scene, "").code, 1);
}

#[test]
fn it_warns_of_each_trap() {
    let scene = shared(2);
    let one = || json!({"maxUnavailable": 1});
    let both = |first, second| json!({"maxUnavailable": 1, "selector": {"matchExpressions": [{"key": "app", "operator": "In", "values": [first, second]}]}});
    for name in ["blocked", "twice", "batch", "unready", "caught", "typo"] {
        scene.daemonset(name, 2, json!({}));
    }
    let job =
        testbed::objects::merged(template("job"), json!({"spec": {"restartPolicy": "Never"}}));
    scene.create(
        "jobs",
        &json!({"metadata": {"name": "job"}, "spec": {"template": job}}),
    );
    scene.create("deployments", &workload("web"));
    scene.set_ready(&scene.pods("unready")[0], false);
    scene.merge(
        "daemonsets/typo",
        json!({"metadata": {"annotations": {"daemonset-scale.io/link": "\u{1b}[31myes"}}}),
    );
    let traps = [
        ("blocked", json!({"minAvailable": "51%"}), "NeverAllows"),
        ("twice", one(), "TwoBudgets"),
        ("again", both("twice", "twice"), "TwoBudgets"),
        (
            "batch",
            both("batch", "job"),
            "SyncFailed OwnerWithoutScale",
        ),
        ("unready", one(), "UnreadyPods"),
        ("web", both("web", "caught"), "MixedOwners"),
        ("typo", one(), "UnknownAnnotationValue"),
    ];
    for (name, spec, _) in traps.iter() {
        scene.budget(name, spec.clone());
    }
    eventually(
        "the findings",
        traps.each_ref().map(|(.., found)| *found),
        || {
            let report = check(&scene, "-o json").json();
            traps
                .each_ref()
                .map(|(name, ..)| codes(&report, &format!("/{name}")).join(" "))
        },
    );
    let text = check(&scene, "").stdout;
    assert_has(&text, "pods of Deployment web and of DaemonSet caught");
    assert_has(&text, "pods of Job job, with no scale");
    assert!(!text.contains('\x1b'));
}

#[test]
fn it_says_what_it_could_not_see() {
    let scene = shared(2);
    scene.budgeted_agent(2);
    let kubeconfig = format!(
        "--kubeconfig {}",
        scene.kubeconfig_as(&scene.namespace, "default")
    );
    let blind = check(&scene, &kubeconfig);
    assert_eq!(blind.code, 2);
    assert_has(
        &blind.stdout,
        "budgets: poddisruptionbudgets.policy is forbidden",
    );
    assert!(!blind.stdout.contains("No budget"));

    scene
        .kubectl(&format!(
            "create rolebinding v --clusterrole=view --serviceaccount={0}:default -n {0}",
            scene.namespace
        ))
        .success();
    let report = testbed::wait_for("the right", || {
        Some(check(&scene, &format!("{kubeconfig} -o json")).json())
            .filter(|report| report["unseen"].items().len() == 3)
            .ok_or("none")
    });
    assert_eq!(
        [
            &report["verdict"],
            &report["install"]["apiService"],
            &report["budgets"][0]["state"]
        ],
        ["Healthy", "Healthy", "Synced"]
    );
    assert_eq!(check(&scene, &kubeconfig).code, 0);
    let explained = scene
        .cli(&format!(
            "explain agent -n {} {kubeconfig}",
            scene.namespace
        ))
        .success();
    assert_has(&explained, "nodes: nodes is forbidden");
    assert_has(&explained, "budget agent allows 1 disruption");
}
