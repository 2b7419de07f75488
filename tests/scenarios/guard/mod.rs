//! The drain guard.

pub mod drains;
pub mod faults;
pub mod install;
