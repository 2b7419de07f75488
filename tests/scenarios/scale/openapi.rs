//! The OpenAPI documents, as kube-apiserver takes them up.

use serde_json::{Map, Value, json};
use testbed::{API, Json, wait_for};

use crate::{assert_has, bare};

/// Every field must be described, with the right type.
fn validate(document: &Value, schema: &Value, value: &Value, at: &str) {
    let schema = schema["$ref"].as_str().map_or(schema, |reference| {
        document.pointer(&reference[1..]).unwrap()
    });
    match (schema["type"].text(), value) {
        ("object", Value::Object(fields)) => fields.iter().for_each(|(name, field)| {
            validate(
                document,
                schema["properties"]
                    .get(name)
                    .unwrap_or(&schema["additionalProperties"]),
                field,
                &format!("{at}.{name}"),
            );
        }),
        ("array", Value::Array(items)) => items
            .iter()
            .for_each(|item| validate(document, &schema["items"], item, at)),
        ("string", Value::String(_)) => {}
        ("integer", number) if number.is_i64() => {}
        (kind, _) => panic!("{at} is {value}, and its schema says {kind:?}"),
    }
}

#[test]
fn both_versions_are_taken_up_and_describe_real_answers() {
    let scene = bare(1);
    let before = scene.admin.get("/openapi/v2");
    scene.install("manifests");
    let after = wait_for("our paths in v2", || {
        Some(scene.admin.get("/openapi/v2"))
            .filter(|document| document["paths"].get(format!("{API}/daemonsets")).is_some())
            .ok_or("none")
    });
    let definitions = after["definitions"]
        .as_object()
        .unwrap()
        .clone()
        .into_iter();
    let (ours, theirs): (Map<_, _>, Map<_, _>) =
        definitions.partition(|(name, _)| name.starts_with("io.daemonset-scale."));
    assert!(
        Value::Object(theirs) == before["definitions"],
        "a built-in definition changed"
    );
    let ours: Vec<_> = ours.keys().cloned().collect();
    assert_eq!(
        ours,
        ["DaemonSet", "DaemonSetList", "Scale"].map(|kind| format!("io.daemonset-scale.v1.{kind}"))
    );
    assert_eq!(
        scene
            .admin
            .with_header(
                "accept",
                "application/com.github.proto-openapi.spec.v2@v1.0+protobuf"
            )
            .fetch("/openapi/v2")
            .code,
        200
    );

    let url = wait_for("our entry in v3", || {
        scene.admin.get("/openapi/v3")["paths"][&API[1..]]["serverRelativeURL"]
            .as_str()
            .map(String::from)
            .ok_or("none")
    });
    let document = scene.admin.get(&url);
    let committed = std::fs::read(testbed::root().join("apiservice/openapi.json")).unwrap();
    assert_eq!(
        document,
        serde_json::from_slice::<Value>(&committed).unwrap()
    );
    // kubectl learns short names only when it refreshes its cache of discovery.
    scene.kubectl("api-resources").success();
    for flags in ["", "--output=plaintext-openapiv2"] {
        assert_has(
            &scene.kubectl(&format!("explain dsscale {flags}")).success(),
            "A read-only view of the apps/v1 DaemonSet",
        );
    }
    assert_has(
        &scene
            .kubectl("explain dsscale.status.numberMisscheduled")
            .success(),
        "would not get a new one",
    );
    assert_has(
        &scene.kubectl("explain daemonset.spec").success(),
        "updateStrategy",
    );

    let expressions = json!([{"key": "app", "operator": "In", "values": ["agent"]}]);
    let metadata = json!({"labels": {"a": "b"}, "finalizers": ["example.com/hold"]});
    scene.daemonset(
        "agent",
        1,
        json!({"metadata": metadata, "spec": {"selector": {"matchExpressions": expressions}}}),
    );
    scene.daemonset("other", 1, json!({}));
    scene.delete("daemonsets/agent");
    for (path, item) in document["paths"].as_object().unwrap() {
        let answer = scene.admin.get(&format!(
            "{}?limit=1",
            path.replace("{namespace}", &scene.namespace)
                .replace("{name}", "agent")
        ));
        validate(
            &document,
            &item["get"]["responses"]["200"]["content"]["application/json"]["schema"],
            &answer,
            path,
        );
    }

    // Until our pods are up, any APIService is logged as unavailable.
    let log = scene.log("kube-apiserver");
    let is_about_us =
        |line: &&str| line.starts_with(['E', 'W']) && line.contains("daemonset-scale");
    let is_unavailable = |line: &&str| {
        [
            "503",
            "unavailable",
            "failing or missing response",
            "could not get list of group versions",
        ]
        .iter()
        .any(|sign| line.contains(sign))
    };
    let complaints: Vec<_> = log
        .lines()
        .filter(is_about_us)
        .filter(|line| !is_unavailable(line))
        .collect();
    assert!(
        complaints
            .iter()
            .all(|line| !line.to_lowercase().contains("openapi")),
        "{complaints:#?}"
    );
}
