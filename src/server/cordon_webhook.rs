//! Readies a node for its drain before its cordon is stored: unlinks its pods, and sees that it has its guard pod. It
//! never refuses.

use std::time::Duration;

use futures::future::join;
use serde::{Deserialize, Deserializer, de::Error};
use tokio::time::Instant;

use crate::{
    cache::{State, barrier::Barrier},
    guard::mender::hold_before_cordon,
    k8s::{client::Client, objects::Meta},
    link::cordon::Unlinker,
    runtime::admission::{Response, Webhook},
    text::object_name,
    timings::CORDON_DEADLINE,
};

pub struct CordonWebhook {
    client: Client,
    state: State,
    barrier: Barrier,
    unlinker: Unlinker,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(default)]
    dry_run: bool,
    #[serde(deserialize_with = "node_name")]
    name: String,
    old_object: Node,
    object: Node,
}

#[derive(Deserialize)]
struct Node {
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    unschedulable: bool,
}

/// It goes into a selector.
fn node_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    object_name(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

impl CordonWebhook {
    pub fn new(client: &Client, state: &State, barrier: &Barrier) -> Self {
        Self {
            client: client.clone(),
            state: state.clone(),
            barrier: barrier.clone(),
            unlinker: Unlinker::new(client.clone()),
        }
    }

    fn is_about_to_be_linked(&self, pod: &Meta) -> bool {
        self.state
            .decide(|snapshot| snapshot.is_about_to_be_linked(pod))
            .unwrap_or(false)
    }
}

impl Webhook for CordonWebhook {
    type Request = Request;

    const TIME_LIMIT: Duration = CORDON_DEADLINE;
    // Many cordons can wait at once.
    const IS_BULKY: bool = false;

    async fn review(&self, request: Request, deadline: Instant) -> Response {
        let is_cordon = request.object.spec.unschedulable && !request.old_object.spec.unschedulable;
        // Unlinking is safe whatever the caches say, so this needs no fresh one.
        let links = self.state.read(|caches| caches.install().links());
        if is_cordon && links && !request.dry_run {
            let unlink = self.unlinker.unlink_node(
                &request.name,
                |pod| self.is_about_to_be_linked(pod),
                deadline,
            );
            join(
                unlink,
                hold_before_cordon(&self.client, &self.state, &self.barrier, &request.name),
            )
            .await;
        }
        Response::Admit
    }
}
