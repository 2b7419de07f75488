//! `check` and `explain`. They use the caller's permissions, store nothing, and need nothing of ours in the cluster.
//!
//! An [`inventory`] is read from a [`cluster`] or from [`files`]. All else is a pure function of it.

pub mod accounting;
pub mod analysis;
pub mod cluster;
pub mod files;
pub mod findings;
pub mod guard;
pub mod inventory;
pub mod observed;
mod probe;
mod source;
mod unseen;

pub use cluster::ensure_namespace_exists;
