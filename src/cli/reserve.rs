//! `daemonset-scale reserve`: evicts only the node's guard pod, which waits for its turn, and then cordons the node.

use std::{collections::BTreeSet, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::StatusCode;
use kube::core::params::Patch;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::global::Global;
use crate::{
    cache::guard_pods::Slot,
    k8s::{
        client::{
            ApiError, Client, Query,
            permissions::{Permission, missing},
            with_retries,
        },
        objects::{Node, Partial, Pod, Resource},
    },
    names,
    text::{duration, node_name, print, printable},
    timings::ASK_AGAIN,
};

/// A kube-apiserver that is starting refuses for a moment what it otherwise allows.
const MOST_DENIALS: u32 = 3;
/// As a shell reports a process that SIGINT or SIGTERM has ended.
const INTERRUPTED: u8 = 130;
const TERMINATED: u8 = 143;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_parser = node_name)]
    node: String,
    /// How long to wait for the turn; 0 is for good
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0")]
    timeout: Duration,
}

struct Caller<'a> {
    client: &'a Client,
    node: &'a str,
    /// The namespace and name of each that was ever listed. The guard goes by the name, whether or not that pod exists.
    guard_pods: BTreeSet<(String, String)>,
    /// Whether a cordon of ours may have been stored, and so must be undone if we give up.
    has_cordoned: bool,
    /// The last reason to wait that was printed.
    reason: String,
    denials: u32,
}

pub async fn run(Options { node, timeout }: Options, global: &Global) -> Result<ExitCode> {
    let (client, _) = global.connection.open().await?;
    let mut caller = Caller {
        client: &client,
        node: &node,
        guard_pods: BTreeSet::new(),
        has_cordoned: false,
        reason: String::new(),
        denials: 0,
    };
    caller.prepare().await?;

    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let give_up = async {
        tokio::select! {
            () = sleep(timeout) => ("the timeout has passed", ExitCode::FAILURE),
            _ = interrupt.recv() => ("it was interrupted", INTERRUPTED.into()),
            _ = terminate.recv() => ("it was terminated", TERMINATED.into()),
        }
    };
    let outcome = caller.reserve(give_up).await;
    if let Ok(None) = outcome {
        print(&format!("node/{node} has its turn, and is cordoned\n"))?;
        return Ok(ExitCode::SUCCESS);
    }
    let undone = caller.undo_cordon().await;
    undone.with_context(|| {
        format!("node {node} has no turn, and may be left cordoned; run kubectl uncordon {node}")
    })?;
    Ok(outcome?.map_or(ExitCode::SUCCESS, |(why, code)| {
        eprintln!("error: node {node} has not had its turn, and is as it was: {why}");
        code
    }))
}

