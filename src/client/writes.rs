//! The only two writes that we make to other people's objects: a pod's owner references, and a PDB's mark.

use http::StatusCode;
use k8s_openapi::jiff::Timestamp;
use kube::core::params::Patch;
use serde_json::{Value, json};

use super::{ApiError, Client, with_retries};
use crate::{
    domain::{mark::Mark, owner_references},
    model::{Meta, ObjectRef, OwnerReference, Partial, Pdb, Pod, Resource},
    names, patches,
};

#[derive(Debug, PartialEq)]
pub enum Rewrite {
    Done,
    /// The pod is gone, or is no longer the one that the decision was made from.
    Outdated,
}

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
        Self { new: owner_references::linked(&pod.owner_references), ..Self::unlinking(pod) }
    }

    pub fn unlinking(pod: &Meta) -> Self {
        let old = pod.owner_references.clone();
        Self { pod: pod.into(), new: owner_references::unlinked(&old), old, version: None }
    }

    /// A JSON patch, because apply refuses two references with one uid and strategic merge collapses them.
    pub async fn send(&self, client: &Client) -> Result<Rewrite, ApiError> {
        let ObjectRef { namespace, name, uid } = &self.pod;
        let owners = ["metadata", "ownerReferences"];
        let mut operations = vec![
            patches::test(&["metadata", "uid"], uid),
            patches::test(&owners, &self.old),
            patches::replace(&owners, &self.new),
        ];
        operations.extend(self.version.iter().map(|it| patches::replace(&["metadata", "resourceVersion"], it)));

        let patch = Patch::Json(json_patch::Patch(operations));
        match client.patch::<Partial<Pod>>(Some(namespace), name, &patch).await {
            Ok(_) => Ok(Rewrite::Done),
            Err(error) if error.is(StatusCode::CONFLICT) => Ok(Rewrite::Outdated),
            // A failed `test` has the same code as a refusal by admission. Only the pod can tell them apart.
            Err(error) if error.is(StatusCode::UNPROCESSABLE_ENTITY) || error.is(StatusCode::NOT_FOUND) => {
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
            Some(pod) if owner_references::is_linked(&pod.owner_references) => patch = OwnerPatch::unlinking(&pod),
            _ => return Ok(()),
        }
    }
    Err(ApiError::without_answer("its owner references keep changing"))
}

async fn read(client: &Client, pod: &ObjectRef) -> Result<Option<Meta>, ApiError> {
    Ok(client.get::<Partial<Pod>>(Some(&pod.namespace), &pod.name).await?.map(|pod| pod.metadata))
}

fn annotations(mark: Option<&Mark>) -> Value {
    json!({
        names::NUDGE_ANNOTATION: mark.map(|_| Timestamp::now().to_string()),
        names::GUARDED_BY_ANNOTATION: mark.and_then(|mark| mark.guarded_by.as_ref()),
    })
}

/// A nudge that makes the disruption controller write even if its own sums have not changed, so that the fallback can
/// correct them. Until then the Eviction API refuses, as for any PDB whose generation is not observed.
pub async fn demand_status(client: &Client, pdb: &ObjectRef, mark: &Mark) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"annotations": annotations(Some(mark))}, "status": {"observedGeneration": null}});
    match client.patch_status::<Partial<Pdb>>(&pdb.namespace, &pdb.name, &patch).await {
        Ok(_) => Ok(()),
        Err(_) => annotate(client, pdb, Some(mark)).await,
    }
}

/// Sets or removes our mark on a PDB. A PDB that is gone needs neither.
///
/// A policy on PDBs seldom covers their status subresource, which stores annotations too. If both routes are refused,
/// the error is the first one's.
pub async fn annotate(client: &Client, pdb: &ObjectRef, mark: Option<&Mark>) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"annotations": annotations(mark)}});
    match client.patch::<Partial<Pdb>>(Some(&pdb.namespace), &pdb.name, &Patch::Merge(patch.clone())).await {
        Err(error) if error.is_from_admission() => {
            client.patch_status::<Partial<Pdb>>(&pdb.namespace, &pdb.name, &patch).await.map(drop).or(Err(error))
        }
        Err(error) if !error.denies_existence_of(Resource::PDBS.plural, &pdb.name) => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::fake::{self, Answer};

    #[tokio::test]
    async fn only_a_404_that_names_the_pdb_means_that_it_is_gone() {
        let pdb = ObjectRef { namespace: "n".into(), name: "a".into(), uid: "u".into() };
        for (details, is_done) in [(json!({"kind": "poddisruptionbudgets", "name": "a"}), true), (json!({}), false)] {
            let client = fake::client(move |_| Answer::json(404, json!({"details": details})));
            assert_eq!(annotate(&client, &pdb, None).await.is_ok(), is_done);
        }
    }
}
