//! Sees whether our webhooks work, by dry runs that they answer. Being registered proves nothing.

use http::StatusCode;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::core::params::Patch;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{analysis::PdbAnalysis, inventory::Inventory, observed::Health};
use crate::{
    k8s::{
        client::Client,
        objects::{DISRUPTION_ALLOWED, Pdb, Resource},
    },
    names,
    pdb::sync_failure::{PROBE, PROBE_ANSWER, PROBE_STALE},
};

/// A webhook's health, and why it is broken.
type Seen = (Health, Option<String>);

const UNKNOWN: Seen = (Health::Unknown, None);

fn broken(cause: &str) -> Seen {
    (Health::Broken, Some(cause.into()))
}

pub async fn webhooks(client: &Client, inventory: &mut Inventory) {
    let client = client.dry_run();
    let observed = inventory.observed();
    let unless_down = |seen: Seen| {
        if seen.0 == Health::Unknown && observed.is_down {
            broken("no replica is ready")
        } else {
            seen
        }
    };
    let is_registered = |health| health == Health::Healthy;

    let fallback = if is_registered(observed.fallback_webhook) {
        Some(unless_down(fallback(&client, inventory).await))
    } else {
        None
    };
    let eviction = if is_registered(observed.eviction_webhook) {
        Some(unless_down(eviction(&client, inventory).await))
    } else {
        None
    };
    let guard = match &observed.namespace {
        Some(namespace) if is_registered(observed.guard_webhook) => {
            Some(unless_down(guard(&client, namespace).await))
        }
        _ => None,
    };

    let Some(observed) = inventory.source.observed_mut() else {
        return;
    };
    if let Some(seen) = eviction {
        (observed.eviction_webhook, observed.eviction_cause) = seen;
    }
    if let Some(seen) = fallback {
        (observed.fallback_webhook, observed.webhook_cause) = seen;
    }
    if let Some(seen) = guard {
        (observed.guard_webhook, observed.guard_cause) = seen;
    }
}

/// The namespace and name of a PDB that is served, or else of our own.
fn target(inventory: &Inventory) -> Option<(&str, &str)> {
    let install = inventory.source.installed()?;
    let mut analyses = PdbAnalysis::all(inventory, |_| true);
    if let Some(served) =
        analyses.find(|analysis| analysis.ask(&install, |coverage| coverage.is_served()))
    {
        return Some((&served.pdb.metadata.namespace, &served.pdb.metadata.name));
    }
    let own = inventory.observed().namespace.as_deref()?;
    install.scope.contains(own).then_some((own, names::APP))
}

async fn eviction(client: &Client, inventory: &Inventory) -> Seen {
    let Some((namespace, name)) = target(inventory) else {
        return UNKNOWN;
    };
    let patch = json!({"metadata": {"annotations": {names::PROBE_ANNOTATION: "true"}}});
    let Err(error) = client
        .patch_status::<Pdb>(namespace, name, &Patch::Merge(patch.clone()))
        .await
    else {
        return broken("kube-apiserver did not call it in a dry run");
    };
    match error.to_string() {
        answer if !answer.contains(names::EVICTION_WEBHOOK) => UNKNOWN,
        answer if answer.ends_with(PROBE_ANSWER) => (Health::Healthy, None),
        answer if answer.ends_with(PROBE_STALE) => broken("the server's cache is stale"),
        answer => broken(&answer),
    }
}

/// Sends a failed status.
async fn fallback(client: &Client, inventory: &Inventory) -> Seen {
    let Some((namespace, name)) = target(inventory) else {
        return UNKNOWN;
    };
    let condition = json!({
        "type": DISRUPTION_ALLOWED, "status": "False", "reason": "SyncFailed", "message": PROBE,
        "lastTransitionTime": Time(Timestamp::now()),
    });
    let patch = json!({"status": {"disruptionsAllowed": 0, "conditions": [condition]}});
    for _ in 0..2 {
        let Ok(answer) = client
            .patch_status::<Pdb>(namespace, name, &Patch::Merge(patch.clone()))
            .await
        else {
            return UNKNOWN;
        };
        match answer.status.sync_failure() {
            Some(PROBE) => {}
            Some(PROBE_STALE) => return broken("the server's cache is stale"),
            _ => return (Health::Healthy, None),
        }
    }
    broken("kube-apiserver got no answer from it in a dry run")
}

/// The guard admits the eviction of a guard pod that does not exist, and kube-apiserver then finds no such pod.
async fn guard(client: &Client, namespace: &str) -> Seen {
    let name = format!("{}-of-no-node", names::GUARD);
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    match client
        .create_subresource::<IgnoredAny>(Resource::PODS, namespace, &name, "eviction", &eviction)
        .await
    {
        Err(error) if error.is(StatusCode::NOT_FOUND) => (Health::Healthy, None),
        Err(error) if error.to_string().contains(names::GUARD_WEBHOOK) => {
            broken(&error.to_string())
        }
        _ => UNKNOWN,
    }
}
