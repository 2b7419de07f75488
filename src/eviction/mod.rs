//! The eviction check: refuses an eviction that would take a served or guarded PDB over its limit.
//!
//! It has one webhook, which writes only the reservations, where an eviction under a guarded PDB takes its place.

pub mod webhook;
