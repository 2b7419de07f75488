//! The scale: a read-only aggregated API with a Scale and a slim view of each DaemonSet.
//!
//! It reads DaemonSets, and asks kube-apiserver who may. Its only write is an Event about a floor that is ignored.

pub mod api;
pub mod auth;
pub mod floor_reporter;
