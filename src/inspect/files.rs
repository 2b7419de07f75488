//! Reads an inventory from manifests, with no cluster.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, stdin},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::{inventory::Inventory, source::Source};
use crate::{
    cli::flags::Flags,
    domain::{coverage::Workload, sync_failure::NoScale},
    model::{DaemonSet, Limit, OwnerReference, Pdb, Pod, Resource},
};

const MOST_BYTES: u64 = 64 << 20;

/// `namespace` is for the objects that name none.
pub fn read(paths: &[PathBuf], namespace: &str, supposed: Flags) -> Result<Inventory> {
    let mut inventory = Inventory::new(Source::Files(supposed));
    inventory.pdbs = Some(Vec::new());
    inventory.daemonsets = Some(BTreeMap::new());
    inventory.pods = Some(BTreeMap::new());
    for path in paths {
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        let add_all = |bytes: Vec<u8>| add_documents(&mut inventory, &bytes, namespace);
        bytes_of(path).and_then(add_all).with_context(|| format!("cannot use {name}"))?;
    }
    let pods = inventory.pods.take().into_iter().flat_map(BTreeMap::into_values).flatten().collect();
    inventory.set_pods(pods);
    Ok(inventory)
}

fn bytes_of(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == "-" { Box::new(stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than {} MiB", MOST_BYTES >> 20);
    Ok(bytes)
}

fn add_documents(inventory: &mut Inventory, mut bytes: &[u8], namespace: &str) -> Result<()> {
    let options = serde_saphyr::options! {
        // Charts repeat labels, and kubectl takes the last.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        // A snippet could quote a Secret.
        with_snippet: false,
        budget: serde_saphyr::budget! { max_nodes: 5_000_000, max_events: 10_000_000, max_depth: 100 },
    };
    let mut documents = 0;
    for document in serde_saphyr::read_with_options::<_, Value>(&mut bytes, options) {
        let mut document = document.map_err(|error| anyhow!("it is not valid YAML or JSON: {error}"))?;
        documents += 1;
        drop_nulls(&mut document);
        add(inventory, &document, None, namespace).with_context(|| format!("document {documents}"))?;
    }
    // A failed `helm template` at the start of a pipe must not pass.
    ensure!(documents > 0, "it has no object");
    Ok(())
}

/// Templates leave keys without a value, which Kubernetes reads as absent.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The items of a typed list take their kind from `list`.
fn add(inventory: &mut Inventory, object: &Value, list: Option<&Value>, namespace: &str) -> Result<()> {
    let field = |name| object.get(name).or_else(|| list?.get(name)).and_then(Value::as_str);
    let (Some(api_version), Some(kind)) = (field("apiVersion"), field("kind")) else {
        bail!("it is no Kubernetes object, since it lacks apiVersion or kind");
    };
    let kind = if object.get("kind").is_some() { kind } else { kind.trim_end_matches("List") };
    if let Some(items) = object.get("items").and_then(Value::as_array).filter(|_| kind.ends_with("List")) {
        return items.iter().try_for_each(|item| add(inventory, item, Some(object), namespace));
    }
    let text = |path| object.pointer(path).and_then(Value::as_str).filter(|text| !text.is_empty());
    let name = text("/metadata/name").or(text("/metadata/generateName")).unwrap_or_default();
    let namespace = text("/metadata/namespace").unwrap_or(namespace);
    let uid = format!("{kind}/{namespace}/{name}");
    let invalid = || format!("{kind} {name} is not valid");
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    // A misspelled kind would pass as "no PDB selects a DaemonSet".
    let letters = |text: &str| text.chars().filter(char::is_ascii_alphabetic).collect::<String>().to_ascii_lowercase();
    if let Some(known) = [Resource::DAEMONSETS, Resource::PDBS]
        .iter()
        .find(|it| it.group() == group && letters(it.kind) == letters(kind))
    {
        ensure!(kind == known.kind, "its kind is {kind:?}, which is spelled {}", known.kind);
        ensure!(!name.is_empty(), "a {kind} has no name");
    }
    let (template, replicas) = match (group, kind) {
        ("policy", "PodDisruptionBudget") => {
            let mut pdb = pdb(object).with_context(invalid)?;
            pdb.metadata.namespace = namespace.into();
            let pdbs = inventory.pdbs.get_or_insert_default();
            pdbs.retain(|earlier| earlier.metadata.name != name || earlier.metadata.namespace != namespace);
            pdbs.push(pdb);
            return Ok(());
        }
        ("apps", "DaemonSet") => {
            let mut daemonset: DaemonSet = decode(object).with_context(invalid)?;
            daemonset.metadata.namespace = namespace.into();
            daemonset.metadata.uid.clone_from(&uid);
            inventory.daemonsets.get_or_insert_default().insert(uid.clone(), daemonset);
            ("/spec/template", Ok(0))
        }
        ("apps", "Deployment" | "StatefulSet" | "ReplicaSet") => ("/spec/template", Ok(0)),
        ("batch", "Job") => ("/spec/template", Err(NoScale::NoSubresource("jobs.batch".into()))),
        ("batch", "CronJob") => ("/spec/jobTemplate/spec/template", Err(NoScale::NoSubresource("jobs.batch".into()))),
        _ => return Ok(()),
    };
    let mut pod: Pod = decode(object.pointer(template).context("it has no pod template").with_context(invalid)?)
        .with_context(invalid)?;
    let reference = OwnerReference {
        api_version: api_version.into(),
        kind: kind.into(),
        name: name.into(),
        uid: uid.clone(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    pod.metadata.name = name.into();
    pod.metadata.namespace = namespace.into();
    pod.metadata.owner_references = vec![reference.clone()];
    inventory.pods.get_or_insert_default().entry(namespace.into()).or_default().push(pod);
    inventory.workloads.insert(uid, Workload { reference, replicas });
    Ok(())
}

/// Refuses what kube-apiserver would refuse in its limit.
fn pdb(object: &Value) -> Result<Pdb> {
    let sets = |field| object.pointer(field).is_some();
    ensure!(
        !(sets("/spec/minAvailable") && sets("/spec/maxUnavailable")),
        "it sets both minAvailable and maxUnavailable"
    );
    let pdb: Pdb = decode(object)?;
    if let Some(limit @ (Limit::MaxUnavailable(amount) | Limit::MinAvailable(amount))) = &pdb.limit() {
        let is_valid = match amount {
            IntOrString::Int(count) => *count >= 0,
            IntOrString::String(text) => {
                text.strip_suffix('%').and_then(|it| it.parse::<u8>().ok()).is_some_and(|it| it <= 100)
            }
        };
        ensure!(is_valid, "{limit} is neither an unquoted count nor a percentage up to 100%");
    }
    Ok(pdb)
}

fn decode<T: DeserializeOwned>(object: &Value) -> Result<T> {
    Ok(T::deserialize(object)?)
}
