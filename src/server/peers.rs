//! Takes another replica out of the Service when its node falls silent.
//!
//! Until Kubernetes does that, after 40 to 50 s, half of kube-apiserver's calls to us would time out. We make the same
//! write as the node lifecycle controller, only sooner. A kubelet that is alive after all makes its pod Ready again.

use std::{convert::Infallible, time::Duration};

use k8s_openapi::{
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::{MicroTime, Time},
    jiff::Timestamp,
};
use kube::core::params::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::{
    cache::{State, replicas::Replica},
    collections::HashMap,
    k8s::{
        client::Client,
        objects::{ObjectRef, Partial, Pod},
    },
    names::NODE_LEASES,
};

const TICK: Duration = Duration::from_secs(1);
/// A kubelet renews its Lease after a quarter of that Lease's duration, which by default is this.
const USUAL_PERIOD: Duration = Duration::from_secs(10);
/// How late a renewal may be.
const GRACE: Duration = Duration::from_secs(3);

/// A node's Lease. It is timed on our own clock, so that clock skew does no harm.
struct Heartbeat {
    renewed: Option<MicroTime>,
    next_due: Instant,
}

impl Heartbeat {
    /// `lease` is `None` if there is none, or it could not be read. That is no sign of silence.
    fn after(last: Option<Self>, lease: Option<Lease>, now: Instant) -> Self {
        let spec = lease.and_then(|lease| lease.spec).unwrap_or_default();
        if let Some(last) = last
            && spec.renew_time.is_some()
            && spec.renew_time == last.renewed
        {
            return last;
        }
        let period = match spec.lease_duration_seconds.map(u64::try_from) {
            Some(Ok(seconds)) => Duration::from_secs(seconds) / 4,
            _ => USUAL_PERIOD,
        };
        Self {
            renewed: spec.renew_time,
            next_due: now + period,
        }
    }

    fn is_worth_reading(&self, now: Instant) -> bool {
        now + TICK >= self.next_due
    }

    fn has_stopped(&self, now: Instant) -> bool {
        now >= self.next_due + GRACE
    }
}

pub async fn watch_over(client: Client, state: State, own_name: String) -> Infallible {
    let mut heartbeats = HashMap::<String, Heartbeat>::default();
    loop {
        sleep(TICK).await;
        let is_peer = |replica: &&Replica| replica.pod.name != own_name;
        let with_node =
            |replica: &Replica| Some((ObjectRef::from(&replica.pod), replica.serves_from.clone()?));
        let peers = state.read(|caches| {
            Vec::from_iter(
                caches
                    .replicas()
                    .all()
                    .filter(is_peer)
                    .filter_map(with_node)
                    .filter(|_| caches.is_fresh()),
            )
        });
        heartbeats.retain(|pod, _| peers.iter().any(|(peer, _)| peer.uid == *pod));

        for (peer, node) in peers {
            if heartbeats
                .get(&peer.uid)
                .is_some_and(|last| !last.is_worth_reading(Instant::now()))
            {
                continue;
            }
            let asked = Instant::now();
            let lease = client
                .get::<Lease>(Some(NODE_LEASES), &node)
                .await
                .unwrap_or_default();
            let heartbeat = Heartbeat::after(heartbeats.remove(&peer.uid), lease, Instant::now());
            if heartbeat.has_stopped(asked)
                && is_heard_later(&client, &state, &own_name, &heartbeat).await
            {
                mark_not_ready(&client, &peer, &node).await;
            } else {
                heartbeats.insert(peer.uid, heartbeat);
            }
        }
    }
}

/// Whether this replica serves, and its own node has renewed its Lease after the peer's. That holds for at most one of
/// two replicas, whatever the clocks say, so they never take each other out.
async fn is_heard_later(client: &Client, state: &State, own_name: &str, peer: &Heartbeat) -> bool {
    let own_node = state.read(|caches| {
        caches
            .replicas()
            .all()
            .find(|replica| replica.pod.name == own_name)?
            .serves_from
            .clone()
    });
    let Some(own_node) = own_node else {
        return false;
    };
    let own = client.get::<Lease>(Some(NODE_LEASES), &own_node).await;
    // No peer takes out a replica whose node has no Lease.
    own.is_ok_and(|own| {
        own.and_then(|own| own.spec?.renew_time)
            .is_none_or(|renewed| Some(renewed) > peer.renewed)
    })
}

async fn mark_not_ready(client: &Client, pod: &ObjectRef, node: &str) {
    let not_ready = json!({"type": "Ready", "status": "False", "reason": "NodeSilent", "lastTransitionTime": Time(Timestamp::now())});
    let patch = Patch::Strategic(
        json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [not_ready]}}),
    );
    match client
        .patch_status::<Partial<Pod>>(&pod.namespace, &pod.name, &patch)
        .await
    {
        Ok(_) => warn!(
            pod = pod.name,
            node, "took a replica on a silent node out of the Service"
        ),
        Err(error) => {
            warn!(pod = pod.name, node, %error, "cannot take a replica on a silent node out of the Service")
        }
    }
}

#[test]
fn only_a_lease_that_is_read_and_stays_the_same_means_silence() {
    let start = Instant::now();
    let lease = |second| {
        let spec = json!({"leaseDurationSeconds": 40, "renewTime": MicroTime(Timestamp::from_second(second).unwrap())});
        serde_json::from_value(json!({"spec": spec})).unwrap()
    };
    let stopped_after = |seconds, second_read: Option<Lease>| {
        let now = start + Duration::from_secs(seconds);
        Heartbeat::after(
            Some(Heartbeat::after(None, Some(lease(0)), start)),
            second_read,
            now,
        )
        .has_stopped(now)
    };
    assert_eq!(
        [12, 13].map(|seconds| stopped_after(seconds, Some(lease(0)))),
        [false, true]
    );
    assert_eq!(
        [Some(lease(10)), None].map(|read| stopped_after(13, read)),
        [false, false]
    );
}
