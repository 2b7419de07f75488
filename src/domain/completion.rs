//! The whole status that the disruption controller would have written, had it found every scale.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use super::{
    coverage::Coverage,
    pdb_status::{DELETION_TIMEOUT, Numbers},
};
use crate::{
    model::{DISRUPTION_ALLOWED, Pdb, PdbStatus},
    timings::CONTROLLER_LAG,
};

pub struct Completion {
    pub status: PdbStatus,
    /// When the same inputs will give another status, because an eviction expires.
    pub recheck: Option<Timestamp>,
}

pub fn complete(coverage: &Coverage, expected_pods: i64, now: Timestamp) -> Completion {
    let pdb = coverage.pdb;
    let health = coverage.health(now);
    let mut expiries = Vec::from_iter(health.evicted.values().filter_map(|at| at.checked_add(DELETION_TIMEOUT).ok()));

    // With a linked pod, the disruption controller can succeed by itself. If an entry of `disruptedPods` went before
    // its own watch showed the pod gone, it would allow one eviction too many. So entries linger, at no cost.
    let mut disrupted_pods = pdb.status.disrupted_pods.clone();
    disrupted_pods.retain(|name, Time(at)| {
        let lingers_until = at.checked_add(CONTROLLER_LAG).ok().filter(|end| *end > now && coverage.has_linked_pods());
        expiries.extend(lingers_until);
        lingers_until.is_some() || health.evicted.get(name.as_str()) == Some(at)
    });

    let numbers = Numbers::compute(pdb.limit().as_ref(), expected_pods, health.healthy);
    let status = PdbStatus {
        observed_generation: pdb.metadata.generation,
        expected_pods: numbers.expected_pods,
        current_healthy: numbers.current_healthy,
        desired_healthy: numbers.desired_healthy,
        disruptions_allowed: numbers.disruptions_allowed,
        disrupted_pods,
        conditions: conditions(pdb, numbers.disruptions_allowed > 0, now),
    };
    Completion { status, recheck: expiries.into_iter().min() }
}

/// An unchanged answer must keep its time, or each write would cause another sync.
fn conditions(pdb: &Pdb, is_allowed: bool, now: Timestamp) -> Vec<Condition> {
    let mut new = Condition {
        type_: DISRUPTION_ALLOWED.into(),
        status: if is_allowed { "True" } else { "False" }.into(),
        reason: if is_allowed { "SufficientPods" } else { "InsufficientPods" }.into(),
        message: String::new(),
        observed_generation: Some(pdb.metadata.generation),
        last_transition_time: Time(now),
    };
    let mut conditions = pdb.status.conditions.clone();
    match conditions.iter_mut().find(|old| old.type_ == DISRUPTION_ALLOWED) {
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
    use crate::{domain::rules::Rules, state::fixture::Fixture};

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_000_000_000 + second).unwrap()
    }

    fn completed(cluster: &Fixture, second: i64) -> Completion {
        let snapshot = cluster.snapshot();
        complete(&snapshot.coverage(snapshot.pdbs().get("n", "a").unwrap()).unwrap(), 3, at(second))
    }

    fn cluster(linked: usize, status: Value) -> Fixture {
        let mut cluster = Fixture::new(Rules::default());
        cluster.add("a", 3, linked);
        cluster.set_status("a", status);
        cluster
    }

    #[test]
    fn an_entry_lasts_until_its_pod_goes_or_two_minutes_pass() {
        let outcome = |linked, second| {
            let cluster = cluster(linked, json!({"disruptedPods": {"a-0": Time(at(0)), "gone": Time(at(0))}}));
            let Completion { status, recheck } = completed(&cluster, second);
            (status.current_healthy, status.disrupted_pods.into_keys().collect::<Vec<_>>().join(" "), recheck)
        };
        assert_eq!(outcome(0, 1), (2, "a-0".into(), Some(at(120))));
        assert_eq!(outcome(3, 1), (2, "a-0 gone".into(), Some(at(5))));
        assert_eq!(outcome(3, 119), (2, "a-0".into(), Some(at(120))));
        assert_eq!(outcome(0, 120), (3, String::new(), None));
    }

    #[test]
    fn a_remembered_eviction_counts_without_an_entry() {
        let mut cluster = cluster(0, json!({"disruptedPods": {"a-0": Time(at(0))}}));
        cluster.set_status("a", json!({}));
        assert_eq!([1, 120].map(|second| completed(&cluster, second).status.disruptions_allowed), [0, 1]);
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
        assert_eq!((&closed.conditions[0], json!(closed.conditions[1])), (&first.conditions[0], condition));
    }
}
