//! Unlinks a node's pods before its cordon is stored. [`crate::link::cordon`] has the protocol.

use tokio::time::Instant;

use crate::{
    k8s::objects::NodeSpec,
    runtime::admission::{Admission, Response, Review},
    text::object_name,
};

/// The node that this review really cordons, if any.
pub fn node_of(review: Review<NodeSpec>) -> Option<String> {
    let is_cordon = review.object?.spec.unschedulable && !review.old_object?.spec.unschedulable;
    object_name(&review.name).ok().filter(|_| is_cordon && !review.dry_run)
}

impl Admission {
    pub async fn cordon(&self, node: &str, deadline: Instant) -> Response {
        // Unlinking is safe whatever the caches say, so this needs no fresh one.
        if self.state.read(|caches| caches.settings().rules.links()) {
            let is_about_to_be_linked = |pod: &_| self.state.decide(|it| it.is_about_to_be_linked(pod)) == Some(true);
            self.unlinker.unlink_node(node, is_about_to_be_linked, deadline).await;
        }
        Response::Admit
    }
}
