//! The one write that we make to other people's pods: their owner references.

use http::StatusCode;
use kube::core::params::Patch;

use crate::{
    k8s::{
        client::{ApiError, Client, Rewrite, with_retries},
        objects::{Meta, ObjectRef, OwnerReference, Partial, Pod},
        patches,
    },
    pdb::owner_references,
};

/// A change of one pod's owner references.
#[derive(Clone, Debug)]
pub struct OwnerPatch {
    pub pod: ObjectRef,
    pub old: Vec<OwnerReference>,
    pub new: Vec<OwnerReference>,
    /// If set, any write to the pod since this resource version stops the patch.
    pub version: Option<String>,
}

impl OwnerPatch {
    pub fn linking(pod: &Meta) -> Self {
        Self {
            new: owner_references::linked(&pod.owner_references),
            ..Self::unlinking(pod)
        }
    }

    pub fn unlinking(pod: &Meta) -> Self {
        let old = pod.owner_references.clone();
        Self {
            pod: pod.into(),
            new: owner_references::unlinked(&old),
            old,
            version: None,
        }
    }

    /// A JSON patch, because apply refuses two references with one uid and strategic merge collapses them.
    pub async fn send(&self, client: &Client) -> Result<Rewrite, ApiError> {
        let ObjectRef {
            namespace,
            name,
            uid,
        } = &self.pod;
        let owners = ["metadata", "ownerReferences"];
        let mut operations = vec![
            patches::test(&["metadata", "uid"], uid),
            patches::test(&owners, &self.old),
            patches::replace(&owners, &self.new),
        ];
        operations.extend(
            self.version
                .iter()
                .map(|version| patches::replace(&["metadata", "resourceVersion"], version)),
        );

        let patch = Patch::Json(json_patch::Patch(operations));
        match client
            .patch::<Partial<Pod>>(Some(namespace), name, &patch)
            .await
        {
            Ok(_) => Ok(Rewrite::Done),
            Err(error) if error.is(StatusCode::CONFLICT) => Ok(Rewrite::Outdated),
            // A failed `test` has the same code as a refusal by admission. Only the pod can tell them apart.
            Err(error)
                if error.is(StatusCode::UNPROCESSABLE_ENTITY)
                    || error.is(StatusCode::NOT_FOUND) =>
            {
                match read(client, &self.pod).await? {
                    Some(pod) if pod.uid == *uid && pod.owner_references == self.old => Err(error),
                    _ => Ok(Rewrite::Outdated),
                }
            }
            Err(error) => Err(error),
        }
    }
}

/// Takes the link off a pod, also if its references have changed since `listed` was read.
pub async fn unlink(client: &Client, listed: &Meta) -> Result<(), ApiError> {
    let mut patch = OwnerPatch::unlinking(listed);
    for _ in 0..5 {
        if with_retries(|| patch.send(client)).await? == Rewrite::Done {
            return Ok(());
        }
        match read(client, &patch.pod).await? {
            Some(pod) if owner_references::is_linked(&pod.owner_references) => {
                patch = OwnerPatch::unlinking(&pod)
            }
            _ => return Ok(()),
        }
    }
    Err(ApiError::without_answer(
        "its owner references keep changing",
    ))
}

async fn read(client: &Client, pod: &ObjectRef) -> Result<Option<Meta>, ApiError> {
    Ok(client
        .get::<Partial<Pod>>(Some(&pod.namespace), &pod.name)
        .await?
        .map(|pod| pod.metadata))
}
