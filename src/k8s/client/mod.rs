//! The connection to kube-apiserver, with requests, lists and watches.

mod connect;
mod error;
#[cfg(test)]
pub mod fake;
mod kuberc;
mod list;
pub mod pace;
pub mod permissions;
mod request;
pub mod watcher;

pub use self::{
    connect::Connection,
    error::ApiError,
    list::Query,
    request::{Client, Rewrite, retry_on_429, with_retries},
};
