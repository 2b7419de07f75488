//! The API, as kubectl and client libraries see it.

use serde_json::{Value, json};
use testbed::{
    API, Json, Scene, eventually,
    objects::{merged, workload},
};

use crate::{assert_has, rows, shared};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

fn names(list: &Value) -> Vec<&str> {
    list["items"].items().iter().map(Json::name).collect()
}

fn kubectl(scene: &Scene, arguments: &str) -> testbed::process::Outcome {
    scene.kubectl(&format!("{arguments} -n {}", scene.namespace))
}

#[test]
fn discovery_is_aggregated_and_legacy() {
    let scene = shared(0);
    let listed = scene
        .kubectl("api-resources --api-group=daemonset-scale.io -o wide --no-headers")
        .success();
    assert_eq!(
        rows(&listed),
        ["daemonsets dsscale daemonset-scale.io/v1 true DaemonSet get,list"]
    );
    let legacy = scene.admin.get(API);
    assert_eq!(
        [
            &legacy["resources"][1]["name"],
            &legacy["resources"][1]["group"]
        ],
        ["daemonsets/scale", "autoscaling"]
    );

    let aggregated = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    let direct = scene.proxied(&scene.leader(), "anyone");
    let ours = direct.with_header("accept", aggregated).fetch("/apis");
    assert_eq!(ours.headers["content-type"], aggregated);
    let merged = scene.admin.with_header("accept", aggregated).get("/apis");
    let group = merged["items"]
        .items()
        .iter()
        .find(|group| group.name() == "daemonset-scale.io")
        .unwrap();
    assert_eq!(group["versions"], ours.body["items"][0]["versions"]);
    let revalidating = direct.with_header("if-none-match", ours.headers["etag"].to_str().unwrap());
    assert_eq!(
        revalidating
            .with_header("accept", aggregated)
            .fetch("/apis")
            .code,
        304
    );
    assert_eq!(revalidating.get("/apis")["kind"], "APIGroupList");
    assert_eq!(
        direct.get("/apis/daemonset-scale.io")["preferredVersion"]["version"],
        "v1"
    );
}

#[test]
fn kubectl_prints_the_view() {
    let scene = shared(2);
    let secretive =
        json!({"metadata": {"labels": {"tier": "a"}, "annotations": {"password": "hunter2"}}});
    scene.daemonset("free", 2, secretive);
    scene.budgeted_agent(2);
    let without_age = |table: String| {
        let cells = |row: &String| {
            row.split(' ')
                .enumerate()
                .filter(|(at, _)| *at != 6)
                .map(|(_, cell)| cell)
                .collect::<Vec<_>>()
                .join(" ")
        };
        rows(&table).iter().map(cells).collect::<Vec<_>>()
    };
    let wide = [
        "NAME DESIRED CURRENT READY MISSCHEDULED BUDGETS SELECTOR ROOM RESERVED",
        "agent 2 2 2 0 agent app=agent 1 <none>",
        "free 2 2 2 0 <none> app=free <none> <none>",
    ];
    eventually("the table", wide, || {
        without_age(kubectl(&scene, "get dsscale -o wide").success())
    });
    assert_eq!(
        rows(&kubectl(&scene, "get dsscale agent").success())[0],
        "NAME DESIRED CURRENT READY MISSCHEDULED BUDGETS AGE"
    );
    assert!(
        rows(&scene.kubectl("get dsscale -A").success())
            .iter()
            .any(|row| row.starts_with(&format!("{} agent 2", scene.namespace)))
    );
    assert_eq!(
        kubectl(&scene, "get dsscale -l tier=a -o name").success(),
        "daemonset.daemonset-scale.io/free\n"
    );
    assert_eq!(
        rows(&kubectl(&scene, "get dsscale agent --subresource=scale").success()),
        ["NAME DESIRED AVAILABLE", "agent 2 2"]
    );
    assert_eq!(
        names(&kubectl(&scene, "get dsscale --sort-by=.metadata.name -o json").json()),
        ["agent", "free"]
    );
    let yaml = kubectl(&scene, "get dsscale free -o yaml --show-managed-fields").success();
    assert_has(&yaml, "desiredNumberScheduled: 2");
    assert!(
        ["hunter2", "template", "managedFields"]
            .iter()
            .all(|secret| !yaml.contains(secret)),
        "{yaml}"
    );
}

#[test]
fn writes_and_watches_are_refused_with_a_reason() {
    let scene = shared(0);
    scene.daemonset("agent", 0, json!({}));
    for command in [
        "scale dsscale agent --replicas=3",
        "delete dsscale agent",
        "label dsscale agent a=b",
    ] {
        let said = kubectl(&scene, command).failure();
        assert_has(&said, "read-only view");
        assert_has(&said, "nodeSelector, affinity and tolerations");
    }
    let watched = kubectl(&scene, "get dsscale -w");
    assert_has(&watched.stdout, "agent");
    // kubectl 1.30 prints its own words in place of ours.
    assert_has(&watched.failure(), "(MethodNotAllowed)");
    assert_has(
        scene
            .admin
            .fetch(&scene.view("daemonsets?watch=true"))
            .message(),
        "watch daemonsets.apps instead",
    );
    for method in ["POST", "PUT", "DELETE"] {
        let answer = scene
            .admin
            .call(method, &scene.view("daemonsets"), &workload("other"));
        assert_eq!(
            (answer.code, answer.body["reason"].text()),
            (405, "MethodNotAllowed")
        );
    }
}

