//! The fallback: puts the one count into a PDB's status.
//!
//! The disruption controller stays the only writer of the numbers. The webhook completes or corrects its writes, and
//! the nudger makes it write when the count has changed. They may change a PDB's status and our mark on it.

mod assessment;
mod completion;
mod decision;
pub mod nudger;
mod patch;
mod patience;
pub mod webhook;
pub mod writes;
