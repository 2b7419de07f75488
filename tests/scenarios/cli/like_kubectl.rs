//! `check -f` reads what the real kubectl reads, with the same meaning, and refuses what kube-apiserver refuses.

use serde_json::{Value, json};
use testbed::{
    Json, Scene,
    objects::{budget, merged, workload},
};

use crate::{assert_has, shared};

const DAEMONSET: &str = "apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
    spec:
      containers: [{name: c, image: 'x:1'}]
";
const PDB: &str = "apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: agent
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: agent}
";

fn typed(pdb: Value, daemonset: Value) -> [Value; 2] {
    [
        merged(
            merged(budget("agent", json!({"maxUnavailable": 1})), pdb),
            json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}),
        ),
        merged(
            merged(workload("agent"), daemonset),
            json!({"apiVersion": "apps/v1", "kind": "DaemonSet"}),
        ),
    ]
}

fn apply(scene: &Scene, file: &str) -> testbed::process::Outcome {
    scene.kubectl(&format!(
        "create --dry-run=server --validate=strict -o json -n {} -f {file}",
        scene.namespace
    ))
}

#[test]
fn every_form_that_kubectl_reads_means_the_same() {
    let scene = shared(0);
    let clean = format!("{DAEMONSET}---\n{PDB}");
    let [pdb, daemonset] = typed(json!({}), json!({}));
    let annotated = |value: &str| {
        clean.replacen(
            "  name: agent\n",
            &format!("  name: agent\n  annotations:\n    note: {value}\n"),
            1,
        )
    };
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(order))
    };
    let aliases = Vec::from_iter((0..300).map(|at| format!("a{at}: *v"))).join(", ");
    let texts = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        format!("---\n--- # nothing\nnull\n---\n{DAEMONSET}...\n---\n{PDB}\n---"),
        format!("{}{clean}", "# a comment\n".repeat(2000)),
        format!("{}{clean}", "---\n".repeat(2000)),
        clean.replace("spec:\n  maxU", "spec:\t\n  maxU").replace(": 1\n", ":\t1 # one\n"),
        clean.replace(": 1\n", ": 010\n"),
        clean.replace(": 1\n", ": 0x10\n"),
        clean.replace(": 1\n", ": 1_0\n"),
        clean.replace(": 1\n", ": +2.0\n"),
        clean.replace(": 1\n", ": !!int \"3\"\n"),
        clean.replace(": 1\n", ": 25%\n"),
        clean.replace("  maxUnavailable: 1\n", "  <<: {maxUnavailable: 2}\n  minAvailable: ~\n"),
        clean.replace("  maxUnavailable: 1\n", "  maxUnavailable: 5\n  maxUnavailable: 2\n"),
        clean.replacen("{app: agent}", "&labels {app: agent}", 1).replacen(
            "labels: {app: agent}",
            "labels: *labels",
            1,
        ),
        clean.replace("{app: agent}", "{\n      app: agent,\n    }"),
        clean.replace("{app: agent}", "{app: 12e4567, 8080: '1', empty: }"),
        clean.replace("      containers", "      hostNetwork: yes\n      hostPID: Off\n      containers"),
        clean.replace("image: 'x:1'", "image: 'x:1', resources: {limits: {cpu: 0.5, memory: 1e9}}"),
        clean.replacen(
            "  name: agent\n",
            &format!("  name: agent\n  creationTimestamp: null\n  annotations: {{first: &v x, {aliases}}}\n"),
            1,
        ),
        annotated("2026-01-01"),
        annotated("12:30"),
        annotated("1.2.3"),
        annotated("!!str 12"),
        annotated("|\n      --- not a separator\n      \ttabbed"),
        annotated("\"\\u00e9\\x41\\\n      folded\""),
        format!("{daemonset}{pdb}"),
        format!("\u{feff}{daemonset:#}\n\n{pdb:#}").replace("  ", "\t"),
        json!({"apiVersion": "v1", "kind": "List", "items": [daemonset, pdb]}).to_string().replace('/', "\\/"),
        format!(
            "{DAEMONSET}---\n{}",
            json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudgetList", "items": [budget("agent", json!({"minAvailable": 2}))]})
        ),
    ];
    let encoded = [
        utf16(&clean, u16::to_le_bytes),
        utf16(&clean, u16::to_be_bytes),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
    ];

    let mut differences = Vec::new();
    for (at, content) in texts
        .into_iter()
        .map(String::into_bytes)
        .chain(encoded)
        .enumerate()
    {
        let file = scene.sandbox.write("form.yaml", content);
        let theirs = apply(&scene, &file);
        assert_eq!(theirs.code, 0, "form {at}: {}", theirs.stderr);
        let mut stored = serde_json::Deserializer::from_str(&theirs.stdout)
            .into_iter::<Value>()
            .map(Result::unwrap);
        let stored = stored
            .find(|object| object["kind"] == "PodDisruptionBudget")
            .unwrap();
        let limit = merged(stored["spec"].clone(), json!({"selector": null}));

        let ours = scene.cli(&format!("check -o json -f {file}"));
        let read =
            serde_json::from_str::<Value>(&ours.stdout).unwrap_or_default()["budgets"][0].take();
        if read["limit"] != limit || read["daemonSets"].items() != ["agent"] {
            differences.push(format!("form {at}: {read} for {limit}; {}", ours.stderr));
        }
    }
    assert_eq!(differences, [""; 0]);
}

