//! Since when each guarded PDB has held drains or a rollout with no progress. An alert reads that.

use k8s_openapi::jiff::Timestamp;

use crate::{
    collections::{HashMap, HashSet},
    names,
    pdb::{coverage::Coverage, reservations::Reservations},
};

/// By the PDB's uid. It has only those that hold something now.
#[derive(Default)]
pub struct Progress(HashMap<String, (Stand, Timestamp)>);

/// It changes when one of the PDB's nodes goes or is back, and when a rollout replaces a pod.
#[derive(PartialEq)]
struct Stand {
    reserved_nodes: usize,
    last_reserved: Option<Timestamp>,
    updated_pods: i64,
}

impl Progress {
    /// Returns the namespace and name of each PDB that holds something, with the time of its last progress.
    pub fn observe<'a>(
        &mut self,
        guarded: &[Coverage<'a>],
        stored: &Reservations,
        now: Timestamp,
    ) -> Vec<(&'a str, &'a str, i64)> {
        let refusing = HashSet::from_iter(stored.waits.values().map(|wait| &wait.pdb));
        let (mut earlier, mut holding) = (std::mem::take(&mut self.0), Vec::new());
        for coverage in guarded {
            let pdb = &coverage.pdb.metadata;
            let mut conditions = coverage
                .known_daemonsets()
                .filter_map(|daemonset| daemonset.condition(names::ROLLOUT_CONDITION));
            if refusing.contains(&pdb.key())
                || conditions.any(|waiting| {
                    waiting.is_true() && waiting.message.contains(&format!(" {}. ", pdb.key()))
                })
            {
                let stand = Stand::of(coverage, stored);
                let since = earlier
                    .remove(&pdb.uid)
                    .filter(|(then, _)| *then == stand)
                    .map_or(now, |(_, since)| since);
                self.0.insert(pdb.uid.clone(), (stand, since));
                holding.push((pdb.namespace.as_str(), pdb.name.as_str(), since.as_second()));
            }
        }
        holding
    }
}

impl Stand {
    fn of(coverage: &Coverage, stored: &Reservations) -> Self {
        let keys = Vec::from_iter(
            coverage
                .known_daemonsets()
                .map(|daemonset| daemonset.metadata.key()),
        );
        let reserved = stored.nodes.values().filter(|reservation| {
            keys.iter()
                .any(|key| reservation.node.sizes.contains_key(key))
        });
        Self {
            reserved_nodes: reserved.clone().count(),
            last_reserved: reserved.map(|reservation| reservation.since).max(),
            updated_pods: coverage
                .known_daemonsets()
                .filter(|daemonset| daemonset.is_rolling())
                .map(|daemonset| i64::from(daemonset.status.updated_number_scheduled))
                .sum(),
        }
    }
}

#[test]
fn its_time_moves_only_with_progress_and_it_names_a_pdb_only_while_something_waits() {
    use serde_json::json;

    let (mut cluster, mut progress) = (
        crate::cache::fixture::Fixture::guarded(3, None),
        Progress::default(),
    );
    let mut since_at = |second, cluster: &crate::cache::fixture::Fixture, has_wait: bool| {
        let snapshot = cluster.snapshot();
        let mut stored = crate::pdb::coverage::Cluster::reservations(&snapshot).clone();
        let wait = json!({"since": Timestamp::MIN, "askedAt": Timestamp::MIN, "pdb": "n/a", "isForTurn": false});
        stored
            .waits
            .extend(has_wait.then(|| ("node-2".into(), serde_json::from_value(wait).unwrap())));
        let holding = progress.observe(
            &snapshot.guarded(),
            &stored,
            Timestamp::from_second(second).unwrap(),
        );
        holding.first().map(|(.., since)| *since)
    };
    cluster.reserve(&["node-0"]);
    assert_eq!(
        [
            since_at(1, &cluster, false),
            since_at(2, &cluster, true),
            since_at(3, &cluster, true)
        ],
        [None, Some(2), Some(2)]
    );
    cluster.reserve(&["node-1"]);
    assert_eq!(
        [since_at(4, &cluster, true), since_at(5, &cluster, false)],
        [Some(4), None]
    );

    let waiting = json!({"type": names::ROLLOUT_CONDITION, "status": "True", "message": "The rollout must wait for PodDisruptionBudget n/a. No room."});
    let metadata = json!({"annotations": {names::GUARD_ANNOTATION: "true"}});
    cluster.put_custom_daemonset(
        "a",
        json!({"metadata": metadata, "status": {"conditions": [waiting]}}),
    );
    assert_eq!(
        [since_at(6, &cluster, false), since_at(7, &cluster, false)],
        [Some(6); 2]
    );
}
