//! What a PDB covers, and the one count of its room. Nothing here does I/O, reads a clock or counts a metric.

pub mod count;
mod counter;
pub mod coverage;
pub mod eviction_api;
pub mod guard_settings;
pub mod install;
pub mod mark;
pub mod numbers;
pub mod owner_references;
pub mod placement;
pub mod pod_group;
pub mod reservations;
pub mod room;
pub mod scale;
pub mod shortage;
pub mod sync_failure;
pub mod zones;
