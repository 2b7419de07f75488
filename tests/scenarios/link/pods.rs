//! Which pods are linked, and what still works on them.

use serde_json::json;
use testbed::{
    Json, Scene, eventually,
    objects::{is_linked, pod_path, workload},
};

use crate::{assert_has, bare, has_mark, helm_install, owners, shared};

fn choose(scene: &Scene, what: &str, value: Option<&str>) {
    scene.merge(
        what,
        json!({"metadata": {"annotations": {"daemonset-scale.io/link": value}}}),
    );
}

#[test]
fn only_pods_whose_budget_needs_a_scale_are_written_to() {
    let scene = shared(2);
    scene.budget("counted", json!({"minAvailable": 1}));
    scene.budget(
        "selectorless",
        json!({"maxUnavailable": 1, "selector": null}),
    );
    let states = scene.admin.record(&scene.path("pods"));
    scene.daemonset("counted", 2, json!({}));
    scene.daemonset("free", 2, json!({}));
    scene.budgeted_agent(2);
    scene.await_numbers("counted", [2, 2, 1, 1]);

    assert!(
        states
            .states()
            .iter()
            .all(|pod| pod.name().starts_with("agent-") || !is_linked(pod))
    );
    let mut writes = scene.audit();
    writes.retain(|call| {
        call.is_our_write() && call.namespace == scene.namespace && call.resource != "events"
    });
    assert!(
        !writes.is_empty() && writes.iter().all(|write| write.name.starts_with("agent")),
        "{writes:?}"
    );
}

#[test]
fn the_link_comes_and_goes_with_the_budget() {
    let scene = shared(3);
    scene.daemonset("agent", 3, json!({}));
    let other = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "c", "uid": scene.create("configmaps", &json!({"metadata": {"name": "c"}})).uid()});
    let first = &scene.pods("agent")[0];
    let real = &first["metadata"]["ownerReferences"][0];
    scene.admin.merge(
        &pod_path(first),
        &json!({"metadata": {"ownerReferences": [other, real]}}),
    );
    let original = owners(&scene, "agent");

    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_agent(3);
    let reference = |api_version, controller: bool| {
        json!({"apiVersion": api_version, "kind": "DaemonSet", "name": "agent", "uid": real["uid"],
               "controller": controller, "blockOwnerDeletion": !controller})
    };
    assert_eq!(
        owners(&scene, "agent")[0].1,
        json!([
            other,
            reference("daemonset-scale.io/v1", true),
            reference("apps/v1", false)
        ])
    );
    eventually("Linked Events", 1, || scene.events("Linked").len());
    assert_has(
        &scene
            .kubectl(&format!("describe pdb agent -n {}", scene.namespace))
            .success(),
        "Linked 3 pods of DaemonSet agent",
    );

    let apply = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": first.name(), "labels": {"applied": "yes"}}});
    let applied = scene
        .admin
        .patch(
            &format!("{}?fieldManager=test", pod_path(first)),
            "application/apply-patch+yaml",
            &apply,
        )
        .ok();
    assert_eq!(
        applied["metadata"]["ownerReferences"],
        owners(&scene, "agent")[0].1,
        "server-side apply keeps the link"
    );

    let select = |app| {
        scene.merge(
            "poddisruptionbudgets/agent",
            json!({"spec": {"selector": {"matchLabels": {"app": app}}}}),
        )
    };
    select("other");
    eventually("the references", original.clone(), || {
        owners(&scene, "agent")
    });
    eventually("Unlinked Events", 1, || scene.events("Unlinked").len());
    eventually("the mark", false, || has_mark(&scene, "agent"));
    select("agent");
    scene.await_agent(3);
    scene.delete("poddisruptionbudgets/agent");
    eventually("the references", original, || owners(&scene, "agent"));
}

#[test]
fn a_pod_is_linked_by_its_own_labels() {
    let scene = shared(3);
    scene.daemonset("agent", 3, json!({}));
    scene.budget(
        "some",
        json!({"maxUnavailable": 1, "selector": {"matchLabels": {"chosen": "yes"}}}),
    );
    let pod = pod_path(&scene.pods("agent")[0]);
    for (label, linked) in [(Some("yes"), 1), (None, 0)] {
        scene
            .admin
            .merge(&pod, &json!({"metadata": {"labels": {"chosen": label}}}));
        eventually("linked pods", linked, || scene.linked("agent"));
    }
}

