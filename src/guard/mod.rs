//! The drain guard: makes drains and rollouts wait for the guarded PDBs on a node.
//!
//! The keeper puts a guard pod on each such node. The webhook decides that pod's eviction, and reserves the node. The
//! releaser ends the reservation, and the mender puts back what is deleted. They may write guard pods and the ConfigMap
//! with the reservations, both in our own namespace, and Events.

pub mod announcer;
pub mod hints;
pub mod keeper;
pub mod mender;
mod new_pod;
pub mod nodes;
pub mod other_pods;
mod progress;
pub mod releaser;
pub mod rollout;
pub mod rollout_scope;
pub mod rollout_waker;
mod step;
mod waits;
pub mod webhook;
mod writes;