impl Caller<'_> {
    /// Checks the caller's permissions, and finds the node and its guard pods.
    async fn prepare(&mut self) -> Result<()> {
        let mut needed = vec![
            Permission::to(&["get", "patch"], Resource::NODES).named(self.node),
            Permission::to(&["list"], Resource::PODS),
        ];
        let evict = Permission::to(&["create"], Resource::PODS).subresource("eviction");
        let listed = with_retries(|| self.list_guard_pods()).await;
        match &listed {
            Ok(pods) => needed.extend(pods.first().map(|(namespace, _)| evict.within(namespace))),
            Err(_) => needed.push(evict),
        }
        let lacking = missing(self.client, &needed)
            .await
            .context("cannot check your permissions")?;
        ensure!(
            lacking.is_empty(),
            "you lack the permission to {}",
            lacking.join(", and to ")
        );
        self.guard_pods
            .extend(listed.context("cannot list the node's pods")?);
        let node = with_retries(|| self.client.get::<Partial<Node>>(None, self.node)).await;
        node.context("cannot read the node")?
            .map(drop)
            .with_context(|| self.no_such_node())
    }

    /// Returns `None` once the node has its turn and is cordoned, or what `give_up` gives.
    async fn reserve<T>(&mut self, give_up: impl Future<Output = T>) -> Result<Option<T>> {
        let mut give_up = std::pin::pin!(give_up);
        loop {
            let next_try = sleep(ASK_AGAIN);
            let asked = tokio::select! {
                asked = self.ask() => asked,
                outcome = &mut give_up => return Ok(Some(outcome)),
            };
            // A cordon is never cut short, since it could be stored after we have undone it.
            let error = match asked {
                Ok(()) => match self.cordon_and_confirm().await {
                    Ok(true) => return Ok(None),
                    Ok(false) => bail!(self.no_such_node()),
                    Err(error) => error,
                },
                Err(error) => error,
            };
            self.note(&error).await?;
            tokio::select! {
                () = next_try => {}
                outcome = &mut give_up => return Ok(Some(outcome)),
            }
        }
    }

    /// Evicts the node's guard pods, as its drain would.
    async fn ask(&self) -> Result<(), ApiError> {
        for (namespace, name) in &self.guard_pods {
            let metadata =
                json!({"name": name, "annotations": {names::NODE_ANNOTATION: self.node}});
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata});
            match self
                .client
                .create_subresource::<IgnoredAny>(
                    Resource::PODS,
                    namespace,
                    name,
                    "eviction",
                    &eviction,
                )
                .await
            {
                // The guard has its say before kube-apiserver looks for the pod.
                Err(error)
                    if error.denies_existence_of("pods", name)
                        || error.denies_existence_of("namespaces", namespace) => {}
                answer => drop(answer?),
            }
        }
        Ok(())
    }

    /// Returns false if the node is gone. The reservation of a node in service soon ends, so it asks again afterwards.
    async fn cordon_and_confirm(&mut self) -> Result<bool, ApiError> {
        let Some(node) = self.client.get::<Node>(None, self.node).await? else {
            return Ok(false);
        };
        if !node.spec.unschedulable {
            let had_cordoned = std::mem::replace(&mut self.has_cordoned, true);
            let cordoned = self.set_unschedulable(Some(true)).await;
            cordoned
                .inspect_err(|error| self.has_cordoned = had_cordoned || !error.is_refusal())?;
        }
        let listed = self.list_guard_pods().await?;
        self.guard_pods.extend(listed);
        self.ask().await.map(|()| true)
    }

    /// Says why it waits, if that is news. The `Err` is for what waiting does not mend.
    async fn note(&mut self, error: &ApiError) -> Result<()> {
        let is_denial = error.is_refusal() || error.is(StatusCode::UNAUTHORIZED);
        self.denials = if is_denial { self.denials + 1 } else { 0 };
        ensure!(
            self.denials < MOST_DENIALS,
            "cannot reserve node {}: {error}",
            self.node
        );

        let message = error.to_string();
        let reason =
            match message.split_once(&format!("{:?} denied the request: ", names::GUARD_WEBHOOK)) {
                Some((_, refusal)) => {
                    // If this fails, the next refusal tries again.
                    let _ = self.undo_cordon().await;
                    refusal.into()
                }
                None => format!(
                    "Node {} waits, because a request has failed: {message}",
                    self.node
                ),
            };
        if reason != self.reason {
            eprintln!("{}", printable(&reason));
            self.reason = reason;
        }
        Ok(())
    }

    async fn undo_cordon(&mut self) -> Result<(), ApiError> {
        if self.has_cordoned {
            match with_retries(|| self.set_unschedulable(None)).await {
                Err(error) if !error.denies_existence_of("nodes", self.node) => return Err(error),
                _ => self.has_cordoned = false,
            }
        }
        Ok(())
    }

    async fn set_unschedulable(&self, value: Option<bool>) -> Result<(), ApiError> {
        let patch = Patch::Merge(json!({"spec": {"unschedulable": value}}));
        self.client
            .patch::<Node>(None, self.node, &patch)
            .await
            .map(drop)
    }

    async fn list_guard_pods(&self) -> Result<Vec<(String, String)>, ApiError> {
        let query = Query::default().fields(&format!("spec.nodeName={}", self.node));
        let query = query.labels(&format!("{}={}", names::NAME_LABEL, names::GUARD));
        let own_names = Slot::BOTH.map(|slot| slot.pod_name(self.node));
        let pods = self
            .client
            .list::<Partial<Pod>>(&query, |pod| own_names.contains(&pod.metadata.name))
            .await?;
        Ok(pods
            .into_iter()
            .map(|pod| (pod.metadata.namespace, pod.metadata.name))
            .collect())
    }

    fn no_such_node(&self) -> String {
        format!("there is no node {}; see kubectl get nodes", self.node)
    }
}
