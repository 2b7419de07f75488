//! Pure decisions. Nothing here does I/O, reads a clock or counts a metric.

pub mod completion;
pub mod count;
pub mod coverage;
pub mod do_not_disrupt;
pub mod eviction;
pub mod guard;
pub mod mark;
pub mod owner_references;
pub mod pdb_status;
pub mod placement;
pub mod pod_group;
pub mod reservations;
pub mod rules;
pub mod scale;
pub mod sync_failure;
