//! The link.

pub mod collector;
pub mod drain;
pub mod linker;
pub mod pods;
pub mod policies;
