//! Who gets an answer.

use serde_json::json;
use testbed::{API, Json, OUR_ACCOUNT, Scene, eventually, pki::Authority, tap::Fault};

use crate::{own, shared};

const SETTINGS: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

fn grant(scene: &Scene, user: &str, role: &str) {
    scene
        .kubectl(&format!(
            "create rolebinding {user} --clusterrole={role} --user={user} -n {}",
            scene.namespace
        ))
        .success();
}

#[test]
fn headers_count_only_from_the_front_proxy() {
    let scene = shared(0);
    let replica = scene.leader();
    let code = |credential| {
        let client = scene
            .direct(&replica, credential)
            .with_header("x-remote-user", "admin");
        client
            .with_header("x-remote-group", "system:masters")
            .fetch(&scene.view("daemonsets"))
            .code
    };
    let right = scene.front_proxy_ca.client("front-proxy", None);
    let wrong = [
        scene.ca.client("front-proxy", Some("system:masters")),
        Authority::new("front-proxy").client("front-proxy", None),
        scene.front_proxy_ca.client("someone-else", None),
        scene.front_proxy_ca.expired_client("front-proxy"),
    ];
    assert_eq!((code(Some(&right)), code(None)), (200, 401));
    assert_eq!(
        wrong.each_ref().map(|credential| code(Some(credential))),
        [401; 4]
    );
    assert_eq!(
        scene.direct(&replica, Some(&right)).fetch(API).code,
        401,
        "no user is named"
    );
}

#[test]
fn the_front_proxy_ca_and_names_reload() {
    let scene = own(0);
    let (replica, new_ca) = (scene.leader(), Authority::new("another"));
    let starts = replica.starts();
    let client = |name| {
        scene
            .direct(&replica, Some(&new_ca.client(name, None)))
            .with_header("x-remote-user", "anyone")
    };
    let (known_name, new_name) = (client("front-proxy"), client("newcomer"));
    assert_eq!(known_name.fetch(API).code, 401);

    // kube-apiserver merges what it finds here with its own settings.
    let set = |ca: String, names: &str| {
        scene.admin.merge(
            SETTINGS,
            &json!({"data": {"requestheader-client-ca-file": ca, "requestheader-allowed-names": names}}),
        );
    };
    set(
        scene.front_proxy_ca.pem() + &new_ca.pem(),
        r#"["front-proxy"]"#,
    );
    eventually("the new CA", 200, || known_name.fetch(API).code);
    assert_eq!(new_name.fetch(API).code, 401);
    set(
        scene.front_proxy_ca.pem() + &new_ca.pem(),
        r#"["front-proxy","newcomer"]"#,
    );
    eventually("the new name", 200, || new_name.fetch(API).code);
    set(scene.front_proxy_ca.pem(), r#"["front-proxy"]"#);
    eventually("a withdrawn CA on a live connection", 401, || {
        known_name.fetch(API).code
    });
    assert_eq!(
        (
            scene.proxied(&replica, "anyone").fetch(API).code,
            replica.starts()
        ),
        (200, starts)
    );
}

#[test]
fn rbac_decides_and_the_built_in_roles_can_read() {
    let scene = shared(0);
    scene.daemonset("agent", 0, json!({}));
    for role in ["view", "edit", "admin"] {
        grant(&scene, role, role);
        for what in ["daemonsets", "daemonsets/agent", "daemonsets/agent/scale"] {
            eventually(what, 200, || {
                scene
                    .admin
                    .with_header("impersonate-user", role)
                    .fetch(&scene.view(what))
                    .code
            });
        }
    }
    let viewer = scene.proxied(&scene.leader(), "view");
    assert_eq!(
        viewer.fetch(&format!("{API}/daemonsets")).code,
        403,
        "we do not rely on kube-apiserver's own check"
    );

    let rule = json!({"apiGroups": ["daemonset-scale.io"], "resources": ["daemonsets"], "resourceNames": ["agent"], "verbs": ["get", "list"]});
    scene.create(
        "roles",
        &json!({"metadata": {"name": "one"}, "rules": [rule]}),
    );
    scene
        .kubectl(&format!(
            "create rolebinding one --role=one --group=team -n {}",
            scene.namespace
        ))
        .success();
    let member = scene
        .proxied(&scene.leader(), "member")
        .with_header("x-remote-group", "team");
    eventually("a granted read", 200, || {
        member.fetch(&scene.view("daemonsets/agent")).code
    });
    let reads = [
        "daemonsets?fieldSelector=metadata.name=agent",
        "daemonsets",
        "daemonsets/other",
        "daemonsets/agent/scale",
    ];
    assert_eq!(
        reads.map(|what| member.fetch(&scene.view(what)).code),
        [200, 403, 403, 403]
    );
    scene.delete("rolebindings/one");
    eventually("a revoked read", 403, || {
        member.fetch(&scene.view("daemonsets/agent")).code
    });
}

#[test]
fn concurrent_callers_share_a_review_and_a_failed_one_never_allows() {
    let scene = own(0);
    scene.daemonset("agent", 0, json!({}));
    grant(&scene, "reader", "view");
    grant(&scene, "latecomer", "view");
    let parent = scene.view("daemonsets/agent");
    eventually("the right", 200, || {
        scene
            .admin
            .with_header("impersonate-user", "latecomer")
            .fetch(&scene.path("daemonsets"))
            .code
    });

    let replica = scene.follower();
    let reviews = || {
        scene
            .audit()
            .iter()
            .filter(|call| call.user == OUR_ACCOUNT && call.resource == "subjectaccessreviews")
            .count()
    };
    let (reader, before) = (scene.proxied(&replica, "reader"), reviews());
    let calls = (0..200).map(|_| reader.exchange("GET", &parent, "", &serde_json::Value::Null));
    let answers = testbed::RUNTIME.block_on(futures::future::join_all(calls));
    assert!(answers.iter().all(|answer| answer.code == 200));
    assert!(
        reviews() - before < 20,
        "kube-apiserver's own calls cause a few, and 200 callers one"
    );

    replica
        .tap()
        .inject(Fault::BareNotFound("/subjectaccessreviews"));
    let answer = scene
        .proxied(&replica, "latecomer")
        .fetch(&scene.view("daemonsets/agent"));
    assert_eq!(
        (answer.code, answer.body["reason"].text()),
        (500, "InternalError")
    );
}
