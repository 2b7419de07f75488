//! Reads an inventory from manifests, with no cluster.

mod documents;
mod validation;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{inventory::Inventory, source::Source};
use crate::{
    k8s::objects::{DaemonSet, OwnerReference, Pdb, Pod, Resource},
    pdb::{
        coverage::{Workload, Workloads},
        sync_failure::NoScale,
    },
    server::flags::Flags,
};

const USE_KUSTOMIZE: &str = "it is a kustomization, and no manifest; run kubectl kustomize FOLDER | daemonset-scale check -f -";

/// A later object replaces an earlier one of its name, as in a cluster.
#[derive(Default)]
struct Manifests<'a> {
    /// For the objects that name none.
    namespace: &'a str,
    objects: usize,
    pdbs: Vec<Pdb>,
    /// These are by a made-up uid. Each workload has one pod, which stands for its template.
    daemonsets: BTreeMap<String, DaemonSet>,
    pods: BTreeMap<String, Pod>,
    workloads: Workloads,
}

pub fn read(
    paths: &[PathBuf],
    is_recursive: bool,
    namespace: &str,
    supposed: Flags,
) -> Result<Inventory> {
    let name = |path: &Path| {
        if path == "-" {
            "standard input".into()
        } else {
            path.display().to_string()
        }
    };
    let mut manifests = Manifests {
        namespace,
        ..Manifests::default()
    };
    for path in paths {
        let files = documents::files_at(path, is_recursive)
            .with_context(|| format!("cannot use {}", name(path)))?;
        ensure!(
            !files.is_empty(),
            "{} has no .yaml, .yml or .json file; -R looks in its subfolders too",
            name(path)
        );
        for file in files {
            manifests
                .add_file(&file)
                .with_context(|| format!("cannot use {}", name(&file)))?;
        }
    }
    // A failed `helm template` at the start of a pipe must not pass.
    let names = Vec::from_iter(paths.iter().map(|path| name(path)));
    ensure!(
        manifests.objects > 0,
        "cannot use {}: it has no object",
        names.join(" and ")
    );

    let mut inventory = Inventory::new(Source::Files(supposed));
    inventory.pdbs = Some(manifests.pdbs);
    inventory.daemonsets = Some(manifests.daemonsets);
    inventory.workloads = manifests.workloads;
    inventory.set_pods(manifests.pods.into_values().collect());
    Ok(inventory)
}