#[test]
fn lists_select_and_page_as_the_real_ones_do() {
    let scene = shared(0);
    for number in 0..120 {
        let labels = json!({"metadata": {"labels": {"third": (number % 3).to_string()}}});
        scene.create(
            "daemonsets",
            &merged(workload(&format!("d{number:03}")), labels),
        );
    }
    let everywhere = format!("fieldSelector=metadata.namespace={}", scene.namespace);
    assert_eq!(
        scene
            .admin
            .list(&format!("{API}/daemonsets?{everywhere}"))
            .len(),
        120
    );
    for query in [
        "",
        "limit=110",
        "limit=-1",
        "labelSelector=third+notin+(0,1)&limit=7",
        "fieldSelector=metadata.name=d005",
        "labelSelector=no",
    ] {
        let pages = |path: String| {
            let (mut pages, mut token) = (Vec::new(), String::new());
            while pages.is_empty() || !token.is_empty() {
                let page = scene.admin.get(&format!("{path}?{query}&continue={token}"));
                token = page["metadata"]["continue"].text().into();
                pages.push(names(&page).join(" "));
            }
            pages
        };
        assert_eq!(
            pages(scene.view("daemonsets")),
            pages(scene.path("daemonsets")),
            "{query}"
        );
    }

    // Selectors and tokens are parsed by kube-apiserver alone, so any text must get its very answer.
    let mut rng = fastrand::Rng::with_seed(3);
    let pieces = [
        "third",
        "metadata.name",
        "=",
        "!",
        "%20in%20",
        "(",
        ")",
        ",",
        "1",
        "%26watch=1",
        "%5C",
        "%0A",
        "eyJ2IjoibWV0YSJ9",
        "%C3%A9",
    ];
    for _ in 0..150 {
        let text: String = (0..rng.usize(1..6))
            .map(|_| pieces[rng.usize(..pieces.len())])
            .collect();
        let query = format!(
            "daemonsets?limit=2&{}={text}",
            ["labelSelector", "fieldSelector", "continue"][rng.usize(..3)]
        );
        let [ours, theirs] =
            [scene.view(&query), scene.path(&query)].map(|path| scene.admin.fetch(&path));
        assert_eq!(
            (ours.code, ours.message(), names(&ours.body)),
            (theirs.code, theirs.message(), names(&theirs.body)),
            "{query}"
        );
    }
}

#[test]
fn content_is_negotiated() {
    let scene = shared(0);
    scene.daemonset("agent", 0, json!({}));
    let partial = |kind| {
        let form = format!("as={kind};g=meta.k8s.io;v=v1");
        format!(
            "application/vnd.kubernetes.protobuf;{form},application/json;{form},application/json"
        )
    };
    for (what, accept, kind) in [
        (
            "daemonsets/agent/scale",
            "application/vnd.kubernetes.protobuf,application/json",
            "Scale",
        ),
        (
            "daemonsets/agent/scale",
            "application/vnd.kubernetes.protobuf, */*",
            "Scale",
        ),
        (
            "daemonsets/agent",
            &partial("PartialObjectMetadata"),
            "PartialObjectMetadata",
        ),
        (
            "daemonsets",
            &partial("PartialObjectMetadataList"),
            "PartialObjectMetadataList",
        ),
        ("daemonsets", &format!("{TABLE},application/json"), "Table"),
        (
            "daemonsets",
            &format!("{TABLE};q=0.1,application/json"),
            "DaemonSetList",
        ),
        (
            "daemonsets/agent",
            "application/vnd.kubernetes.protobuf",
            "Status",
        ),
    ] {
        let answer = scene
            .admin
            .with_header("accept", accept)
            .fetch(&scene.view(what));
        assert_eq!(
            (answer.code, answer.body["kind"].text()),
            (if kind == "Status" { 406 } else { 200 }, kind),
            "{accept}"
        );
        assert_eq!(answer.headers["content-type"], "application/json");
    }
    for (include, kind) in [
        ("", "PartialObjectMetadata"),
        ("Object", "DaemonSet"),
        ("None", ""),
    ] {
        let table = scene
            .admin
            .with_header("accept", TABLE)
            .get(&scene.view(&format!("daemonsets?includeObject={include}")));
        assert_eq!(table["rows"][0]["object"]["kind"].text(), kind);
    }
}

