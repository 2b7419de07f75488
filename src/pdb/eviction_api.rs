//! What the Eviction API makes of a PDB's status.

use crate::{
    k8s::objects::{Pdb, Pod},
    text::counted,
};

/// Above this many entries in `disruptedPods`, it refuses.
const MOST_DISRUPTED_PODS: usize = 2000;

#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Answer {
    pub allowed: bool,
    pub reason: String,
}

/// What the Eviction API would answer now. `refusal` is the eviction check's.
pub fn answer(pod: &Pod, pdbs: &[&Pdb], refusal: Option<String>) -> Answer {
    let yes = |reason: String| Answer {
        allowed: true,
        reason,
    };
    let no = |reason: String| Answer {
        allowed: false,
        reason,
    };
    if pod.is_terminating() || pod.is_pending() || pod.is_finished() {
        return yes(
            "no budget is asked about a pod that is pending, finished or terminating".into(),
        );
    }
    let pdb = match pdbs {
        [] => return yes("no budget applies".into()),
        [pdb] => pdb,
        several => {
            return no(format!(
                "{} budgets apply, and the Eviction API accepts only one",
                several.len()
            ));
        }
    };
    let name = &pdb.metadata.name;
    let status = &pdb.status;
    let is_intact = status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy;
    if !pod.is_ready() && pdb.always_allows_unhealthy() {
        yes(format!(
            "not Ready, and budget {name} always lets such a pod go"
        ))
    } else if !pod.is_ready() && is_intact {
        yes(format!(
            "not Ready, and budget {name} has enough healthy pods"
        ))
    } else if status.sync_failure().is_some() {
        no(format!("budget {name} is SyncFailed"))
    } else if !pdb.is_observed() {
        no(format!(
            "budget {name} has changed, and is not computed yet"
        ))
    } else if status.disrupted_pods.len() > MOST_DISRUPTED_PODS {
        no(format!(
            "budget {name} lists too many evictions that are not confirmed yet"
        ))
    } else if status.disruptions_allowed > 0
        && let Some(refusal) = refusal
    {
        no(refusal.trim_end_matches('.').into())
    } else {
        let reason = format!(
            "budget {name} allows {}",
            counted(status.disruptions_allowed, "disruption")
        );
        Answer {
            allowed: status.disruptions_allowed > 0,
            reason,
        }
    }
}
