//! The status that a PDB should have, by the one count.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use crate::{
    k8s::objects::{DISRUPTION_ALLOWED, Pdb, PdbStatus},
    pdb::{
        count::Count,
        coverage::Coverage,
        numbers::{DELETION_TIMEOUT, Numbers},
    },
};

/// It names us, so the next write of the disruption controller comes to us even if our annotation is gone by then.
const CORRECTED: &str = "daemonset-scale.io counts nodes that the DaemonSet's scale leaves out";

pub struct Completion {
    pub status: PdbStatus,
    /// When the same inputs will give another status.
    pub recheck: Option<Timestamp>,
}

pub fn complete(
    coverage: &Coverage,
    count: &Count,
    numbers: Numbers,
    now: Timestamp,
) -> Completion {
    let pdb = coverage.pdb;
    let mut disrupted_pods = pdb.status.disrupted_pods.clone();
    disrupted_pods.retain(|name, _| count.evicted.contains_key(name.as_str()));

    let is_allowed = numbers.disruptions_allowed > 0;
    let reason = if is_allowed {
        "SufficientPods"
    } else {
        "InsufficientPods"
    };
    let is_corrected =
        coverage.has_linked_pods() && count.daemonset_nodes() > coverage.sum_of_scales();
    let status = PdbStatus {
        observed_generation: pdb.metadata.generation,
        expected_pods: numbers.expected_pods,
        current_healthy: numbers.current_healthy,
        desired_healthy: numbers.desired_healthy,
        disruptions_allowed: numbers.disruptions_allowed,
        disrupted_pods,
        conditions: conditions(pdb, reason, if is_corrected { CORRECTED } else { "" }, now),
    };
    let recheck = count
        .evicted
        .values()
        .filter_map(|at| at.checked_add(DELETION_TIMEOUT).ok())
        .chain(count.changes_at)
        .min();
    Completion { status, recheck }
}

/// The stored status, as a failed sync leaves it.
pub fn failure(pdb: &Pdb, message: &str, now: Timestamp) -> PdbStatus {
    let conditions = conditions(pdb, "SyncFailed", message, now);
    PdbStatus {
        disruptions_allowed: 0,
        conditions,
        ..pdb.status.clone()
    }
}

/// An unchanged answer must keep its time, or each write would cause another sync.
fn conditions(pdb: &Pdb, reason: &str, message: &str, now: Timestamp) -> Vec<Condition> {
    let mut new = Condition {
        type_: DISRUPTION_ALLOWED.into(),
        status: if reason == "SufficientPods" {
            "True"
        } else {
            "False"
        }
        .into(),
        reason: reason.into(),
        message: message.into(),
        observed_generation: Some(pdb.metadata.generation),
        last_transition_time: Time(now),
    };
    let mut conditions = pdb.status.conditions.clone();
    match conditions
        .iter_mut()
        .find(|old| old.type_ == DISRUPTION_ALLOWED)
    {
        Some(old) => {
            if old.status == new.status {
                new.last_transition_time = old.last_transition_time.clone();
            }
            *old = new;
        }
        None => conditions.push(new),
    }
    conditions
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        pdb::{count::Purpose, coverage::Workloads, install::Install},
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_000_000_000 + second).unwrap()
    }

    fn completed(cluster: &Fixture, second: i64) -> Completion {
        let snapshot = cluster.snapshot();
        let coverage = snapshot
            .coverage(snapshot.pdbs().get("n", "a").unwrap())
            .unwrap();
        let count = coverage
            .count(&Workloads::default(), Purpose::Status, at(second))
            .unwrap();
        complete(&coverage, &count, count.numbers(), at(second))
    }

    fn cluster(linked: usize, status: Value) -> Fixture {
        let mut cluster = Fixture::new(Install::default());
        cluster.set_clock(at(0));
        cluster.add("a", 3, linked);
        cluster.set_status("a", status);
        cluster
    }

    #[tokio::test(start_paused = true)]
    async fn an_entry_lasts_until_its_pod_goes_or_two_minutes_pass_on_our_own_clock() {
        let outcome = |linked, second| {
            let cluster = cluster(
                linked,
                json!({"disruptedPods": {"a-0": Time(at(-310)), "gone": Time(at(0))}}),
            );
            let Completion { status, recheck } = completed(&cluster, second);
            (
                status.current_healthy,
                status
                    .disrupted_pods
                    .into_keys()
                    .collect::<Vec<_>>()
                    .join(" "),
                recheck,
            )
        };
        assert_eq!(outcome(0, 1), (2, "a-0".into(), Some(at(120))));
        assert_eq!(outcome(3, 119), (2, "a-0".into(), Some(at(120))));
        assert_eq!(outcome(0, 120), (3, String::new(), None));
    }

    #[test]
    fn the_same_answer_gives_the_same_status() {
        let other = json!({"type": "Other", "status": "True", "reason": "R", "lastTransitionTime": Time(at(0))});
        let mut cluster = cluster(0, json!({"conditions": [other]}));
        let first = completed(&cluster, 1).status;
        cluster.set_status("a", json!(first));
        assert_eq!(completed(&cluster, 2).status, first);

        cluster.put_pod("a", 0, false, false);
        let closed = completed(&cluster, 3).status;
        let condition = json!({"type": "DisruptionAllowed", "status": "False", "reason": "InsufficientPods",
            "message": "", "observedGeneration": 0, "lastTransitionTime": Time(at(3))});
        assert_eq!(
            (&closed.conditions[0], json!(closed.conditions[1])),
            (&first.conditions[0], condition)
        );
    }
}
