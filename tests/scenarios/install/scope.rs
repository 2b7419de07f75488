//! Rolling out by namespace.

use serde_json::json;
use testbed::{NAMESPACE, eventually, holds_for};

use super::uninstall::link_and_mark;
use crate::{assert_has, bare, check, codes, has_mark, helm_install, may, owners, wake};

#[test]
fn outside_the_scope_we_link_nudge_and_complete_nothing() {
    let scene = bare(3);
    let name = &scene.namespace;
    helm_install(
        &scene,
        NAMESPACE,
        &format!("--set namespaces.include={{{name},other}}"),
    );
    let original = link_and_mark(&scene);
    for right in ["patch pods", "patch pdb"] {
        assert_eq!(
            [&**name, "default", "other"]
                .map(|namespace| may(&scene, &format!("{right} -n {namespace}"))),
            [true, false, false]
        );
    }
    for flags in [
        format!("--exclude-namespaces {name}"),
        "--include-namespaces other".into(),
    ] {
        let preview = check(&scene, &format!("{flags} -o json"));
        assert_eq!(
            (preview.code, codes(&preview.json(), "/agent")),
            (1, vec!["WouldFail"])
        );
    }

    helm_install(
        &scene,
        NAMESPACE,
        &format!("--reuse-values --set namespaces.exclude={{{name}}}"),
    );
    eventually(
        "the references and our annotation",
        (original, false),
        || (owners(&scene, "agent"), has_mark(&scene, "agent")),
    );
    scene.await_failure("agent");
    let activity = || {
        (
            scene.our_writes("poddisruptionbudgets"),
            scene.metric("fallback_declined_total"),
            scene.numbers("agent"),
        )
    };
    holds_for(
        3,
        "our writes, the webhook's calls and the budget",
        activity(),
        || {
            wake(&scene, "agent");
            activity()
        },
    );
    assert_eq!(
        scene.admin.get(&scene.view("daemonsets/agent/scale"))["spec"],
        json!({"replicas": 3})
    );
    assert_has(
        &check(&scene, "").stdout,
        "Bring its namespace into --include-namespaces",
    );
    assert_eq!(
        [
            check(&scene, "").code,
            check(&scene, "--ignore-left-out --fail-on warning").code
        ],
        [1, 0]
    );

    // The server loses its rights in a namespace that leaves the list, so a hook Job unlinks there.
    helm_install(
        &scene,
        NAMESPACE,
        &format!("--set namespaces.include={{{name}}}"),
    );
    eventually("linked pods", 3, || scene.linked("agent"));
    let upgrade = scene.helm(&format!(
        "upgrade daemonset-scale manifests/chart -n {NAMESPACE} --set namespaces.include={{other}}"
    ));
    assert_has(&upgrade.success(), "The namespace other does not exist");
    assert_eq!(scene.linked("agent"), 0);
    scene.await_install();
}
