//! The eviction check: refuses an eviction that would take a served or guarded PDB over its limit.
//!
//! It has one webhook, and writes nothing.

pub mod decision;
pub mod webhook;
