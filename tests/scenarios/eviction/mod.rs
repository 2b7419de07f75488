//! The eviction check.

pub mod karpenter;
pub mod limit;
