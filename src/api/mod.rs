//! The aggregated API: discovery, OpenAPI, a slim view of each DaemonSet, and its scale.

mod accept;
mod call;
mod discovery;
mod document;
mod openapi;
mod reply;
mod table;
mod view;

use std::sync::Arc;

use tokio::sync::Semaphore;

pub use call::{Call, Target};
pub use reply::{Failure, Reply, json_reply, reply};

use self::{accept::Form, call::Route, table::Table};
use crate::{
    cluster::{ApiError, Cache, Cluster, PAGE_SIZE, PageMeta, Query},
    model::{Budget, DaemonSet},
    scale::{self, Counting},
    server::limits,
};

pub struct Api {
    cluster: Cluster,
    counting: Counting,
    daemonsets: Cache<DaemonSet>,
    budgets: Cache<Budget>,
    list_slots: Semaphore,
}

impl Api {
    pub fn new(cluster: Cluster, counting: Counting, daemonsets: Cache<DaemonSet>, budgets: Cache<Budget>) -> Self {
        Self { cluster, counting, daemonsets, budgets, list_slots: Semaphore::new(limits::LISTS) }
    }

    pub async fn answer(self: Arc<Self>, call: Call) -> Result<Reply, Failure> {
        // A future is as large as its largest branch, and is copied on its way here. Boxing keeps the scale's small.
        match call.route()? {
            Route::Document(path) => document::serve(path, &call),
            Route::Scale { namespace, name } => self.scale(&call, namespace, name).await,
            Route::Parent { namespace, name } => Box::pin(self.parent(&call, namespace, name)).await,
            Route::List { namespace } => Box::pin(self.list(&call, namespace)).await,
        }
    }

    async fn scale(&self, call: &Call, namespace: &str, name: &str) -> Result<Reply, Failure> {
        let form = accept::choose(call.accept(), accept::OBJECT)?;
        let found = scale::find(&self.cluster, &self.daemonsets, namespace, name).await;
        let daemonset = found.map_err(unreadable)?.ok_or_else(|| Failure::not_found(name))?;
        let scale = self.counting.scale(&daemonset);
        Ok(match form {
            Form::Table(version) => json_reply(&Table::new(version, call)?.of_scale(&scale)),
            Form::Metadata(version) => json_reply(&view::partial(version, &scale.metadata)),
            _ => json_reply(&scale),
        })
    }

    /// Always live: the garbage collector acts on this answer, and remembers it.
    async fn parent(&self, call: &Call, namespace: &str, name: &str) -> Result<Reply, Failure> {
        let form = accept::choose(call.accept(), accept::OBJECT)?;
        let found = self.cluster.get::<DaemonSet>(namespace, name).await;
        let daemonset = found.map_err(unreadable)?.ok_or_else(|| Failure::not_found(name))?;
        Ok(match form {
            Form::Table(version) => {
                let page = PageMeta::at(&daemonset.metadata.resource_version);
                json_reply(&Table::new(version, call)?.of_daemonsets(page, &[daemonset], &self.budgets))
            }
            Form::Metadata(version) => json_reply(&view::partial(version, view::metadata(&daemonset))),
            _ => json_reply(&view::parent(&daemonset)),
        })
    }

    async fn list(&self, call: &Call, namespace: &str) -> Result<Reply, Failure> {
        let form = accept::choose(call.accept(), accept::LIST)?;
        let _slot = self.list_slots.try_acquire().map_err(|_| Failure::too_many_requests())?;
        let (page, daemonsets) = self.read_list(call, namespace).await?;
        Ok(match form {
            Form::Table(version) => {
                json_reply(&Table::new(version, call)?.of_daemonsets(page, &daemonsets, &self.budgets))
            }
            Form::MetadataList(version) => json_reply(&view::partial_list(version, page, &daemonsets)),
            _ => json_reply(&view::parent_list(page, &daemonsets)),
        })
    }

    /// Selectors and continue tokens go to `apps/v1` as they came, so they mean exactly what they mean there.
    async fn read_list(&self, call: &Call, namespace: &str) -> Result<(PageMeta, Vec<DaemonSet>), Failure> {
        // kube-apiserver narrows only the first page to a selected namespace, and then repeats items on the second.
        let namespace = if namespace.is_empty() { call.selected("metadata.namespace") } else { namespace };
        let pass = |query: Query, name| query.with(name, call.parameter(name));
        let selected = ["labelSelector", "fieldSelector"].into_iter().fold(Query::within(namespace), pass);
        // A current list satisfies every other kind of version match.
        let mut query = match call.parameter("resourceVersionMatch") {
            "Exact" => ["resourceVersion", "resourceVersionMatch"].into_iter().fold(selected.clone(), pass),
            _ => selected.clone(),
        };
        let (limit, mut token, mut daemonsets) = (call.limit()?, call.parameter("continue").to_owned(), Vec::new());
        loop {
            let page = self.cluster.page(&query, PAGE_SIZE.min(limit - daemonsets.len()), &token).await;
            let page = page.map_err(|error| Failure::passed_on(&error).unwrap_or_else(|| unreadable(error)))?;
            daemonsets.extend(page.items.into_iter().flatten());
            if page.metadata.r#continue.is_empty() || daemonsets.len() >= limit {
                return Ok((page.metadata, daemonsets));
            }
            (query, token) = (selected.clone(), page.metadata.r#continue);
        }
    }
}

fn unreadable(error: ApiError) -> Failure {
    Failure::new(503, format!("cannot read DaemonSets from kube-apiserver: {error}"))
}
