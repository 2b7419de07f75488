//! What all objects have in common.

use std::{cmp::Ordering, collections::BTreeMap, marker::PhantomData, ops::Deref, sync::LazyLock};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{labels::Labels, resource::Resource};

/// A type that can be read from kube-apiserver.
pub trait Kind: DeserializeOwned + Send + Sync + 'static {
    const RESOURCE: Resource;
    /// Whether to ask for PartialObjectMetadata in place of the whole object.
    const METADATA_ONLY: bool = false;
}

/// A kind with our slim metadata, which can be watched and cached.
pub trait Object: Kind {
    fn meta(&self) -> &Meta;
}

/// Implements [`Object`] for a struct with a `metadata` field.
macro_rules! object {
    ($type:ty, $resource:ident) => {
        impl $crate::k8s::objects::meta::Kind for $type {
            const RESOURCE: $crate::k8s::objects::resource::Resource =
                $crate::k8s::objects::resource::Resource::$resource;
        }

        impl $crate::k8s::objects::meta::Object for $type {
            fn meta(&self) -> &$crate::k8s::objects::meta::Meta {
                &self.metadata
            }
        }
    };
}
pub(crate) use object;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub creation_timestamp: Option<Time>,
    pub deletion_timestamp: Option<Time>,
    pub finalizers: Vec<String>,
    pub labels: Labels,
    pub annotations: Annotations,
    pub owner_references: Vec<OwnerReference>,
}

impl Meta {
    /// "namespace/name".
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// The order of two resource versions of one resource. `None` if they differ, and either is no number.
pub fn compare_versions(first: &str, second: &str) -> Option<Ordering> {
    match (first.parse::<u64>(), second.parse::<u64>()) {
        (Ok(first), Ok(second)) => Some(first.cmp(&second)),
        _ => (first == second).then_some(Ordering::Equal),
    }
}

/// Most objects have none that we know, and then they take no memory.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "KnownAnnotations")]
pub struct Annotations(Option<Box<KnownAnnotations>>);

static NO_ANNOTATIONS: LazyLock<KnownAnnotations> = LazyLock::new(KnownAnnotations::default);

impl From<KnownAnnotations> for Annotations {
    fn from(known: KnownAnnotations) -> Self {
        Self((known != *NO_ANNOTATIONS).then(|| known.into()))
    }
}

impl Deref for Annotations {
    type Target = KnownAnnotations;

    fn deref(&self) -> &KnownAnnotations {
        self.0.as_deref().unwrap_or(&NO_ANNOTATIONS)
    }
}

/// Only the annotations that we act on: others can be large, and can hold secrets.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub struct KnownAnnotations {
    #[serde(rename = "daemonset-scale.io/link")]
    pub link: Option<String>,
    #[serde(rename = "daemonset-scale.io/nudged-at")]
    pub nudged_at: Option<String>,
    #[serde(rename = "daemonset-scale.io/guarded-by")]
    pub guarded_by: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/probe")]
    pub probe: Option<IgnoredAny>,
    #[serde(rename = "daemonset-scale.io/guard-drains")]
    pub guard_drains: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/min-replicas")]
    pub min_replicas: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/one-at-a-time")]
    pub one_at_a_time: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/limit-per")]
    pub limit_per: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/replacement-timeout")]
    pub replacement_timeout: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/node")]
    pub node: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/node-uid")]
    pub node_uid: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/ignore-until")]
    pub ignore_until: Option<Box<str>>,
    #[serde(rename = "deprecated.daemonset.template.generation")]
    pub template_generation: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/settled-at")]
    pub settled_at: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/config-map")]
    pub config_map: Option<Box<str>>,
    #[serde(rename = "daemonset-scale.io/barrier")]
    pub barrier: Option<Box<str>>,
    #[serde(rename = "karpenter.sh/do-not-disrupt")]
    pub do_not_disrupt: Option<String>,
}

/// Names one object, and not a later one of the same name.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct ObjectRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl From<&Meta> for ObjectRef {
    fn from(meta: &Meta) -> Self {
        Self {
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
        }
    }
}

/// A condition of a pod, a DaemonSet or an APIService. Its time stays text, so that an odd one cannot break a watch.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<String>,
}

impl Condition {
    pub fn find<'a>(conditions: &'a [Self], wanted: &str) -> Option<&'a Self> {
        conditions
            .iter()
            .find(|condition| condition.r#type == wanted)
    }

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ConfigMap {
    pub metadata: Meta,
    pub data: BTreeMap<String, String>,
}
object!(ConfigMap, CONFIG_MAPS);

/// Only the metadata of a `K`.
#[derive(Debug, Deserialize)]
#[serde(bound = "")]
pub struct Partial<K> {
    pub metadata: Meta,
    #[serde(skip)]
    kind: PhantomData<K>,
}

impl<K: Kind> Kind for Partial<K> {
    const RESOURCE: Resource = K::RESOURCE;
    const METADATA_ONLY: bool = true;
}

impl<K: Kind> Object for Partial<K> {
    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
