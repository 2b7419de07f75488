//! `daemonset-scale unlink`: takes everything of ours off pods, PDBs and DaemonSets, with the caller's permissions.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use futures::future::join_all;
use tokio::time::sleep;

use super::{global::Global, inspect};
use crate::{
    fallback::writes::annotate,
    guard::rollout_waker::set_condition,
    k8s::{
        client::{ApiError, Client, Query, with_retries},
        objects::{ApiService, DaemonSet, Meta, ObjectRef, Partial, Pdb, Pod, Resource},
    },
    link::writes,
    names,
    pdb::owner_references,
    text::{counted, object_name, print, printable},
};

/// The same pace as the server's: at most 100 patches a second.
const BATCH: usize = 10;
const TICK: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    /// Send every change as a server-side dry run, so that admission vets it and nothing is stored
    #[arg(long)]
    dry_run: bool,
    /// First delete our APIService, which stops a running server from linking and nudging again
    #[arg(long, conflicts_with = "namespace")]
    delete_apiservice: bool,

    /// First delete the fallback's webhook, which does the same in the webhook-only install
    #[arg(long, conflicts_with = "namespace")]
    delete_webhook: bool,

    /// Leave these namespaces as they are, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = object_name)]
    keep_namespaces: Vec<String>,
}

pub async fn run(options: Options, global: &Global) -> Result<ExitCode> {
    let (client, _) = global.connection.open().await?;
    let client = if options.dry_run {
        client.dry_run()
    } else {
        client
    };
    let namespace = global.namespace.as_deref();
    inspect::ensure_namespace_exists(&client, namespace).await?;
    if options.delete_apiservice {
        client
            .delete(Resource::API_SERVICES, None, names::API_SERVICE)
            .await
            .context("cannot delete the APIService")?;
    }
    if options.delete_webhook {
        client
            .delete(Resource::MUTATING_WEBHOOKS, None, names::APP)
            .await
            .context("cannot delete the webhook")?;
    }

    let query = Query::within(namespace);
    let is_chosen = |object: &Meta| !options.keep_namespaces.contains(&object.namespace);
    let is_linked = |pod: &Partial<Pod>| {
        owner_references::is_linked(&pod.metadata.owner_references) && is_chosen(&pod.metadata)
    };
    let pods = client
        .list(&query, is_linked)
        .await
        .context("cannot list pods")?;
    let is_annotated = |pdb: &Partial<Pdb>| {
        pdb.metadata.annotations.nudged_at.is_some() && is_chosen(&pdb.metadata)
    };
    let budgets = client
        .list(&query, is_annotated)
        .await
        .context("cannot list PDBs")?;

    let has_condition = |daemonset: &DaemonSet| {
        daemonset.condition(names::ROLLOUT_CONDITION).is_some() && is_chosen(&daemonset.metadata)
    };
    let daemonsets = match client.list(&query, has_condition).await {
        // The condition does no harm, and those who may unlink need no more rights for its sake.
        Err(error) if error.is_refusal() => Vec::new(),
        listed => listed.context("cannot list DaemonSets")?,
    };

    let mut tally = Tally {
        dry_run: options.dry_run,
        failures: 0,
    };
    let pods = pods.iter().map(|pod| &pod.metadata).collect();
    let unlinked = tally
        .each("pod", "unlinked", pods, |pod| writes::unlink(&client, pod))
        .await?;
    let budgets = budgets.iter().map(|budget| &budget.metadata).collect();
    let unmarked = tally
        .each("poddisruptionbudget", "unmarked", budgets, |pdb| {
            remove_annotation(&client, pdb)
        })
        .await?;
    let daemonsets = daemonsets
        .iter()
        .map(|daemonset| &daemonset.metadata)
        .collect();
    let remove_condition =
        async |daemonset: &Meta| set_condition(&client, &daemonset.into(), None).await;
    tally
        .each("daemonset", "unmarked", daemonsets, |daemonset| {
            remove_condition(daemonset)
        })
        .await?;
    let pods = counted(unlinked, "pod");
    let budgets = counted(unmarked, "budget");
    print(&format!(
        "{pods} unlinked, {budgets} unmarked{}\n",
        tally.suffix()
    ))?;

    if let Ok(Some(_)) = client.get::<ApiService>(None, names::API_SERVICE).await {
        eprintln!(
            "warning: {} is still installed, and links pods again unless its flags leave them out",
            names::APP
        );
    }
    Ok(if tally.failures == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

struct Tally {
    dry_run: bool,
    failures: usize,
}

impl Tally {
    fn suffix(&self) -> &'static str {
        if self.dry_run { " (dry run)" } else { "" }
    }

    /// Changes every object that it can, and returns how many those were.
    async fn each<'a, Change: Future<Output = Result<(), ApiError>>>(
        &mut self,
        kind: &str,
        done: &str,
        objects: Vec<&'a Meta>,
        change: impl Fn(&'a Meta) -> Change,
    ) -> Result<usize> {
        let mut changed = 0;
        for batch in objects.chunks(BATCH) {
            let (outcomes, ()) = tokio::join!(
                join_all(batch.iter().map(|object| change(object))),
                sleep(TICK)
            );
            for (object, outcome) in batch.iter().zip(outcomes) {
                let name = printable(&format!("{kind} {}/{}", object.namespace, object.name));
                if let Err(error) = outcome {
                    eprintln!("error: {name} was not {done}: {error}");
                    self.failures += 1;
                } else {
                    print(&format!("{name} {done}{}\n", self.suffix()))?;
                    changed += 1;
                }
            }
        }
        Ok(changed)
    }
}

async fn remove_annotation(client: &Client, pdb: &Meta) -> Result<(), ApiError> {
    let pdb = ObjectRef::from(pdb);
    with_retries(|| annotate(client, &pdb, None)).await
}
