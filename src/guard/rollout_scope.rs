//! Lists the guarded DaemonSets in the rollout's webhook. That fails closed, so it must be called for no other.
//!
//! The manifests leave out its rules, and so a server that has never run holds nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kube::core::params::Patch;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::warn;

use crate::{
    cache::{Revisions, Snapshot},
    k8s::{
        client::{ApiError, Client},
        objects::{Meta, Partial, ValidatingWebhooks},
    },
    names,
    pdb::{coverage::Cluster, missing},
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
};

const CONDITION: &str = "a-guarded-daemonset";
/// Our admission policy pins this, and the form of the list after it.
const BEFORE_THE_LIST: &str = "oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet' && \
    [request.namespace, request.namespace + '/' + owner.name].exists(key, key in ";
/// An expression holds 100,000 characters.
const MOST_BYTES: usize = 90_000;
const POLICY: Policy = Policy {
    first_wait: Duration::from_millis(200),
    growth: 2.0,
    longest_wait: Duration::from_secs(10),
    in_flight: 1,
    in_flight_per_namespace: 1,
};

pub struct RolloutScope(Scheduler<()>);

impl Default for RolloutScope {
    fn default() -> Self {
        Self(Scheduler::new(POLICY))
    }
}

impl Planner for RolloutScope {
    /// A patch.
    type Job = Value;
    type Done = ();

    const TICK: Duration = Duration::from_millis(200);

    fn revision(revisions: Revisions) -> u64 {
        revisions.guard + revisions.links
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Value> {
        let mut round = Round::default();
        let Some(configuration) = snapshot
            .guard_webhooks()
            .filter(|_| snapshot.has_reservations())
        else {
            return round;
        };
        let guarded = snapshot.guarded();
        let daemonsets = guarded
            .iter()
            .flat_map(|coverage| coverage.known_daemonsets());
        let daemonsets =
            daemonsets.map(|daemonset| (&*daemonset.metadata.namespace, &*daemonset.metadata.name));
        let keys = keys(daemonsets.chain(missing::daemonsets(snapshot.reservations())));
        if listed(configuration).is_none_or(|listed| listed == Some(keys.clone())) {
            self.0.forget(&());
            return round;
        }
        match self.0.turn_of(&(), now) {
            Turn::Now => {
                self.0.start((), "");
                round.jobs.push(patch(&configuration.metadata, &keys));
            }
            later => round.wait_for(later),
        }
        round
    }

    async fn send(client: &Client, patch: &Value) -> Result<(), ApiError> {
        let patch = Patch::Strategic(patch.clone());
        client
            .patch::<Partial<ValidatingWebhooks>>(None, names::GUARD, &patch)
            .await
            .map(drop)
    }

    fn record(&mut self, _: Value, result: Result<(), ApiError>, now: Instant) -> Option<Event> {
        if let Err(error) = &result {
            warn!(%error, "cannot list the guarded DaemonSets in the rollout's webhook");
        }
        self.0.finish(
            &(),
            if result.is_ok() {
                Outcome::Success
            } else {
                Outcome::Failure
            },
            None,
            now,
        );
        None
    }
}

/// Whether kube-apiserver asks before it lets this DaemonSet's controller delete a pod.
pub fn holds(configuration: &ValidatingWebhooks, daemonset: &Meta) -> bool {
    let is_in = |keys: BTreeSet<String>| {
        keys.contains(&daemonset.key()) || keys.contains(&daemonset.namespace)
    };
    listed(configuration).is_some_and(|keys| keys.is_none_or(is_in))
}

/// `None` if there is no such webhook, and `Some(None)` if it is called for every DaemonSet.
fn listed(configuration: &ValidatingWebhooks) -> Option<Option<BTreeSet<String>>> {
    let webhook = configuration
        .webhooks
        .iter()
        .find(|webhook| webhook.name == names::ROLLOUT_WEBHOOK)?;
    if webhook.rules.is_none() {
        return Some(Some(BTreeSet::new()));
    }
    let condition = webhook
        .match_conditions
        .iter()
        .find(|condition| condition.name == CONDITION);
    let list = condition.and_then(|condition| {
        condition
            .expression
            .strip_prefix(BEFORE_THE_LIST)?
            .strip_suffix("))")
    });
    Some(list.and_then(|list| serde_json::from_str(list).ok()))
}

/// Each is "namespace/name". Where those are too many, a namespace stands for all its DaemonSets, so that one tenant
/// cannot crowd out another.
fn keys<'a>(daemonsets: impl Iterator<Item = (&'a str, &'a str)>) -> BTreeSet<String> {
    let mut by_namespace = BTreeMap::<_, BTreeSet<_>>::new();
    for (namespace, name) in daemonsets {
        by_namespace
            .entry(namespace)
            .or_default()
            .insert(format!("{namespace}/{name}"));
    }
    let bytes = |keys: &BTreeSet<String>| keys.iter().map(|key| key.len() + 3).sum::<usize>();
    let mut total: usize = by_namespace.values().map(bytes).sum();
    let mut largest_first = Vec::from_iter(by_namespace);
    largest_first.sort_by_cached_key(|(_, keys)| std::cmp::Reverse(bytes(keys)));
    for (namespace, keys) in &mut largest_first {
        if total > MOST_BYTES {
            total -= bytes(keys);
            *keys = [namespace.to_string()].into();
            total += bytes(keys);
        }
    }
    largest_first
        .into_iter()
        .flat_map(|(_, keys)| keys)
        .collect()
}

fn patch(configuration: &Meta, keys: &BTreeSet<String>) -> Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["DELETE"], "scope": "Namespaced"});
    let condition =
        json!({"name": CONDITION, "expression": format!("{BEFORE_THE_LIST}{}))", json!(keys))});
    json!({
        "metadata": {"resourceVersion": configuration.resource_version},
        "webhooks": [{"name": names::ROLLOUT_WEBHOOK, "rules": (!keys.is_empty()).then_some([rule]), "matchConditions": [condition]}],
    })
}

#[test]
fn a_tenant_with_too_many_daemonsets_is_listed_whole_and_no_other_is() {
    let names = Vec::from_iter((0..500).map(|at| format!("{at:0200}")));
    let keys = keys(
        names
            .iter()
            .map(|name| ("large", name.as_str()))
            .chain([("small", "a")]),
    );
    let configuration = serde_json::from_value(patch(&Meta::default(), &keys)).unwrap();
    let is_held = |(namespace, name): (&str, &str)| {
        holds(
            &configuration,
            &Meta {
                namespace: namespace.into(),
                name: name.into(),
                ..Meta::default()
            },
        )
    };
    assert_eq!(
        [("large", "any"), ("small", "a"), ("small", "b")].map(is_held),
        [true, true, false]
    );
}
