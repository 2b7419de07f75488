//! A slow or frozen replica holds up the disruption controller's only worker, so neither may last.

use std::net::TcpStream;

use serde_json::json;
use testbed::{
    client::plain_get,
    eventually, holds_for,
    objects::{merged, workload},
    tap::Fault,
};

use crate::{shared, wake};

#[test]
fn a_scale_read_fails_without_inviting_a_retry_while_kube_apiserver_hangs() {
    let scene = shared(1);
    scene.budgeted_agent(1);
    let replica = scene.follower();
    replica.tap().inject(Fault::HoldRequests);
    // The first waits for an authorization, and the second for a live read.
    for (client, name) in [
        (scene.proxied(&replica, &scene.namespace), "agent"),
        (scene.proxied_admin(&replica), "absent"),
    ] {
        let answer = client.fetch(&scene.view(&format!("daemonsets/{name}/scale")));
        assert_eq!(
            (answer.code, answer.headers.get("retry-after")),
            (504, None)
        );
    }
}

#[test]
fn the_liveness_probe_kills_a_frozen_replica_and_other_pdbs_go_on() {
    let scene = shared(2);
    scene.budgeted_agent(2);
    scene.create(
        "deployments",
        &merged(workload("web"), json!({"spec": {"replicas": 5}})),
    );
    scene.budget("web", json!({"maxUnavailable": 1}));
    scene.await_numbers("web", [5, 5, 4, 1]);
    let (frozen, other) = (scene.follower(), scene.leader());
    scene.route_to(Some(&frozen));
    let starts = [frozen.starts(), other.starts()];
    frozen.signal("STOP");
    wake(&scene, "agent");
    for pod in scene.pods("web").iter().take(2) {
        scene.set_ready(pod, false);
    }
    eventually("its starts", starts[0] + 1, || frozen.starts());
    scene.await_numbers("web", [5, 3, 4, 0]);
    scene.await_agent(2);

    // Stalls that outlast no more than one probe are what a busy replica looks like.
    holds_for(10, "the other's starts", starts[1], || {
        other.signal("STOP");
        std::thread::sleep(std::time::Duration::from_secs(1));
        other.signal("CONT");
        other.starts()
    });
}

#[test]
fn idle_clients_crowd_out_neither_probes_nor_webhook_calls() {
    let scene = shared(0);
    let replica = scene.follower();
    let idle = |address, count| {
        (0..count)
            .map(|_| TcpStream::connect(address).unwrap())
            .collect::<Vec<_>>()
    };
    let _floods = (
        idle(replica.health_address(), 100),
        idle(replica.address(), 300),
    );
    for _ in 0..5 {
        assert_eq!(
            plain_get(replica.health_address(), "/livez").map(|(code, _)| code),
            Some(200)
        );
        assert_eq!(
            scene
                .direct(&replica, None)
                .call("POST", "/fallback", &json!({"request": {"uid": "u"}}))
                .code,
            200
        );
    }
}
