//! The image under a kubelet, from the install to the uninstall.

use serde_json::{Value, json};
use testbed::{
    Json, eventually,
    nodes::{IMAGE, serving},
};

use crate::{guarded_storage, nodes};

#[test]
fn it_installs_does_its_job_upgrades_and_uninstalls() {
    let cluster = nodes(3);
    cluster.install_as_the_readme_says("");
    guarded_storage(&cluster);
    let scale = cluster
        .kubectl(&format!(
            "get --raw {}",
            cluster.view("daemonsets/storage/scale")
        ))
        .json();
    assert_eq!(scale["spec"]["replicas"], 3);
    eventually("linked pods", 3, || cluster.linked("storage"));
    cluster.cli("check -A --fail-on warning").success();

    let pods = cluster.pods("storage");
    assert_eq!(
        [cluster.evict(&pods[0]), cluster.evict(&pods[1])],
        [201, 429]
    );
    eventually("the replacement", true, || {
        !cluster.uids("storage").contains(pods[0].uid())
            && cluster.numbers("storage") == Some([3, 3, 2, 1])
    });

    let uids = cluster.uids("storage");
    cluster.drain("worker-0", 120).success();
    assert!(
        cluster
            .drain("worker-1", 20)
            .failure()
            .contains("Being drained: worker-0")
    );
    cluster.set_cordoned("worker-1", false);

    let upgrade = "upgrade daemonset-scale manifests/chart -n daemonset-scale --reuse-values --set image.tag=next";
    cluster.helm(upgrade).success();
    cluster.set_cordoned("worker-0", false);
    cluster.await_rollout();
    cluster.await_guard_pods(3);
    assert_eq!(
        cluster.guard_pod("worker-0").unwrap()["spec"]["containers"][0]["image"],
        format!("{IMAGE}:next")
    );

    // Only a controller manager with all its controllers checks the policies' types.
    let policies = cluster
        .admin
        .list("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies");
    assert_eq!(
        Vec::from_iter(
            policies
                .iter()
                .map(|policy| &policy["status"]["typeChecking"])
        ),
        [&json!({}); 4]
    );

    cluster
        .helm("uninstall daemonset-scale -n daemonset-scale")
        .success();
    eventually("our pods", Vec::<Value>::new(), || {
        cluster
            .admin
            .list("/api/v1/namespaces/daemonset-scale/pods")
    });
    assert_eq!(
        (cluster.linked("storage"), cluster.uids("storage")),
        (0, uids)
    );
}

#[test]
fn a_cluster_of_one_node_installs_and_check_says_what_lets_it_drain() {
    let cluster = nodes(1);
    cluster.install_as_the_readme_says("");
    assert_eq!(cluster.replica_nodes(), ["worker-0"; 2]);
    cluster.create("daemonsets", &serving("agent", json!({})));
    cluster.budget("agent", json!({"maxUnavailable": 1}));
    cluster.await_agent(1);
    let finding = cluster.cli("check -o json").json()["findings"][0].take();
    assert_eq!(finding["code"], "ReplicasShareNode");
    assert!(
        finding["message"]
            .text()
            .contains("own PDB holds its drain")
            && finding["remedy"].text().contains("replicas=1")
    );

    cluster.helm("upgrade daemonset-scale manifests/chart -n daemonset-scale --reuse-values --set replicas=1").success();
    cluster
        .drain("worker-0 --pod-selector=!pod-template-generation", 120)
        .success();
}
