//! Links a pod as it is created, where `linkOnCreate` asks for that. In any doubt it leaves the work to the linker.

use kube::core::admission::Operation;
use tracing::debug;

use super::{Admission, Response, Review};
use crate::{
    domain::{coverage::Cluster, owner_references, rules::Choice},
    model::{Labels, PodSpec},
    patches,
};

impl Admission {
    pub(super) async fn link(&self, review: Review<PodSpec>) -> Response {
        let (Operation::Create, Some(namespace), Some(pod)) = (review.operation, review.namespace, review.object)
        else {
            return Response::Admit;
        };
        let labels = Labels::from(pod.metadata.labels.unwrap_or_default());
        let owners = pod.metadata.owner_references.unwrap_or_default();
        let wants_link = |choice| {
            let wanted = self.state.decide(|snapshot| {
                let selecting = snapshot.pdbs().within(&namespace).filter(|pdb| pdb.selects(&labels));
                snapshot.rules().wants_link(choice, selecting) && !snapshot.is_kept_unlinked(pod.spec.node())
            });
            wanted == Some(true)
        };
        // Most pods have no PDB, and need no look at their DaemonSet.
        let Some(owner) = owner_references::daemonset(&owners).filter(|_| wants_link(Choice::In)) else {
            return Response::Admit;
        };
        let choice = match self.state.daemonset(&self.client, &namespace, &owner.name).await {
            Ok(Some(daemonset)) if daemonset.metadata.uid == owner.uid => Choice::of(&daemonset.metadata),
            Ok(_) => return Response::Admit,
            Err(error) => {
                debug!(%error, "cannot read a new pod's DaemonSet");
                return Response::Admit;
            }
        };
        let linked = owner_references::linked(&owners);
        if !wants_link(choice) || linked == owners {
            return Response::Admit;
        }
        Response::Patch(vec![patches::replace(&["metadata", "ownerReferences"], linked)])
    }
}
