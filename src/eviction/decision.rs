//! Whether a pod may be evicted: first by the Eviction API, which reads the PDB's status, and then by the one count.

use crate::{
    k8s::objects::{Meta, Pdb, Pod},
    pdb::{count::Count, coverage::Coverage},
    text::counted,
};

/// Above this many entries in `disruptedPods`, it refuses.
const MOST_DISRUPTED_PODS: usize = 2000;

#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Answer {
    pub allowed: bool,
    pub reason: String,
}

/// The eviction check. It says in words why this pod must stay, if it must.
pub fn refusal(coverage: &Coverage, count: &Count, name: &str) -> Option<String> {
    let pod = coverage.pod(name);
    let node = pod.and_then(|pod| pod.node.as_deref());
    if node.is_some_and(|node| count.is_reserved(node)) {
        return None;
    }
    // A pod that is not up in the count costs nothing, but the PDB must be within its limit without it.
    let is_up = pod.is_some_and(|pod| pod.is_healthy()) && !count.evicted.contains_key(name);
    let shortage = count.shortage(is_up.into())?;
    let Meta {
        namespace, name, ..
    } = &coverage.pdb.metadata;
    Some(format!(
        "Cannot evict pod as it would violate the pod's disruption budget {namespace}/{name}. {shortage}"
    ))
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

#[cfg(test)]
mod tests {
    use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
    use serde_json::json;

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        pdb::{count::Purpose, coverage::Workloads},
    };

    fn refused(cluster: &Fixture, pod: &str) -> Option<String> {
        let snapshot = cluster.snapshot();
        let coverage = snapshot
            .coverage(snapshot.pdbs().get("n", "a").unwrap())
            .unwrap();
        refusal(
            &coverage,
            &coverage
                .count(&Workloads::new(), Purpose::Decision, Timestamp::now())
                .unwrap(),
            pod,
        )
    }

    #[test]
    fn an_evicted_pod_uses_the_room_also_for_a_pod_that_the_cache_lacks() {
        let mut cluster = Fixture::guarded(3, None);
        assert_eq!(refused(&cluster, "a-1"), None);
        cluster.set_status(
            "a",
            json!({"disruptedPods": {"a-0": Time(Timestamp::now())}}),
        );
        let words = "disruption budget n/a. With maxUnavailable=1 it needs 2 healthy pods, and would have 1. \
                     Not healthy: a-0 on node-0.";
        assert!(refused(&cluster, "a-1").unwrap().ends_with(words));
        cluster.cordon("node-3", false);
        assert!(
            refused(&cluster, "a-3")
                .unwrap()
                .ends_with("No pod on: node-3.")
        );
    }

    #[test]
    fn a_reserved_node_uses_the_room_and_its_own_pod_may_go() {
        let mut cluster = Fixture::guarded(3, None);
        cluster.reserve(&["node-0"]);
        assert!(
            refused(&cluster, "a-1")
                .unwrap()
                .ends_with("Being drained: node-0.")
        );
        cluster.put_pod("a", 2, false, false);
        assert_eq!(refused(&cluster, "a-0"), None);
    }
}
