//! The process: its certificate, watches, limits and faults.

pub mod certificates;
pub mod faults;
pub mod frozen;
pub mod limits;
pub mod observability;
pub mod traffic;
pub mod watches;
