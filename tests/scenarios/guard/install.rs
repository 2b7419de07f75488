//! What the drain guard adds to an install, and that all of it goes again.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{
    Json, NAMESPACE, Scene, client::MERGE, eventually, guard::PODS, objects::merged,
    process::Process,
};

use super::drains::drain_all;
use crate::{
    assert_has, bare, check, codes, helm_install, install::uninstall::assert_nothing_left, may,
    options, own, owners, shared, snippet, webhooks,
};

fn leftovers(scene: &Scene) -> Vec<String> {
    let kinds = "pods,configmaps,daemonsets.apps,validatingwebhookconfigurations,validatingadmissionpolicies,priorityclasses,clusterroles,roles";
    let all = scene.kubectl(&format!("get {kinds} -A -o name")).success();
    all.lines()
        .filter(|name| name.contains("scale-guard") || name.contains("scale:guard"))
        .map(String::from)
        .collect()
}

#[test]
fn without_it_there_is_no_right_and_no_webhook_and_check_suggests_it() {
    let scene = bare(1);
    helm_install(&scene, NAMESPACE, "--set guardDrains=false");
    assert_eq!(
        (
            leftovers(&scene).len(),
            may(&scene, "create pods -n daemonset-scale")
        ),
        (0, false)
    );
    scene.daemonset("agent", 1, testbed::guard::tolerant());
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_agent(1);
    assert_eq!(
        codes(&check(&scene, "-o json").json(), "/agent"),
        ["PacesNothing"]
    );
    assert!(!check(&scene, "").success().contains("Karpenter"));
    scene.merge(
        "poddisruptionbudgets/agent",
        testbed::guard::annotation("guard-drains", "false"),
    );
    assert_eq!(codes(&check(&scene, "-o json").json(), "/agent"), [""; 0]);
    scene.merge("poddisruptionbudgets/agent", testbed::guard::annotated());
    assert_eq!(
        codes(&check(&scene, "-o json").json(), "/agent"),
        ["GuardOff"]
    );
    assert_has(
        &check(&scene, "--guard-drains=true").success(),
        "It guards 1 PDB",
    );
}

