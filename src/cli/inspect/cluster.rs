//! Reads an inventory from a cluster. What the caller may not read is noted, and the rest goes on.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use http::StatusCode;
use k8s_openapi::{
    api::{
        autoscaling::v1::Scale,
        core::v1::{Event, Namespace},
    },
    jiff::Timestamp,
};

use super::{
    analysis::{PdbAnalysis, State},
    inventory::{GuardObjects, Inventory, daemonset_of, is_linked},
    observed::{Health, Observed},
    probe,
    source::Source,
    unseen::Unseen,
};
use crate::{
    cache::{guard_pods::GuardPods, scales},
    collections::HashMap,
    k8s::{
        client::{
            ApiError, Client, Query,
            permissions::{Permission, missing},
            watcher,
        },
        objects::{
            ConfigMap, DaemonSet, Kind, Meta, Node, ObjectRef, OwnerReference, Pdb, Pod, Resource,
        },
    },
    link::writes::OwnerPatch,
    names,
    pdb::{owner_references, reservations::Reservations},
    server::flags::Flags,
};

impl Kind for Namespace {
    const RESOURCE: Resource = Resource::NAMESPACES;
}

impl Kind for Event {
    const RESOURCE: Resource = Resource::EVENTS;
}

/// A list in a namespace that does not exist is merely empty. A caller who may not ask gets the benefit of the doubt.
pub async fn ensure_namespace_exists(client: &Client, namespace: Option<&str>) -> Result<()> {
    if let Some(name) = namespace {
        let is_absent = matches!(client.get::<Namespace>(None, name).await, Ok(None));
        ensure!(
            !is_absent,
            "there is no namespace {name}; see kubectl get namespaces"
        );
    }
    Ok(())
}

/// Reads the objects of each namespace, where `None` stands for all. [`read_details`] follows.
pub async fn read(client: &Client, namespaces: &[Option<&str>], supposed: Flags) -> Inventory {
    let mut inventory = read_objects(client, namespaces, supposed).await;
    probe::webhooks(client, &mut inventory).await;
    inventory
}

/// The same, without trying the webhooks.
pub async fn read_objects(
    client: &Client,
    namespaces: &[Option<&str>],
    supposed: Flags,
) -> Inventory {
    let mut unseen = Unseen::default();
    let observed = Observed::read(client, &mut unseen).await;
    let mut inventory = Inventory::new(Source::of_cluster(observed, supposed));
    inventory.unseen = unseen;

    let unseen = &mut inventory.unseen;
    inventory.pdbs = unseen.needed("budgets", list::<Pdb>(client, namespaces, |_| true).await);
    let daemonsets = unseen.needed(
        "DaemonSets",
        list::<DaemonSet>(client, namespaces, |_| true).await,
    );
    inventory.daemonsets = daemonsets.map(|all| {
        all.into_iter()
            .map(|daemonset| (daemonset.metadata.uid.clone(), daemonset))
            .collect()
    });
    let pods = list(client, namespaces, |pod| {
        daemonset_of(pod).is_some() || !inventory.pdbs_of(pod).is_empty()
    })
    .await;
    if let Some(pods) = inventory.unseen.needed("pods", pods) {
        inventory.set_pods(pods);
    }
    let nodes = inventory
        .unseen
        .optional("nodes", list::<Node>(client, &[None], |_| true).await);
    inventory.nodes = nodes.map(|all| {
        all.into_iter()
            .map(|node| (node.metadata.name.clone(), node.into()))
            .collect()
    });
    if inventory
        .source
        .installed()
        .is_some_and(|install| install.guard_drains)
        && let Some(namespace) = &inventory.observed().namespace
    {
        let objects = read_guard(client, namespace).await;
        inventory.guard = inventory
            .unseen
            .optional("the guard pods and reservations", objects);
    }
    inventory.now = Timestamp::now();
    inventory
}

