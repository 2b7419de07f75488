//! Unlinks a node's pods before its cordon is stored. It never refuses. [`crate::link::cordon`] has the protocol.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};
use tokio::time::Instant;

use crate::{
    cache::State,
    k8s::{client::Client, objects::Meta},
    link::cordon::Unlinker,
    runtime::admission::{Response, Webhook},
    text::object_name,
    timings::CORDON_DEADLINE,
};

pub struct CordonWebhook {
    state: State,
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
    pub fn new(client: &Client, state: &State) -> Self {
        Self {
            state: state.clone(),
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
            self.unlinker
                .unlink_node(
                    &request.name,
                    |pod| self.is_about_to_be_linked(pod),
                    deadline,
                )
                .await;
        }
        Response::Admit
    }
}