impl Manifests<'_> {
    fn add_file(&mut self, file: &Path) -> Result<()> {
        for (number, document) in (1..).zip(documents::read(file)?) {
            let is_kustomization = match document.get("kind") {
                Some(_) => document
                    .get("apiVersion")
                    .and_then(Value::as_str)
                    .is_some_and(|version| version.starts_with("kustomize.config.k8s.io/")),
                None => file.file_stem().is_some_and(|stem| stem == "kustomization"),
            };
            ensure!(!is_kustomization, USE_KUSTOMIZE);
            self.add(document)
                .with_context(|| format!("document {number}"))?;
        }
        Ok(())
    }

    fn add(&mut self, object: Value) -> Result<()> {
        let text = |path| {
            object
                .pointer(path)
                .and_then(Value::as_str)
                .filter(|text| !text.is_empty())
        };
        let (Some(api_version), Some(kind)) = (text("/apiVersion"), text("/kind")) else {
            bail!("it is no Kubernetes object, since it lacks apiVersion or kind");
        };
        if let Some(items) = object.get("items").and_then(Value::as_array) {
            for mut item in items.iter().cloned() {
                // The items of a typed list take their kind from it.
                if let Some(fields) = item
                    .as_object_mut()
                    .filter(|fields| !fields.contains_key("kind"))
                {
                    fields.insert("apiVersion".into(), json!(api_version));
                    fields.insert("kind".into(), json!(kind.trim_end_matches("List")));
                }
                self.add(item)?;
            }
            return Ok(());
        }

        self.objects += 1;
        let name = text("/metadata/name")
            .or(text("/metadata/generateName"))
            .unwrap_or_default();
        let namespace = text("/metadata/namespace")
            .unwrap_or(self.namespace)
            .to_owned();
        let reference = OwnerReference {
            api_version: api_version.into(),
            kind: kind.into(),
            name: name.into(),
            uid: format!("{kind}/{namespace}/{name}"),
            controller: Some(true),
            block_owner_deletion: None,
        };
        self.add_object(&object, reference, namespace)
            .with_context(|| format!("{kind} {name} is not valid"))
    }

    fn add_object(
        &mut self,
        object: &Value,
        reference: OwnerReference,
        namespace: String,
    ) -> Result<()> {
        ensure_spelling(&reference)?;
        let no_scale = || Some(Err(NoScale::NoSubresource("jobs.batch".into())));
        let (template, replicas) = match (reference.api_version.as_str(), reference.kind.as_str()) {
            ("policy/v1", "PodDisruptionBudget") => {
                validation::pdb(object)?;
                let mut pdb = Pdb::deserialize(object)?;
                (pdb.metadata.name, pdb.metadata.namespace) = (reference.name, namespace);
                self.pdbs.retain(|earlier| {
                    (&earlier.metadata.name, &earlier.metadata.namespace)
                        != (&pdb.metadata.name, &pdb.metadata.namespace)
                });
                self.pdbs.push(pdb);
                return Ok(());
            }
            ("apps/v1", "DaemonSet") => {
                validation::daemonset(object)?;
                let mut daemonset = DaemonSet::deserialize(object)?;
                (daemonset.metadata.uid, daemonset.metadata.namespace) =
                    (reference.uid.clone(), namespace.clone());
                self.daemonsets.insert(reference.uid.clone(), daemonset);
                ("/spec/template", Some(Ok(0)))
            }
            ("apps/v1", "Deployment" | "StatefulSet" | "ReplicaSet")
            | ("v1", "ReplicationController") => ("/spec/template", Some(Ok(0))),
            ("batch/v1", "Job") => ("/spec/template", no_scale()),
            ("batch/v1", "CronJob") => ("/spec/jobTemplate/spec/template", no_scale()),
            ("v1", "Pod") => ("", None),
            _ => return Ok(()),
        };

        let template = object.pointer(template).context("it has no pod template")?;
        let mut pod: Pod =
            serde_path_to_error::deserialize(template).context("in its pod template")?;
        (pod.metadata.name, pod.metadata.namespace) = (reference.name.clone(), namespace);
        pod.metadata.owner_references =
            Vec::from_iter(replicas.is_some().then(|| reference.clone()));
        self.pods.insert(reference.uid.clone(), pod);
        self.workloads.extend(replicas.map(|replicas| {
            (
                reference.uid.clone(),
                Workload {
                    reference,
                    replicas,
                },
            )
        }));
        Ok(())
    }
}

/// A misspelled kind or an old version would pass as "no PDB selects a DaemonSet". A group with a dot is another project's.
fn ensure_spelling(
    OwnerReference {
        api_version,
        kind,
        name,
        ..
    }: &OwnerReference,
) -> Result<()> {
    let letters = |text: &str| {
        text.chars()
            .filter(char::is_ascii_alphabetic)
            .collect::<String>()
            .to_ascii_lowercase()
    };
    let known = [Resource::DAEMONSETS, Resource::PDBS]
        .into_iter()
        .find(|resource| letters(resource.kind) == letters(kind));
    if !api_version.contains('.')
        && let Some(known) = known
    {
        ensure!(
            kind == known.kind,
            "its kind is {kind:?}, which is spelled {}",
            known.kind
        );
        ensure!(
            api_version == known.api_version,
            "its apiVersion is {api_version:?}, and clusters serve only {}",
            known.api_version
        );
        ensure!(!name.is_empty(), "it has no name in metadata.name");
    }
    let is_possible = kind
        .chars()
        .all(|letter| letter.is_ascii_alphanumeric() || letter == '-');
    ensure!(
        is_possible,
        "its kind is {kind:?}, but a kind has only ASCII letters, digits and '-'"
    );
    Ok(())
}