async fn read_guard(client: &Client, namespace: &str) -> Result<GuardObjects, ApiError> {
    let reservations = match client
        .get::<ConfigMap>(Some(namespace), names::GUARD)
        .await?
    {
        Some(stored) => Reservations::read(&stored),
        None => Err(format!(
            "the ConfigMap {namespace}/{} is missing",
            names::GUARD
        )),
    };
    let mut pods = GuardPods::default();
    let note = |pod| {
        pods.apply(&watcher::Event::Apply(pod), namespace, Timestamp::now());
    };
    client
        .for_each(&Query::within(Some(namespace)), note)
        .await?;

    let query = Query::within(Some("default")).fields("reason=GuardPodFailed");
    let mut events = client
        .list::<Event>(&query, |_| true)
        .await
        .unwrap_or_default();
    events.sort_by_key(|event| event.last_timestamp.clone());
    let failure = |event: Event| {
        Some((
            event.involved_object.name?,
            event.message?.split_once(": ")?.1.to_owned(),
        ))
    };
    Ok(GuardObjects {
        reservations,
        pods,
        failures: events.into_iter().filter_map(failure).collect(),
    })
}

async fn list<T: Kind>(
    client: &Client,
    namespaces: &[Option<&str>],
    keep: impl Fn(&T) -> bool,
) -> Result<Vec<T>, ApiError> {
    let mut all = Vec::new();
    for namespace in namespaces {
        all.extend(client.list(&Query::within(*namespace), &keep).await?);
    }
    Ok(all)
}

/// Reads the scales of the other workloads under the chosen PDBs.
pub async fn read_scales(
    client: &Client,
    inventory: &mut Inventory,
    is_chosen: impl Fn(&Pdb) -> bool,
) {
    let mut controllers = BTreeMap::<String, BTreeMap<String, OwnerReference>>::new();
    for analysis in PdbAnalysis::all(inventory, is_chosen) {
        let others = analysis
            .pods
            .iter()
            .filter(|pod| daemonset_of(pod).is_none() && analysis.pdb.needs_scale());
        for controller in
            others.filter_map(|pod| owner_references::controller(&pod.metadata.owner_references))
        {
            let neighbours = controllers
                .entry(analysis.pdb.metadata.namespace.clone())
                .or_default();
            neighbours.insert(controller.uid.clone(), controller.clone());
        }
    }
    for (namespace, controllers) in controllers {
        for controller in controllers.into_values() {
            let what = format!(
                "the scale of {} {namespace}/{}",
                controller.kind, controller.name
            );
            let read = scales::read(client, &namespace, vec![controller]).await;
            inventory
                .workloads
                .extend(inventory.unseen.needed(&what, read).unwrap_or_default());
        }
    }
}

/// Reads what only the chosen PDBs need: scales, and why pods are missing.
pub async fn read_details(
    client: &Client,
    inventory: &mut Inventory,
    is_chosen: impl Fn(&Pdb) -> bool,
) {
    read_scales(client, inventory, &is_chosen).await;
    let mut daemonsets = BTreeMap::new();
    for analysis in PdbAnalysis::all(inventory, &is_chosen) {
        for daemonset in &analysis.daemonsets {
            let status = &daemonset.status;
            let lacks_pods = status.current_number_scheduled < status.desired_number_scheduled;
            daemonsets.insert(
                daemonset.metadata.uid.clone(),
                (ObjectRef::from(&daemonset.metadata), lacks_pods),
            );
        }
    }
    for (daemonset, lacks_pods) in daemonsets.into_values() {
        read_served_scale(client, inventory, &daemonset).await;
        if lacks_pods {
            let what = format!(
                "the Events of DaemonSet {}/{}",
                daemonset.namespace, daemonset.name
            );
            let message = inventory
                .unseen
                .optional(&what, last_event(client, &daemonset, "FailedCreate").await)
                .flatten();
            inventory
                .failed_creates
                .extend(message.map(|message| (daemonset.uid, message)));
        }
    }

    let wrong = PdbAnalysis::all(inventory, is_chosen)
        .filter(|analysis| analysis.is_served && analysis.state() != State::Synced);
    for pdb in Vec::from_iter(wrong.map(|analysis| ObjectRef::from(&analysis.pdb.metadata))) {
        let what = format!("the Events of PDB {}/{}", pdb.namespace, pdb.name);
        let message = inventory
            .unseen
            .optional(&what, last_event(client, &pdb, "NudgeRefused").await)
            .flatten();
        inventory
            .nudge_refusals
            .extend(message.map(|message| (pdb.uid, message)));
    }
}

