//! The scales of controllers other than DaemonSets, found the way the disruption controller finds them.
//!
//! Every read is live, because a count that is too low would widen a PDB.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResource, APIResourceList};
use serde::Deserialize;

use crate::{
    collections::HashMap,
    k8s::{
        client::{ApiError, Client, Query},
        objects::{Kind, Meta, OwnerReference, Resource},
    },
    pdb::{
        coverage::{Workload, Workloads},
        owner_references,
        sync_failure::{BUILT_IN, NoScale, built_in},
    },
};

const IN_FLIGHT: usize = 8;
/// With more built-in controllers than this, lists of the namespace are cheaper than reading each.
const FEW: usize = 8;

/// A built-in workload, or any Scale.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Scalable {
    metadata: Meta,
    spec: Spec,
}

impl Kind for Scalable {
    const RESOURCE: Resource = Resource::REPLICA_SETS;
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Spec {
    replicas: i32,
}

struct Reader<'a> {
    client: &'a Client,
    namespace: &'a str,
    /// By API version.
    discovered: HashMap<String, Vec<APIResource>>,
    /// By uid, if the built-in kinds were listed.
    listed: Option<HashMap<String, Scalable>>,
}

/// About how many requests [`read`] makes.
pub fn requests(controllers: &[OwnerReference]) -> usize {
    let listable = controllers.iter().filter_map(built_in).count();
    controllers.len() - listable + listable.min(FEW)
}

pub async fn read(
    client: &Client,
    namespace: &str,
    controllers: Vec<OwnerReference>,
) -> Result<Workloads, ApiError> {
    let mut reader = Reader {
        client,
        namespace,
        discovered: HashMap::default(),
        listed: None,
    };
    let kinds = Vec::from_iter(controllers.iter().filter_map(built_in));
    if kinds.len() > FEW {
        reader.listed = Some(list(client, namespace, &kinds).await?);
    }

    let unknown = controllers
        .iter()
        .filter(|controller| built_in(controller).is_none());
    for api_version in BTreeSet::from_iter(unknown.map(|controller| controller.api_version.clone()))
    {
        let resources = discover(client, &api_version).await?;
        reader.discovered.insert(api_version, resources);
    }

    let reader = &reader;
    let find = |controller: OwnerReference| async move {
        Ok((controller.uid.clone(), reader.workload(controller).await?))
    };
    stream::iter(controllers)
        .map(find)
        .buffer_unordered(IN_FLIGHT)
        .try_collect()
        .await
}

async fn list(
    client: &Client,
    namespace: &str,
    kinds: &[Resource],
) -> Result<HashMap<String, Scalable>, ApiError> {
    let query = Query::within(Some(namespace));
    let mut listed = HashMap::default();
    for resource in BUILT_IN {
        if kinds.contains(&resource)
            || resource == Resource::DEPLOYMENTS && kinds.contains(&Resource::REPLICA_SETS)
        {
            client
                .for_each_of(resource, &query, |workload: Scalable| {
                    listed.insert(workload.metadata.uid.clone(), workload);
                })
                .await?;
        }
    }
    Ok(listed)
}

/// A proxy can send a 404 too, so the list of groups must confirm that the version is not served.
async fn discover(client: &Client, api_version: &str) -> Result<Vec<APIResource>, ApiError> {
    match client
        .read::<APIResourceList>(&Resource::path(api_version, None, &[]))
        .await
    {
        Err(error) if error.is(StatusCode::NOT_FOUND) && api_version != "v1" => {
            let all: APIGroupList = client.read("/apis").await?;
            let is_served = all
                .groups
                .iter()
                .flat_map(|group| &group.versions)
                .any(|version| version.group_version == api_version);
            if is_served {
                Err(error)
            } else {
                Ok(Vec::new())
            }
        }
        answer => Ok(answer?.resources),
    }
}

impl Reader<'_> {
    async fn workload(&self, controller: OwnerReference) -> Result<Workload, ApiError> {
        let found = match self.plural(&controller) {
            Ok(plural) => self.find(&controller, plural).await?.ok_or(NoScale::Gone),
            Err(cause) => Err(cause),
        };

        // A ReplicaSet stands for its Deployment. If that is gone, it counts by its own scale.
        if let Ok(replica_set) = &found
            && Resource::REPLICA_SETS.is_kind_of(&controller)
            && let Some(owner) =
                owner_references::controller(&replica_set.metadata.owner_references)
            && Resource::DEPLOYMENTS.is_kind_of(owner)
            && let Some(deployment) = self.find(owner, Resource::DEPLOYMENTS.plural).await?
        {
            return Ok(Workload {
                reference: owner.clone(),
                replicas: Ok(deployment.spec.replicas),
            });
        }
        Ok(Workload {
            reference: controller,
            replicas: found.map(|scalable| scalable.spec.replicas),
        })
    }

    /// Of a kind that has a scale subresource.
    fn plural(&self, owner: &OwnerReference) -> Result<&str, NoScale> {
        if let Some(resource) = built_in(owner) {
            return Ok(resource.plural);
        }
        let served = self
            .discovered
            .get(&owner.api_version)
            .map(Vec::as_slice)
            .unwrap_or_default();
        let resource = served
            .iter()
            .find(|resource| resource.kind == owner.kind && !resource.name.contains('/'));
        let plural = &resource.ok_or(NoScale::UnknownKind)?.name;
        if served
            .iter()
            .any(|resource| resource.name.strip_suffix("/scale") == Some(plural))
        {
            return Ok(plural);
        }
        let group = owner
            .api_version
            .split_once('/')
            .map(|(group, _)| format!(".{group}"));
        Err(NoScale::NoSubresource(format!(
            "{plural}{}",
            group.unwrap_or_default()
        )))
    }

    /// `None` if it is deleted, or another object has taken its name.
    async fn find(
        &self,
        owner: &OwnerReference,
        plural: &str,
    ) -> Result<Option<Scalable>, ApiError> {
        if built_in(owner).is_some()
            && let Some(listed) = &self.listed
        {
            return Ok(listed.get(&owner.uid).cloned());
        }
        // A ReplicaSet is read whole, for its owner.
        let is_whole = Resource::REPLICA_SETS.is_kind_of(owner);
        let path: &[&str] = if is_whole {
            &[plural, &owner.name]
        } else {
            &[plural, &owner.name, "scale"]
        };
        match self
            .client
            .read::<Scalable>(&Resource::path(
                &owner.api_version,
                Some(self.namespace),
                path,
            ))
            .await
        {
            Ok(found) => Ok(Some(found).filter(|found| found.metadata.uid == owner.uid)),
            Err(error) if error.denies_existence_of(plural, &owner.name) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
