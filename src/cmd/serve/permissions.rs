//! The permissions that `serve` needs, checked as it starts.

use anyhow::{Context, Result, ensure};

use crate::{
    auth::{CONFIG_MAP, CONFIG_MAP_NAMESPACE},
    client::{
        Client,
        permissions::{Permission, missing},
    },
    domain::rules::{Mode, Rules},
    model::Resource,
    names,
};

const WATCH: &[&str] = &["list", "watch"];
const READ: &[&str] = &["get", "list", "watch"];
const KEEP: &[&str] = &["get", "list", "watch", "patch"];

/// What the flags did not demand is still used if it is granted: `--link off` then unlinks what an earlier mode linked.
pub struct Granted {
    pub leads: bool,
    pub patches_pods: bool,
    pub reads_nodes: bool,
    pub mutating_webhooks: bool,
    pub validating_webhooks: bool,
    pub guard: bool,
    pub guard_webhook: bool,
}

pub async fn verify(client: &Client, namespace: &str, rules: &Rules, keeps_certificate: bool) -> Result<Granted> {
    let mut lacking = Vec::new();
    let mut ask = async |is_needed: bool, permissions: &[Permission<'_>]| {
        let missing = missing(client, permissions).await.context("cannot ask for our own permissions")?;
        let is_granted = missing.is_empty();
        lacking.extend(missing.into_iter().filter(|_| is_needed));
        anyhow::Ok(is_granted)
    };
    ask(true, &[Permission::to(READ, Resource::DAEMONSETS), Permission::to(WATCH, Resource::PDBS)]).await?;
    if rules.is_webhook_only {
        ask(true, &[Permission::to(WATCH, Resource::MUTATING_WEBHOOKS).named(names::APP)]).await?;
    } else {
        let serving = [
            Permission::to(&["create"], Resource::ACCESS_REVIEWS),
            Permission::to(READ, Resource::CONFIG_MAPS).within(CONFIG_MAP_NAMESPACE).named(CONFIG_MAP),
            Permission::to(if keeps_certificate { KEEP } else { WATCH }, Resource::API_SERVICES)
                .named(names::API_SERVICE),
        ];
        ask(true, &serving).await?;
    }

    // With a list of namespaces, the rights to write are granted in each, and some may not exist yet.
    let writes_anywhere = rules.scope.include.is_empty();
    let leading = [
        Permission::to(WATCH, Resource::PODS),
        Permission::to(&["get", "patch"], Resource::LEASES).within(namespace).named(names::APP),
    ];
    ask(rules.is_active() && writes_anywhere, &[Permission::to(&["patch"], Resource::PDBS)]).await?;
    let guard = [
        Permission::to(&["get", "create", "delete"], Resource::PODS).within(namespace),
        Permission::to(KEEP, Resource::CONFIG_MAPS).within(namespace).named(names::GUARD),
    ];
    let links = rules.link != Mode::Off;
    let needs_nodes = rules.unlinks_cordoned() || rules.guard_drains;
    let mut granted = Granted {
        leads: ask(rules.is_active() || rules.guard_drains, &leading).await?,
        guard: ask(rules.guard_drains, &guard).await?,
        guard_webhook: false,
        patches_pods: ask(links && writes_anywhere, &[Permission::to(&["get", "patch"], Resource::PODS)]).await?
            || links,
        reads_nodes: ask(needs_nodes, &[Permission::to(if needs_nodes { READ } else { WATCH }, Resource::NODES)])
            .await?,
        mutating_webhooks: false,
        validating_webhooks: false,
    };
    if keeps_certificate {
        ask(true, &[Permission::to(KEEP, Resource::SECRETS).within(namespace).named(names::TLS_SECRET)]).await?;
        let keep = |resource| [Permission::to(KEEP, resource).named(names::APP)];
        granted.mutating_webhooks = ask(rules.is_active(), &keep(Resource::MUTATING_WEBHOOKS)).await?;
        granted.validating_webhooks = ask(rules.unlinks_cordoned(), &keep(Resource::VALIDATING_WEBHOOKS)).await?;
        let guard_webhook = Permission::to(KEEP, Resource::VALIDATING_WEBHOOKS).named(names::GUARD);
        granted.guard_webhook = ask(rules.guard_drains, &[guard_webhook]).await?;
    }
    ensure!(
        lacking.is_empty(),
        "this account may not {}; apply the RBAC of the manifests or the chart, and check --namespace, --link, --fallback and --guard-drains",
        lacking.join(", ")
    );
    Ok(granted)
}
