//! `check` and `explain`. They use the caller's permissions, store nothing, and need nothing of ours in the cluster.
//!
//! An [`inventory`] is read from a [`cluster`] or from [`files`]. All else is a pure function of it.

mod accounting;
mod analysis;
pub mod check;
mod cluster;
pub mod explain;
mod files;
mod findings;
mod guard;
mod install;
mod inventory;
mod probe;
mod source;
mod unseen;

pub use cluster::ensure_namespace_exists;
