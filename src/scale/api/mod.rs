//! The aggregated API: discovery, OpenAPI, a slim view of each DaemonSet, and its scale.

mod accept;
mod discovery;
mod disruptions;
mod document;
mod openapi;
mod table;
mod view;

use std::sync::Arc;

use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::core::params::VersionMatch;
use tokio::sync::Semaphore;

use self::{accept::Form, disruptions::Disruptions, table::Table};
use crate::{
    cache::State,
    k8s::{
        client::{ApiError, Client, Query},
        objects::DaemonSet,
    },
    pdb::scale,
    runtime::http::{Reply, RequestInfo, Route, StatusError, json_reply, limits},
};

pub struct Api {
    client: Client,
    state: State,
    list_slots: Semaphore,
}

impl Api {
    pub fn new(client: Client, state: State) -> Self {
        Self {
            client,
            state,
            list_slots: Semaphore::new(limits::LISTS),
        }
    }

    pub async fn answer(self: Arc<Self>, request: RequestInfo) -> Result<Reply, StatusError> {
        // A future is as large as its largest branch, and is copied on its way here. Boxing keeps the scale's small.
        match request.route()? {
            Route::Document(path) => document::serve(path, &request),
            Route::Scale { namespace, name } => self.scale(&request, namespace, name).await,
            Route::Parent { namespace, name } => {
                Box::pin(self.parent(&request, namespace, name)).await
            }
            Route::List { namespace } => Box::pin(self.list(&request, namespace)).await,
        }
    }

    async fn scale(
        &self,
        request: &RequestInfo,
        namespace: &str,
        name: &str,
    ) -> Result<Reply, StatusError> {
        let form = accept::choose(request.accept(), accept::OBJECT)?;
        let found = self.state.daemonset(&self.client, namespace, name).await;
        let daemonset = found
            .map_err(unreadable)?
            .ok_or_else(|| StatusError::not_found(name))?;
        let scale = scale::scale(&daemonset);
        Ok(match form {
            Form::Table(version) => json_reply(&Table::new(version, request)?.of_scale(&scale)),
            Form::Metadata(version) => json_reply(&view::partial(version, &scale.metadata)),
            _ => json_reply(&scale),
        })
    }

    /// Always live: the garbage collector acts on this answer, and remembers it.
    async fn parent(
        &self,
        request: &RequestInfo,
        namespace: &str,
        name: &str,
    ) -> Result<Reply, StatusError> {
        let form = accept::choose(request.accept(), accept::OBJECT)?;
        let found = self.client.get::<DaemonSet>(Some(namespace), name).await;
        let daemonset = found
            .map_err(unreadable)?
            .ok_or_else(|| StatusError::not_found(name))?;
        Ok(match form {
            Form::Table(version) => {
                let page = view::list_meta(&daemonset.metadata.resource_version);
                json_reply(&Table::new(version, request)?.of_daemonsets(
                    page,
                    &[daemonset],
                    &self.state,
                ))
            }
            Form::Metadata(version) => {
                json_reply(&view::partial(version, view::metadata(&daemonset)))
            }
            _ => json_reply(&view::parent(
                &daemonset,
                Disruptions::of(&daemonset, &self.state),
            )),
        })
    }

    async fn list(&self, request: &RequestInfo, namespace: &str) -> Result<Reply, StatusError> {
        let form = accept::choose(request.accept(), accept::LIST)?;
        let _slot = self
            .list_slots
            .try_acquire()
            .map_err(|_| StatusError::too_many_requests())?;
        let (page, daemonsets) = self.read_list(request, namespace).await?;
        Ok(match form {
            Form::Table(version) => json_reply(&Table::new(version, request)?.of_daemonsets(
                page,
                &daemonsets,
                &self.state,
            )),
            Form::MetadataList(version) => {
                json_reply(&view::partial_list(version, page, &daemonsets))
            }
            _ => json_reply(&view::parent_list(page, &daemonsets, &self.state)),
        })
    }

    /// Selectors and continue tokens go to `apps/v1` as they came, so they mean exactly what they mean there.
    async fn read_list(
        &self,
        request: &RequestInfo,
        namespace: &str,
    ) -> Result<(ListMeta, Vec<DaemonSet>), StatusError> {
        // kube-apiserver narrows only the first page to a selected namespace, and then repeats items on the second.
        let namespace = if namespace.is_empty() {
            request.selected("metadata.namespace")
        } else {
            namespace
        };
        let given =
            |name| Some(request.parameter(name).to_owned()).filter(|value| !value.is_empty());
        let mut query = Query::within(Some(namespace).filter(|namespace| !namespace.is_empty()));
        query.params.label_selector = given("labelSelector");
        query.params.field_selector = given("fieldSelector");
        query.params.continue_token = given("continue");
        query.params.limit = request.limit()?;
        // A current list satisfies every other kind of version match.
        if request.parameter("resourceVersionMatch") == "Exact" {
            let Some(version) = given("resourceVersion").filter(|version| version != "0") else {
                let cause = "resourceVersionMatch=Exact needs a resourceVersion other than 0";
                return Err(StatusError::new(StatusCode::UNPROCESSABLE_ENTITY, cause));
            };
            query.params = query.params.at(&version).matching(VersionMatch::Exact);
        }
        let mut daemonsets = Vec::new();
        match self
            .client
            .for_each(&query, |daemonset| daemonsets.push(daemonset))
            .await
        {
            Ok(page) => Ok((page, daemonsets)),
            Err(error) => Err(StatusError::passed_on(&error).unwrap_or_else(|| unreadable(error))),
        }
    }
}

fn unreadable(error: ApiError) -> StatusError {
    StatusError::new(
        StatusCode::SERVICE_UNAVAILABLE,
        format!("cannot read DaemonSets from kube-apiserver: {error}"),
    )
}
