//! The connection to kube-apiserver, and all that is read from it or written to it.

mod connect;
mod error;
#[cfg(test)]
pub mod fake;
pub mod guard;
mod kuberc;
mod list;
pub mod pace;
pub mod permissions;
mod proxy;
mod request;
pub mod scales;
pub mod watcher;
pub mod writes;

pub use self::{
    connect::Connection,
    error::ApiError,
    list::Query,
    request::{Client, retry_on_429, with_retries},
};
