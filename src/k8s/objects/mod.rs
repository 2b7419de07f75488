//! Slim forms of the objects that we read. Fields that are not named here are skipped while parsing.

mod container_status;
mod daemonset;
mod labels;
mod meta;
mod node;
mod pdb;
mod pod;
mod registration;
mod resource;
mod selector;

pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

pub use self::{
    daemonset::{DaemonSet, DaemonSetStatus},
    labels::{Labels, SharedLabels},
    meta::{ConfigMap, Kind, Meta, Object, ObjectRef, Partial, compare_versions},
    node::{Node, Nodes, Taint},
    pdb::{DISRUPTION_ALLOWED, Limit, Pdb, PdbStatus},
    pod::{NodeSelectorTerm, Pod, PodSpec},
    registration::{
        ApiService, Endpoint, MutatingWebhooks, ValidatingWebhooks, WebhookConfiguration,
    },
    resource::Resource,
    selector::{Requirement, Selector},
};
