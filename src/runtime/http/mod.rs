//! HTTP as a Kubernetes API server speaks it: listeners, limits, request attributes and `Status` errors.

mod connections;
pub mod limits;
pub mod listener;
mod reply;
mod request_info;

pub use connections::Slot;
pub use reply::{JSON, Reply, StatusError, json_reply, reply};
pub use request_info::{RequestInfo, Route, Target};
