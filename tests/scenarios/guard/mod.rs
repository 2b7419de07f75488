//! The drain guard.

pub mod admission;
mod drainers;
pub mod drains;
pub mod faults;
pub mod install;
pub mod limit;
pub mod pods;
pub mod waits;
pub mod zones;
