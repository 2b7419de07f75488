//! The drain guard.

pub mod admission;
mod drainers;
pub mod drains;
pub mod faults;
pub mod install;
pub mod limit;
pub mod lost_nodes;
mod patching;
mod pods;
mod reserve;
mod rollouts;
pub mod waits;
pub mod zones;
