//! The permissions that `serve` needs, checked as it starts.

use anyhow::{Context, Result, ensure};

use crate::{
    k8s::{
        client::{
            Client,
            permissions::{Permission, missing},
        },
        objects::Resource,
    },
    names,
    pdb::install::Install,
    scale::auth::{CONFIG_MAP, CONFIG_MAP_NAMESPACE},
};

const WATCH: &[&str] = &["list", "watch"];
const READ: &[&str] = &["get", "list", "watch"];
const KEEP: &[&str] = &["get", "list", "watch", "patch"];

pub async fn verify(client: &Client, install: &Install, keeps_certificate: bool) -> Result<()> {
    let needed = needed(install, keeps_certificate);
    let lacking = missing(client, &needed)
        .await
        .context("cannot ask for our own permissions")?;
    ensure!(
        lacking.is_empty(),
        "this account may not {}; apply the RBAC of the manifests or the chart, and check \
         --namespace, --link, --api-service and --guard-drains",
        lacking.join(", ")
    );
    Ok(())
}

fn needed(install: &Install, keeps_certificate: bool) -> Vec<Permission<'_>> {
    let namespace = &install.namespace;
    let mut needed = vec![
        Permission::to(READ, Resource::DAEMONSETS),
        Permission::to(WATCH, Resource::PDBS),
        Permission::to(WATCH, Resource::PODS),
        Permission::to(
            if install.links() || install.guard_drains {
                READ
            } else {
                WATCH
            },
            Resource::NODES,
        ),
        Permission::to(&["create"], Resource::EVENTS),
        Permission::to(&["get", "patch"], Resource::LEASES)
            .within(namespace)
            .named(names::APP),
        Permission::to(&["get"], Resource::LEASES).within(names::NODE_LEASES),
        Permission::to(&["patch"], Resource::PODS)
            .subresource("status")
            .within(namespace),
        Permission::to(&["get", "list"], Resource::REPLICA_SETS),
        Permission::to(&["list"], Resource::DEPLOYMENTS),
        Permission::to(&["list"], Resource::STATEFUL_SETS),
        Permission::to(&["get"], Resource::DEPLOYMENTS).subresource("scale"),
    ];
    if install.has_api_service {
        needed.extend([
            Permission::to(&["create"], Resource::ACCESS_REVIEWS),
            Permission::to(READ, Resource::CONFIG_MAPS)
                .within(CONFIG_MAP_NAMESPACE)
                .named(CONFIG_MAP),
            Permission::to(
                if keeps_certificate { KEEP } else { WATCH },
                Resource::API_SERVICES,
            )
            .named(names::API_SERVICE),
        ]);
    } else if !keeps_certificate {
        needed.push(Permission::to(WATCH, Resource::MUTATING_WEBHOOKS).named(names::APP));
    }

    // With a list of namespaces, the rights to write are granted in each, and some may not exist yet.
    if install.scope.include.is_none() {
        needed.push(Permission::to(&["patch"], Resource::PDBS));
        needed.push(Permission::to(&["patch"], Resource::PDBS).subresource("status"));
        if install.guard_drains {
            needed.push(Permission::to(&["patch"], Resource::DAEMONSETS).subresource("status"));
        }
        if install.links() {
            needed.push(Permission::to(&["get", "patch"], Resource::PODS));
        }
    }
    if install.guard_drains {
        needed.extend([
            Permission::to(&["get", "create", "patch", "delete"], Resource::PODS).within(namespace),
            Permission::to(&["list", "watch", "patch"], Resource::VALIDATING_WEBHOOKS)
                .named(names::GUARD),
            Permission::to(&["get"], Resource::PRIORITY_CLASSES).named(names::GUARD),
            Permission::to(&["create"], Resource::CONFIG_MAPS)
                .within(namespace)
                .named(names::GUARD),
            Permission::to(&["create"], Resource::PODS)
                .subresource("binding")
                .within(namespace),
            Permission::to(KEEP, Resource::CONFIG_MAPS)
                .within(namespace)
                .named(names::GUARD),
        ]);
    }
    if keeps_certificate {
        needed.extend([
            Permission::to(KEEP, Resource::SECRETS)
                .within(namespace)
                .named(names::TLS_SECRET),
            Permission::to(KEEP, Resource::MUTATING_WEBHOOKS).named(names::APP),
        ]);
        for name in install.validating_webhooks() {
            needed.push(Permission::to(KEEP, Resource::VALIDATING_WEBHOOKS).named(name));
        }
    }
    needed
}
