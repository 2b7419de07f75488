//! The one write that we make to a PDB: its mark, which is also the nudge.

use k8s_openapi::jiff::Timestamp;
use kube::core::params::Patch;
use serde_json::{Value, json};

use crate::{
    k8s::{
        client::{ApiError, Client},
        objects::{ObjectRef, Partial, Pdb, Resource},
    },
    names,
    pdb::mark::Mark,
};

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
    match client
        .patch_status::<Partial<Pdb>>(&pdb.namespace, &pdb.name, &Patch::Merge(patch.clone()))
        .await
    {
        Ok(_) => Ok(()),
        Err(_) => annotate(client, pdb, Some(mark)).await,
    }
}

/// Sets or removes our mark on a PDB. A PDB that is gone needs neither.
///
/// A policy on PDBs seldom covers their status subresource, which stores annotations too. If both routes are refused,
/// the error is the first one's.
pub async fn annotate(
    client: &Client,
    pdb: &ObjectRef,
    mark: Option<&Mark>,
) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"annotations": annotations(mark)}});
    match client
        .patch::<Partial<Pdb>>(
            Some(&pdb.namespace),
            &pdb.name,
            &Patch::Merge(patch.clone()),
        )
        .await
    {
        Err(error) if error.is_from_admission() => client
            .patch_status::<Partial<Pdb>>(&pdb.namespace, &pdb.name, &Patch::Merge(patch.clone()))
            .await
            .map(drop)
            .or(Err(error)),
        Err(error) if !error.denies_existence_of(Resource::PDBS.plural, &pdb.name) => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::client::fake::{self, Answer};

    #[tokio::test]
    async fn only_a_404_that_names_the_pdb_means_that_it_is_gone() {
        let pdb = ObjectRef {
            namespace: "n".into(),
            name: "a".into(),
            uid: "u".into(),
        };
        for (details, is_done) in [
            (json!({"kind": "poddisruptionbudgets", "name": "a"}), true),
            (json!({}), false),
        ] {
            let client = fake::client(move |_| Answer::json(404, json!({"details": details})));
            assert_eq!(annotate(&client, &pdb, None).await.is_ok(), is_done);
        }
    }
}
