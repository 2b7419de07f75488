//! Our annotations on a PDB. They make kube-apiserver ask us about its evictions and its status, and about no other's.

use super::coverage::Coverage;
use crate::k8s::objects::Meta;

/// What a PDB should carry, beside the time of the last nudge.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mark {
    /// The DaemonSet that asks for the drain guard. A webhook's match conditions can see only the PDB.
    pub guarded_by: Option<String>,
}

impl Mark {
    /// `None` if it should carry nothing.
    pub fn due(coverage: &Coverage) -> Option<Self> {
        let asking = if coverage.is_guarded() {
            coverage.guarding_daemonset()
        } else {
            None
        };
        coverage.is_checked().then(|| Self {
            guarded_by: asking.map(|daemonset| daemonset.metadata.name.clone()),
        })
    }

    pub fn on(pdb: &Meta) -> Option<Self> {
        let guarded_by = pdb.annotations.guarded_by.as_deref().map(String::from);
        pdb.annotations
            .nudged_at
            .is_some()
            .then_some(Self { guarded_by })
    }
}
