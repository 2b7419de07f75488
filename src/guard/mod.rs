//! The drain guard: makes the drain of a node wait for the guarded PDBs on it.
//!
//! The keeper puts a guard pod on each such node. The webhook decides that pod's eviction, and reserves the node. They
//! may write guard pods and the ConfigMap with the reservations, both in our own namespace.

pub mod decision;
pub mod keeper;
pub mod webhook;
pub mod writes;