#[test]
fn what_kube_apiserver_refuses_is_refused_by_its_field() {
    let scene = shared(0);
    let pod = |spec: Value| json!({"spec": {"template": {"spec": spec}}});
    let container = |extra: Value| {
        pod(json!({"containers": [merged(json!({"name": "c", "image": "x"}), extra)]}))
    };
    let rolling = |update: Value| json!({"spec": {"updateStrategy": {"rollingUpdate": update}}});
    let expression =
        |requirement: Value| json!({"spec": {"selector": {"matchExpressions": [requirement]}}});
    let of_pdb = [
        (
            json!({"spec": {"maxUnavailable": -1}}),
            "spec.maxUnavailable",
        ),
        (
            json!({"spec": {"maxUnavailable": "101%"}}),
            "spec.maxUnavailable",
        ),
        (
            json!({"spec": {"maxunavailable": 1}}),
            "spec.maxunavailable",
        ),
        (
            json!({"spec": {"unhealthyPodEvictionPolicy": "Always"}}),
            "spec.unhealthyPodEvictionPolicy",
        ),
        (
            json!({"spec": {"selector": {"app": "agent"}}}),
            "spec.selector.app",
        ),
        (
            json!({"spec": {"selector": {"matchLabels": {"app": true}}}}),
            "spec.selector.matchLabels.app",
        ),
        (
            expression(json!({"key": "app", "operator": "in", "values": ["a"]})),
            "matchExpressions[0].operator",
        ),
        (
            expression(json!({"key": "app", "operator": "In"})),
            "matchExpressions[0].values",
        ),
        (
            json!({"metadata": {"labels": {"team": "a b"}}}),
            "metadata.labels.team",
        ),
    ];
    let of_daemonset = [
        (json!({"metadata": {"name": "Agent"}}), "metadata.name"),
        (json!({"spec": {"replicas": 3}}), "spec.replicas"),
        (json!({"spec": {"selector": null}}), "spec.selector"),
        (
            json!({"spec": {"selector": {"matchLabels": {"app": "other"}}}}),
            "spec.selector",
        ),
        (
            rolling(json!({"maxSurge": 1})),
            "spec.updateStrategy.rollingUpdate",
        ),
        (
            rolling(json!({"maxUnavailable": 0})),
            "spec.updateStrategy.rollingUpdate",
        ),
        (
            pod(json!({"containers": null})),
            "spec.template.spec.containers",
        ),
        (pod(json!({"restartPolicy": "Never"})), "restartPolicy"),
        (
            pod(json!({"tolerations": [{"effect": "NoSchedule"}]})),
            "tolerations[0].operator",
        ),
        (container(json!({"image": null})), "containers[0].image"),
        (
            container(json!({"env": [{"name": "PORT", "value": 80}]})),
            "containers[0].env[0].value",
        ),
        (
            container(json!({"volumeMounts": [{"name": "absent", "mountPath": "/a"}]})),
            "volumeMounts[0].name",
        ),
    ];
    let pdbs = of_pdb.map(|(change, field)| (typed(change, json!({}))[0].clone(), field));
    for (object, field) in pdbs
        .into_iter()
        .chain(of_daemonset.map(|(change, field)| (typed(json!({}), change)[1].clone(), field)))
    {
        let file = scene.sandbox.write("refused.json", object.to_string());
        let collection = scene.path(&format!("{}s", object["kind"].text().to_lowercase()));
        let theirs = scene.admin.call(
            "POST",
            &format!("{collection}?dryRun=All&fieldValidation=Strict"),
            &object,
        );
        assert!([400, 422].contains(&theirs.code), "{object}: {theirs:?}");
        let ours = scene.cli(&format!("check -f {file}")).failure();
        [
            "refused.json",
            &format!("{} {}", object["kind"].text(), object.name()),
            field,
        ]
        .iter()
        .for_each(|part| assert_has(&ours, part));
    }
}
