//! What the caller could not read, and why.

use crate::k8s::client::ApiError;

#[derive(Default)]
pub struct Unseen {
    pub notes: Vec<String>,
    /// Whether a PDB cannot be judged for want of it.
    pub is_incomplete: bool,
}

impl Unseen {
    pub fn needed<T>(&mut self, what: &str, outcome: Result<T, ApiError>) -> Option<T> {
        self.is_incomplete |= outcome.is_err();
        self.optional(what, outcome)
    }

    pub fn optional<T>(&mut self, what: &str, outcome: Result<T, ApiError>) -> Option<T> {
        outcome
            .inspect_err(|error| self.notes.push(format!("{what}: {error}")))
            .ok()
    }
}
