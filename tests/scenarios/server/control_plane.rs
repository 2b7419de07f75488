//! A control plane as production has it: two kube-apiservers on one etcd, and a restore of that etcd.

use serde_json::json;
use testbed::{Component, EtcdFault, eventually, guard::annotated};

use crate::{assert_has, own, with_two_api_servers};

#[test]
fn a_replica_admits_nothing_while_its_kube_apiserver_lags_or_has_lost_etcd_and_recovers_by_itself()
{
    let scene = with_two_api_servers(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    let second = scene.second();
    let mut replicas = scene.replicas();
    replicas.sort_by_key(|replica| replica.api_server == second.admin.address);
    let [healthy, struck] = [&replicas[0], &replicas[1]];
    assert_ne!(healthy.api_server, struck.api_server);
    let (pod, first_leader) = (
        scene.only_pod_on("worker-0"),
        scene.leading_controller_manager(),
    );
    scene.set_cordoned("worker-1", true);

    for fault in [EtcdFault::Lag, EtcdFault::Lost] {
        scene.route_to(Some(struck));
        eventually("a free drain", 201, || {
            scene.evict_guard_pod("worker-1", "dryRun=All").code
        });
        // Otherwise the proof that ends the last fault could be what finds this one.
        eventually("a replica that says it is unproven", false, || {
            let pod = scene.admin.get(&testbed::objects::pod_path(&struck.pod));
            pod["metadata"]["annotations"]
                .to_string()
                .contains("unproven")
        });
        second.etcd.inject(fault);
        scene.set_ready(&pod, false);
        assert_has(
            scene.try_to_evict_guard_pod("worker-1", "").message(),
            "cannot decide this drain now",
        );
        eventually("the readiness of both", [true, false], || {
            [healthy.is_ready(), struck.is_ready()]
        });
        scene.route_to(None);
        scene.await_refusal("worker-1", "Not healthy: agent-");

        if fault == EtcdFault::Lost {
            eventually("the first controller manager's term", true, || {
                scene.leading_controller_manager() != first_leader
            });
            scene.await_numbers("agent", [3, 2, 2, 0]);
            scene.kill(Component::SecondApiServer);
        }
        second.etcd.inject(EtcdFault::None);
        if fault == EtcdFault::Lost {
            scene.launch(Component::SecondApiServer);
        }
        eventually("its readiness", true, || struck.is_ready());
        scene.route_to(Some(struck));
        scene.await_refusal("worker-1", "Not healthy: agent-");
        scene.set_ready(&pod, true);
    }
    scene.await_admission("worker-1");
    assert_eq!([healthy.starts(), struck.starts()], [1, 1]);
}

#[test]
fn after_a_restore_of_etcd_during_maintenance_only_what_is_stored_counts() {
    let scene = own(4);
    scene.daemonset("agent", 4, json!({}));
    scene.guard("agent", json!({"minAvailable": 2}), annotated());
    scene.await_guard_pods(4);
    scene.await_admission("worker-0");
    let broken = scene.only_pod_on("worker-1");
    scene.set_ready(&broken, false);
    scene.await_refusal("worker-2", "Being drained: worker-0. Not healthy: agent-");
    scene.back_up_etcd();

    // The replicas come to know of a cluster with room for two, which the backup does not have.
    scene.set_ready(&broken, true);
    scene.reboot_and_uncordon("worker-0");
    eventually("reservations", [""; 0], || scene.reserved());
    scene.await_caches();
    scene.restore_etcd();
    scene.await_answer();
    for replica in scene.replicas() {
        scene.route_to(Some(&replica));
        scene.await_refusal("worker-2", "Being drained: worker-0. Not healthy: agent-");
        assert_eq!(
            (
                scene.evict(&scene.only_pod_on("worker-3")),
                replica.starts()
            ),
            (429, 1)
        );
    }

    scene.set_ready(&broken, true);
    scene.await_admission("worker-2");
    scene.reboot_and_uncordon("worker-0");
    eventually("reservations", ["worker-2"], || scene.reserved());
}