#[test]
fn the_policy_admits_the_guard_pod_and_no_other() {
    let scene = shared(1);
    scene.guarded_agent(1, json!({"maxUnavailable": 1}));
    let stored = scene.guard_pods().remove(0);
    let metadata = json!({"name": "daemonset-scale-guard-new", "labels": stored["metadata"]["labels"], "ownerReferences": stored["metadata"]["ownerReferences"]});
    let pod = json!({"metadata": metadata, "spec": stored["spec"]});
    let us = scene.client_as(NAMESPACE, "daemonset-scale");
    let create = |pod: &Value| us.call("POST", &format!("{PODS}?dryRun=All"), pod);
    create(&pod).ok();

    // Pod Security would refuse some of these first, and a namespace that Helm makes does not enforce it.
    let enforce = |level: Value| {
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
        scene
            .admin
            .merge("/api/v1/namespaces/daemonset-scale", &labels)
    };
    enforce(Value::Null);
    let on_host = merged(pod.clone(), json!({"spec": {"hostNetwork": true}}));
    eventually("Pod Security", false, || {
        create(&on_host).message().contains("PodSecurity")
    });
    let container = |change: Value| json!({"spec": {"containers": [merged(stored["spec"]["containers"][0].clone(), change)]}});
    let secret = json!({"name": "daemonset-scale-tls", "key": "tls.key"});
    let anti_affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone", "labelSelector": {}}]});
    let never = [
        ("metadata.name", json!({"metadata": {"name": "other"}})),
        (
            "metadata.labels",
            json!({"metadata": {"labels": {"app.kubernetes.io/name": "daemonset-scale"}}}),
        ),
        (
            "metadata.ownerReferences",
            json!({"metadata": {"ownerReferences": null}}),
        ),
        ("spec.hostNetwork", json!({"spec": {"hostNetwork": true}})),
        ("spec.hostPID", json!({"spec": {"hostPID": true}})),
        (
            "spec.automountServiceAccountToken",
            json!({"spec": {"automountServiceAccountToken": true}}),
        ),
        (
            "spec.volumes",
            json!({"spec": {"volumes": [{"name": "host", "hostPath": {"path": "/"}}]}}),
        ),
        (
            "spec.priority",
            json!({"spec": {"priorityClassName": "system-node-critical", "priority": null, "preemptionPolicy": null}}),
        ),
        (
            "securityContext.privileged",
            container(
                json!({"securityContext": {"privileged": true, "allowPrivilegeEscalation": true}}),
            ),
        ),
    ];
    let not_while_it_can_run = [
        (
            "spec.tolerations",
            json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
        ),
        (
            "spec.preemptionPolicy",
            json!({"spec": {"priorityClassName": null, "priority": null, "preemptionPolicy": null}}),
        ),
        (
            "spec.affinity.podAntiAffinity",
            json!({"spec": {"affinity": {"podAntiAffinity": anti_affinity}}}),
        ),
        (
            "spec.initContainers",
            json!({"spec": {"initContainers": [{"name": "first", "image": "other.invalid/other"}]}}),
        ),
        (
            "spec.volumes",
            json!({"spec": {"volumes": [{"name": "key", "secret": {"secretName": "daemonset-scale-tls"}}]}}),
        ),
        (
            "securityContext.runAsNonRoot",
            json!({"spec": {"securityContext": {"runAsNonRoot": false}}}),
        ),
        (
            "securityContext.runAsNonRoot",
            container(json!({"securityContext": {"runAsNonRoot": false}})),
        ),
        (
            "securityContext.seccompProfile",
            container(json!({"securityContext": {"seccompProfile": {"type": "Unconfined"}}})),
        ),
        (
            "securityContext.sysctls",
            json!({"spec": {"securityContext": {"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "0"}]}}}),
        ),
        (
            "other.invalid/other",
            container(json!({"image": "other.invalid/other"})),
        ),
        ("args", container(json!({"args": ["serve"]}))),
        ("command", container(json!({"command": ["sh"]}))),
        (
            "envFrom",
            container(json!({"envFrom": [{"secretRef": {"name": "daemonset-scale-tls"}}]})),
        ),
        (
            "env",
            container(json!({"env": [{"name": "KEY", "valueFrom": {"secretKeyRef": secret}}]})),
        ),
        (
            "livenessProbe",
            container(json!({"livenessProbe": {"exec": {"command": ["sh"]}}})),
        ),
        (
            "livenessProbe",
            container(json!({"livenessProbe": {"httpGet": {"host": "127.0.0.1", "port": 1}}})),
        ),
        (
            "ports",
            container(json!({"ports": [{"containerPort": 80, "hostPort": 80}]})),
        ),
        (
            "resources.requests",
            container(json!({"resources": {"requests": {"cpu": "64"}}})),
        ),
        (
            "securityContext.allowPrivilegeEscalation",
            container(json!({"securityContext": {"allowPrivilegeEscalation": true}})),
        ),
        (
            "securityContext.capabilities",
            container(json!({"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}})),
        ),
    ];
    let to_finish = merged(
        pod.clone(),
        json!({"spec": {"nodeName": null, "schedulingGates": [{"name": "daemonset-scale.io/finish"}]}}),
    );
    for (base, changes) in [
        (&pod, &never[..]),
        (&to_finish, &never),
        (&pod, &not_while_it_can_run),
    ] {
        for (field, change) in changes {
            let answer = create(&merged(base.clone(), change.clone()));
            let named = answer.message().split_once("may only create a guard pod");
            assert!(
                named.is_some_and(|(_, rest)| rest.contains(field)),
                "{change}: {answer:?}"
            );
        }
    }

    // A pod with that gate may have any container, and so must finish before it gets to a node.
    let other = merged(
        to_finish,
        container(json!({"image": "other.invalid/other"})),
    );
    let path = format!(
        "{PODS}/{}",
        us.create(
            PODS,
            &merged(
                other,
                json!({"metadata": {"name": "daemonset-scale-guard-other"}})
            )
        )
        .name()
    );
    let ungate = || us.patch(&path, MERGE, &json!({"spec": {"schedulingGates": null}}));
    let set_phase = |phase| {
        us.patch(
            &format!("{path}/status"),
            MERGE,
            &json!({"status": {"phase": phase}}),
        )
    };
    let binding = json!({"metadata": {"name": "daemonset-scale-guard-other"}, "target": {"name": "worker-0"}});
    assert_has(
        us.call("POST", &format!("{path}/binding"), &binding)
            .message(),
        "schedulingGates",
    );
    assert_has(ungate().message(), "may only ungate");
    set_phase("Succeeded").ok();
    ungate().ok();
    assert_has(set_phase("Pending").message(), "no other phase");
    enforce(json!("restricted"));
    assert!(!may(&scene, &format!("create pods -n {}", scene.namespace)));
    let replica = format!("{PODS}/{}?dryRun=All", scene.leader().name());
    assert_has(
        us.call("DELETE", &replica, &Value::Null).message(),
        "may not delete a pod",
    );

    let guard_pod = format!("{PODS}/{}", stored.name());
    let patch = |path: &str, change: Value| us.patch(&format!("{path}?dryRun=All"), MERGE, &change);
    let hint = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    patch(&guard_pod, hint.clone()).ok();
    for (path, change) in [
        (
            guard_pod.clone(),
            container(json!({"image": "other.invalid/other"})),
        ),
        (
            guard_pod.clone(),
            json!({"metadata": {"labels": {"app.kubernetes.io/name": "daemonset-scale"}}}),
        ),
        (
            format!("{guard_pod}/status"),
            json!({"status": {"podIP": "10.0.0.1", "podIPs": null}}),
        ),
        (format!("{PODS}/{}", scene.leader().name()), hint),
    ] {
        assert_has(patch(&path, change).message(), "daemonset-scale may only");
    }
    let binding =
        json!({"metadata": {"name": scene.leader().name()}, "target": {"name": "worker-0"}});
    let bound = us.call(
        "POST",
        &format!("{PODS}/{}/binding?dryRun=All", scene.leader().name()),
        &binding,
    );
    assert_has(bound.message(), "may only bind a guard pod");
}

#[test]
fn a_guard_pods_process_ends_on_sigterm() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut process = Process::spawn(
        Command::new(options().binary).arg("pause").env_clear(),
        log.path(),
    );
    // As a container's first process, it would ignore a signal that it does not catch.
    eventually("a handler for SIGTERM", true, || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
        let caught = status
            .lines()
            .find_map(|line| line.strip_prefix("SigCgt:"))
            .unwrap();
        u64::from_str_radix(caught.trim(), 16).unwrap() & 1 << 14 != 0
    });
    process.signal("TERM");
    eventually("its exit code", Some(0), || process.exit_code());
}

#[test]
fn kubectl_removes_all_of_it_by_annotation_and_by_uninstall() {
    let scene = own(2);
    scene.guarded_agent(2, json!({"maxUnavailable": 1}));
    let set_annotation = |value: Value| {
        scene.merge(
            "poddisruptionbudgets/agent",
            json!({"metadata": {"annotations": {"daemonset-scale.io/guard-drains": value}}}),
        )
    };
    let stored = || {
        (
            scene.guard_pods().len(),
            scene.admin.get(&format!(
                "{}/daemonset-scale-guard",
                testbed::guard::CONFIG_MAPS
            ))["data"]
                .take(),
        )
    };
    let reserve = || {
        scene.set_cordoned("worker-0", false);
        scene.await_guard_pods(2);
        scene.await_admission("worker-0");
    };

    reserve();
    set_annotation(Value::Null);
    scene.set_cordoned("worker-0", false);
    eventually(
        "guard pods and stored state",
        (0, json!({"reservations": r#"{"version":3,"nodes":{}}"#})),
        stored,
    );

    scene.merge("daemonsets/agent", testbed::guard::annotated());
    eventually("the mark", json!("agent"), || {
        scene.get("poddisruptionbudgets/agent")["metadata"]["annotations"]["daemonset-scale.io/guarded-by"].take()
    });
    reserve();
    scene
        .shell(&snippet("docs/operations.md", "uninstall"))
        .success();
    assert_nothing_left(&scene, &owners(&scene, "agent"));
}

#[test]
fn helm_installs_it_under_restricted_pod_security_and_removes_it() {
    let scene = bare(4);
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    scene.admin.create(
        "/api/v1/namespaces",
        &json!({"metadata": {"name": NAMESPACE, "labels": labels}}),
    );
    let values = "--set link=off,imagePullSecrets[0].name=pull,image.repository=registry.invalid/daemonset-scale";
    helm_install(&scene, NAMESPACE, values);
    assert_eq!(
        webhooks(&scene),
        ["fallback", "eviction", "guard", "rollout"]
    );
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));
    let (guard, server) = (
        scene.guard_pods().remove(0)["spec"].take(),
        scene.leader().pod["spec"].clone(),
    );
    assert_eq!(
        guard["containers"][0]["image"].text(),
        server["containers"][0]["image"]
    );
    assert_eq!(guard["imagePullSecrets"], server["imagePullSecrets"]);
    drain_all(&scene, 1);

    helm_install(&scene, NAMESPACE, &format!("{values},guardDrains=false"));
    eventually("what is left", [""; 0], || leftovers(&scene));
}
