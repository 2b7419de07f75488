//! The parent resource: a DaemonSet without its template, annotations or managed fields, which can hold secrets.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use serde::Serialize;

use super::disruptions::Disruptions;
use crate::{
    cache::State,
    k8s::objects::{DaemonSet, DaemonSetStatus, Selector},
    names,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Typed<Metadata, Rest> {
    kind: &'static str,
    api_version: &'static str,
    metadata: Metadata,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize)]
struct Content<'a> {
    spec: Spec<'a>,
    status: Status<'a>,
}

#[derive(Serialize)]
struct Status<'a> {
    #[serde(flatten)]
    counts: &'a DaemonSetStatus,
    #[serde(flatten)]
    disruptions: Option<Disruptions>,
}

#[derive(Serialize)]
struct Spec<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    selector: Option<&'a Selector>,
}

/// Builds each item as it is written, so that a long list is not held twice.
#[derive(Serialize)]
#[serde(bound = "Items: Iterator<Item: Serialize> + Clone")]
struct List<Items> {
    #[serde(serialize_with = "one_by_one")]
    items: Items,
}

pub fn one_by_one<S: serde::Serializer>(
    items: &(impl Iterator<Item: Serialize> + Clone),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(items.clone())
}

/// The garbage collector needs the uid, the deletion timestamp and the finalizers.
pub fn metadata(daemonset: &DaemonSet) -> ObjectMeta {
    let meta = daemonset.metadata.clone();
    ObjectMeta {
        name: Some(meta.name),
        namespace: Some(meta.namespace),
        uid: Some(meta.uid),
        resource_version: Some(meta.resource_version),
        generation: Some(meta.generation),
        creation_timestamp: meta.creation_timestamp,
        deletion_timestamp: meta.deletion_timestamp,
        finalizers: Some(meta.finalizers).filter(|finalizers| !finalizers.is_empty()),
        labels: Some(meta.labels.to_map()).filter(|labels| !labels.is_empty()),
        ..Default::default()
    }
}

pub fn list_meta(resource_version: &str) -> ListMeta {
    ListMeta {
        resource_version: Some(resource_version.to_owned()),
        ..ListMeta::default()
    }
}

pub fn parent(daemonset: &DaemonSet, disruptions: Option<Disruptions>) -> impl Serialize {
    let rest = Content {
        spec: Spec {
            selector: daemonset.spec.selector.as_ref(),
        },
        status: Status {
            counts: &daemonset.status,
            disruptions,
        },
    };
    Typed {
        kind: names::KIND,
        api_version: names::API_VERSION,
        metadata: metadata(daemonset),
        rest,
    }
}

pub fn parent_list(metadata: ListMeta, daemonsets: &[DaemonSet], state: &State) -> impl Serialize {
    let rest = List {
        items: daemonsets
            .iter()
            .map(|daemonset| parent(daemonset, Disruptions::of(daemonset, state))),
    };
    Typed {
        kind: "DaemonSetList",
        api_version: names::API_VERSION,
        metadata,
        rest,
    }
}

pub fn partial<Metadata>(api_version: &'static str, metadata: Metadata) -> Typed<Metadata, ()> {
    Typed {
        kind: "PartialObjectMetadata",
        api_version,
        metadata,
        rest: (),
    }
}

pub fn partial_list(
    api_version: &'static str,
    page: ListMeta,
    daemonsets: &[DaemonSet],
) -> impl Serialize {
    let rest = List {
        items: daemonsets
            .iter()
            .map(move |daemonset| partial(api_version, metadata(daemonset))),
    };
    Typed {
        kind: "PartialObjectMetadataList",
        api_version,
        metadata: page,
        rest,
    }
}

pub fn typed<Rest>(
    kind: &'static str,
    api_version: &'static str,
    metadata: ListMeta,
    rest: Rest,
) -> Typed<ListMeta, Rest> {
    Typed {
        kind,
        api_version,
        metadata,
        rest,
    }
}
