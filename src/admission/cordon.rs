//! Unlinks a node's pods before its cordon is stored. A drain lists them right after, so a watch would be too late.

use futures::{StreamExt, stream};
use kube::core::params::ListParams;
use tokio::time::Instant;
use tracing::warn;

use super::{Admission, Response, Review};
use crate::{
    client::{
        ApiError, Query,
        writes::{self, OwnerPatch},
    },
    domain::owner_references,
    model::{Meta, NodeSpec, Partial, Pod},
    state::HOLD_AFTER_UNLINK,
    text::object_name,
};

const IN_FLIGHT: usize = 10;

impl Admission {
    pub(super) async fn cordon(&self, review: Review<NodeSpec>) -> Response {
        let is_cordon = review.object.is_some_and(|new| new.spec.unschedulable)
            && review.old_object.is_some_and(|old| !old.spec.unschedulable);
        if let Ok(node) = object_name(&review.name)
            && is_cordon
            && self.state.read(|caches| caches.unlinks_cordoned())
            && let Err(error) = self.unlink_node(&node).await
        {
            warn!(node, %error, "cannot list the pods of a node that is being cordoned");
        }
        Response::Admit
    }

    async fn unlink_node(&self, node: &str) -> Result<(), ApiError> {
        if !self.cordon_pace.admits(1).await {
            return Ok(());
        }
        // From kube-apiserver's cache, which is indexed by node and does not depend on our own watch.
        let params = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
        let mut pods = Vec::new();
        let keep = |Partial { metadata, .. }: Partial<Pod>| {
            if owner_references::is_linked(&metadata.owner_references) || self.is_about_to_be_linked(&metadata) {
                pods.push(metadata);
            }
        };
        self.client.page(&Query { namespace: None, params }, keep).await?;
        let unlink = |pod: Meta| async move {
            if let Err(error) = self.unlink_pod(&pod).await {
                warn!(node, namespace = pod.namespace, pod = pod.name, %error, "cannot unlink a pod for a cordon");
            }
        };
        stream::iter(pods).for_each_concurrent(IN_FLIGHT, unlink).await;
        Ok(())
    }

    fn is_about_to_be_linked(&self, pod: &Meta) -> bool {
        let is_due = self.state.decide(|snapshot| {
            let group = snapshot.pods().group_of(&pod.namespace, &pod.name);
            let is_held =
                snapshot.held_until(&pod.uid).is_some_and(|until| until > Instant::now() + HOLD_AFTER_UNLINK / 2);
            group.is_some_and(|group| snapshot.wants_link(&pod.namespace, group) == Some(true)) && !is_held
        });
        is_due == Some(true)
    }

    /// A pod that the leader is about to link is linked here first. That makes a patch of the leader's that is in
    /// flight fail, and the unlink then tells the leader to wait.
    async fn unlink_pod(&self, pod: &Meta) -> Result<(), ApiError> {
        let is_linked = owner_references::is_linked(&pod.owner_references);
        if !self.cordon_pace.admits(if is_linked { 1 } else { 2 }).await {
            return Ok(());
        }
        if !is_linked {
            OwnerPatch::linking(pod).send(&self.client).await?;
        }
        let linked =
            if is_linked { pod.owner_references.clone() } else { owner_references::linked(&pod.owner_references) };
        writes::unlink(&self.client, &Meta { owner_references: linked, ..pod.clone() }).await
    }
}