/// Only a real read shows that the API works.
pub async fn read_served_scale(client: &Client, inventory: &mut Inventory, daemonset: &ObjectRef) {
    if inventory.observed().api_service != Health::Healthy {
        return;
    }
    let ObjectRef {
        namespace, name, ..
    } = daemonset;
    let path = Resource::path(
        names::API_VERSION,
        Some(namespace),
        &[names::RESOURCE, name, "scale"],
    );
    match client.read::<Scale>(&path).await {
        Err(error) if error.code.is_none_or(|code| code.is_server_error()) => {
            if let Some(observed) = inventory.source.observed_mut() {
                observed.note_failure(&error);
            }
        }
        Err(error) if error.is(StatusCode::NOT_FOUND) => {}
        outcome => {
            inventory
                .unseen
                .optional(&format!("the Scale of {namespace}/{name}"), outcome);
        }
    }
}

async fn last_event(
    client: &Client,
    about: &ObjectRef,
    reason: &str,
) -> Result<Option<String>, ApiError> {
    let query = Query::within(Some(&about.namespace))
        .fields(&format!("involvedObject.uid={},reason={reason}", about.uid));
    let events = client.list::<Event>(&query, |_| true).await?;
    Ok(events
        .into_iter()
        .max_by_key(|event| event.last_timestamp.clone())
        .and_then(|event| event.message))
}

/// Tries the link on one pod of each DaemonSet that has or would get it, and the unlink on one that has it.
pub async fn dry_run_links(
    client: &Client,
    inventory: &mut Inventory,
    is_chosen: impl Fn(&Pdb) -> bool,
) {
    let install = &inventory.install;
    let mut samples = HashMap::<String, &Pod>::default();
    let mut linked_samples = HashMap::<String, &Pod>::default();
    for pod in PdbAnalysis::all(inventory, is_chosen).flat_map(|analysis| analysis.pods) {
        let Some(owner) = daemonset_of(pod) else {
            continue;
        };
        if pod.is_terminating() {
            continue;
        }
        if is_linked(pod) {
            linked_samples.insert(owner.uid.clone(), pod);
        }
        if inventory.should_be_linked(install, pod) {
            // A pod that is still unlinked is the likelier to be refused.
            let sample = samples.entry(owner.uid.clone()).or_insert(pod);
            if is_linked(sample) {
                *sample = pod;
            }
        }
    }
    let refusals = async |samples: HashMap<String, &Pod>, patch| {
        let mut refusals = HashMap::default();
        for (daemonset, pod) in samples {
            refusals.extend(
                dry_run(client, &pod.metadata, patch)
                    .await
                    .map(|refusal| (daemonset, refusal)),
            );
        }
        refusals
    };
    (inventory.link_refusals, inventory.unlink_refusals) = (
        refusals(samples, OwnerPatch::linking).await,
        refusals(linked_samples, OwnerPatch::unlinking).await,
    );
}

/// What admission says against a dry run of the patch, if the caller may patch the pod at all.
pub async fn dry_run(
    client: &Client,
    pod: &Meta,
    patch: fn(&Meta) -> OwnerPatch,
) -> Option<String> {
    let permission = Permission::to(&["patch"], Resource::PODS)
        .within(&pod.namespace)
        .named(&pod.name);
    if !missing(client, &[permission])
        .await
        .is_ok_and(|missing| missing.is_empty())
    {
        return None;
    }
    let refusal = patch(pod).send(&client.dry_run()).await.err()?;
    refusal
        .code
        .is_some_and(|code| code != StatusCode::TOO_MANY_REQUESTS)
        .then(|| refusal.to_string())
}