#[test]
fn the_parent_shows_a_deletion_at_once() {
    let scene = shared(0);
    scene.daemonset(
        "agent",
        0,
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    scene.delete("daemonsets/agent");
    let (ours, real) = (
        scene.admin.get(&scene.view("daemonsets/agent")),
        scene.get("daemonsets/agent"),
    );
    for field in ["uid", "deletionTimestamp", "finalizers"] {
        assert!(
            !real["metadata"][field].is_null()
                && ours["metadata"][field] == real["metadata"][field],
            "{field}"
        );
    }
    scene.merge(
        "daemonsets/agent",
        json!({"metadata": {"finalizers": null}}),
    );
    assert_eq!(scene.admin.fetch(&scene.view("daemonsets/agent")).code, 404);
}

#[test]
fn errors_have_the_shape_of_the_built_in_ones() {
    let scene = shared(0);
    scene.daemonset("agent", 0, json!({}));
    let translated = |status: Value| status.to_string().replace("apps", "daemonset-scale.io");
    for what in [
        "daemonsets/absent",
        "daemonsets?labelSelector=(",
        "daemonsets?continue=x",
    ] {
        assert_eq!(
            scene.admin.fetch(&scene.view(what)).body.to_string(),
            translated(scene.admin.fetch(&scene.path(what)).body)
        );
    }
    assert_eq!(
        scene
            .admin
            .fetch(&scene.view("daemonsets/absent/scale"))
            .body,
        scene.admin.fetch(&scene.view("daemonsets/absent")).body
    );

    // kube-apiserver would refuse these itself, so they go past it.
    let (direct, stranger) = (
        scene.proxied(&scene.leader(), "stranger"),
        scene.admin.with_header("impersonate-user", "stranger"),
    );
    for what in ["daemonsets", "daemonsets/agent", "daemonsets/agent/scale"] {
        assert_eq!(
            direct.fetch(&scene.view(what)).body.to_string(),
            translated(stranger.fetch(&scene.path(what)).body)
        );
    }
    assert_eq!(
        direct.fetch("/secret").body["message"],
        stranger.fetch("/secret").body["message"]
    );
    let anonymous = scene.direct(&scene.leader(), None).fetch(API).body;
    let wrong_token = testbed::client::Client::new(
        scene.admin.address,
        &scene.admin.address.ip().to_string(),
        &scene.ca.pem(),
        None,
    );
    assert_eq!(
        anonymous,
        wrong_token
            .with_header("authorization", "Bearer wrong")
            .fetch("/apis")
            .body
    );

    let html = scene.admin.with_header("accept", "text/html");
    let shape = |status: Value| {
        ["kind", "apiVersion", "metadata", "status", "reason", "code"]
            .map(|field| status[field].clone())
    };
    for what in ["daemonsets/agent", "daemonsets?limit=many"] {
        let client = if what.contains('?') {
            &scene.admin
        } else {
            &html
        };
        assert_eq!(
            shape(client.fetch(&scene.view(what)).body),
            shape(client.fetch(&scene.path(what)).body),
            "{what}"
        );
    }
    assert_eq!(
        scene
            .admin
            .fetch(&scene.view("daemonsets/agent/status"))
            .body["reason"],
        "NotFound"
    );
}

#[test]
fn selectors_are_spelled_as_a_deployments_scale_spells_them() {
    let scene = shared(0);
    let mut rng = fastrand::Rng::with_seed(5);
    let (keys, values) = (
        ["a", "b", "a.b/c", "Z", "a-b", "a0"],
        ["", "1", "10", "2", "x", "X"],
    );
    for number in 0..80 {
        let name = format!("s{number}");
        let (mut labels, mut exact, mut expressions) =
            (json!({"app": name}), json!({}), Vec::new());
        for key in keys {
            labels[key] = json!(rng.choice(values).filter(|_| rng.bool()));
        }
        let labels = merged(json!({}), labels);
        for _ in 0..rng.usize(1..9) {
            let key = rng.choice(keys).unwrap();
            let mut others: Vec<_> = (0..rng.usize(1..4))
                .map(|_| json!(rng.choice(values)))
                .filter(|value| *value != labels[key])
                .collect();
            others.push(json!("zz"));
            match (labels[key].is_null(), rng.u8(..4)) {
                (false, 0) => exact[key] = labels[key].clone(),
                (false, 1) => expressions.push(
                    json!({"key": key, "operator": "In", "values": ([others, vec![labels[key].clone()]].concat())}),
                ),
                (_, 2) => expressions.push(json!({"key": key, "operator": "NotIn", "values": others})),
                (absent, _) => {
                    expressions.push(json!({"key": key, "operator": if absent { "DoesNotExist" } else { "Exists" }}))
                }
            }
        }
        let mut object = merged(
            workload(&name),
            json!({"spec": {"template": {"metadata": {"labels": labels}}}}),
        );
        object["spec"]["selector"] = json!({"matchLabels": exact, "matchExpressions": expressions});
        scene.create("daemonsets", &object);
        scene.create(
            "deployments",
            &merged(object, json!({"spec": {"replicas": 0}})),
        );
        let ours = scene
            .admin
            .get(&scene.view(&format!("daemonsets/{name}/scale")));
        assert_eq!(
            ours["status"]["selector"],
            scene.get(&format!("deployments/{name}/scale"))["status"]["selector"]
        );
    }
}
