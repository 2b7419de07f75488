//! A PDB's status.

pub mod budget;
pub mod completion;
pub mod conformance;
pub mod counting;
pub mod shared_cluster;
pub mod tenants;