#[test]
fn a_linked_pod_that_is_relabelled_is_let_go() {
    let scene = shared(2);
    scene.budgeted_agent(2);
    let pod = pod_path(&scene.pods("agent")[0]);
    scene.admin.merge(
        &pod,
        &json!({"metadata": {"labels": {"app": "quarantined"}}}),
    );
    eventually("its owners", json!(null), || {
        scene.admin.get(&pod)["metadata"]["ownerReferences"].take()
    });
    scene.await_agent(2);
    assert_eq!(scene.uids("quarantined").len(), 1);
}

#[test]
fn the_annotation_opts_out() {
    let scene = shared(2);
    scene.budgeted_agent(2);
    for (object, other) in [
        ("daemonsets/agent", "poddisruptionbudgets/agent"),
        ("poddisruptionbudgets/agent", "daemonsets/agent"),
    ] {
        choose(&scene, other, Some("true"));
        choose(&scene, object, Some("false"));
        eventually("linked pods", 0, || scene.linked("agent"));
        crate::wake(&scene, "agent");
        scene.await_numbers("agent", [2, 2, 1, 1]);
        assert_eq!(
            crate::check(&scene, "-o json").json()["budgets"][0]["usesFallback"],
            true
        );
        choose(&scene, object, None);
        scene.await_agent(2);
    }
}

#[test]
fn opt_in_mode_links_only_when_asked() {
    let scene = bare(2);
    helm_install(&scene, "daemonset-scale", "--set link=opt-in");
    for name in ["agent", "unasked"] {
        scene.budget(name, json!({"maxUnavailable": 1}));
        scene.daemonset(name, 2, json!({}));
    }
    choose(&scene, "poddisruptionbudgets/agent", Some("true"));
    scene.await_agent(2);
    assert_eq!(scene.linked("unasked"), 0);
    scene.await_numbers("unasked", [2, 2, 1, 1]);
}

#[test]
fn every_kind_of_deletion_works() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let delete = |cascade| {
        scene
            .kubectl(&format!(
                "delete ds agent --cascade={cascade} --timeout=120s -n {}",
                scene.namespace
            ))
            .success()
    };
    let uids = scene.uids("agent");
    delete("orphan");
    eventually("owned pods", 0, || {
        owners(&scene, "agent")
            .iter()
            .filter(|(_, owners)| !owners.is_null())
            .count()
    });
    scene.daemonset("agent", 3, json!({}));
    scene.await_agent(3);
    assert_eq!(scene.uids("agent"), uids, "the orphans are adopted");

    delete("foreground");
    assert_eq!(
        scene.pods("agent").len(),
        0,
        "foreground deletion waits for the pods"
    );
    scene.daemonset("agent", 3, json!({}));
    scene.await_agent(3);
    delete("background");
    scene.await_pods("agent", 0);
}

#[test]
fn a_daemonset_made_again_under_its_name_gets_its_own_pods() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let old = scene.uids("agent");
    scene.delete("daemonsets/agent");
    let new = scene.create("daemonsets", &workload("agent"));
    eventually("old pods", 0, || {
        scene
            .pods("agent")
            .iter()
            .filter(|pod| old.contains(pod.uid()))
            .count()
    });
    scene.await_agent(3);
    assert!(
        owners(&scene, "agent")
            .iter()
            .all(|(_, owners)| owners.items().iter().all(|owner| owner["uid"] == new.uid()))
    );
}

#[test]
fn daemonsets_whose_selectors_overlap_keep_their_pods() {
    let scene = shared(3);
    scene.daemonset("agent", 3, json!({}));
    scene.create(
        "daemonsets",
        &testbed::objects::merged(workload("agent"), json!({"metadata": {"name": "twin"}})),
    );
    scene.await_pods("agent", 6);
    let original = owners(&scene, "agent");
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_agent(6);
    scene.delete("poddisruptionbudgets/agent");
    eventually("the references", original, || owners(&scene, "agent"));
}

#[test]
fn a_namespace_with_linked_pods_can_be_deleted() {
    let scene = crate::own(3);
    scene.budgeted_agent(3);
    scene
        .kubectl(&format!(
            "delete namespace {} --timeout=120s",
            scene.namespace
        ))
        .success();
    assert_eq!(scene.pods("agent").len(), 0);
    eventually("linked pods", 0.0, || scene.leader().metric("linked_pods"));
}
