//! The process: its certificate, watches, limits and faults.

pub mod certificates;
mod control_plane;
pub mod faults;
pub mod frozen;
pub mod limits;
pub mod observability;
pub mod traffic;
pub mod watches;
