//! What kube-apiserver would refuse in a DaemonSet or a PDB. Each error names the field.
//!
//! Every field's name and type is checked. Values are checked where they decide which pods exist or are selected.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use k8s_openapi::{
    api::{apps::v1::DaemonSet, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{collections::HashSet, k8s::objects::Selector, pdb::numbers::scaled};

pub fn pdb(object: &Value) -> Result<()> {
    let PodDisruptionBudget {
        metadata: own,
        spec,
        ..
    } = strictly(object)?;
    metadata("metadata", &own)?;
    let spec = spec.unwrap_or_default();
    ensure!(
        spec.min_available.is_none() || spec.max_unavailable.is_none(),
        "spec sets both minAvailable and maxUnavailable"
    );
    amount("spec.minAvailable", spec.min_available.as_ref())?;
    amount("spec.maxUnavailable", spec.max_unavailable.as_ref())?;
    one_of(
        "spec.unhealthyPodEvictionPolicy",
        spec.unhealthy_pod_eviction_policy.as_deref(),
        &["IfHealthyBudget", "AlwaysAllow"],
    )?;
    selector(&spec.selector.unwrap_or_default())
}

pub fn daemonset(object: &Value) -> Result<()> {
    let DaemonSet {
        metadata: own,
        spec,
        ..
    } = strictly(object)?;
    metadata("metadata", &own)?;
    let template = spec.template.metadata.unwrap_or_default();
    labels("spec.template.metadata.labels", template.labels.as_ref())?;

    selector(&spec.selector)?;
    let chosen = Selector::deserialize(json!(spec.selector))?;
    ensure!(
        !chosen.to_string().is_empty(),
        "spec.selector is missing or empty"
    );
    ensure!(
        chosen.matches(&template.labels.unwrap_or_default().into()),
        "spec.selector does not match spec.template.metadata.labels"
    );
    ensure!(
        spec.min_ready_seconds.unwrap_or(0) >= 0,
        "spec.minReadySeconds is negative"
    );

    let strategy = spec.update_strategy.unwrap_or_default();
    one_of(
        "spec.updateStrategy.type",
        strategy.type_.as_deref(),
        &["RollingUpdate", "OnDelete"],
    )?;
    if strategy.type_.as_deref() != Some("OnDelete")
        && let Some(rolling) = strategy.rolling_update
    {
        let field = "spec.updateStrategy.rollingUpdate";
        amount(
            &format!("{field}.maxUnavailable"),
            rolling.max_unavailable.as_ref(),
        )?;
        amount(&format!("{field}.maxSurge"), rolling.max_surge.as_ref())?;
        let removes = rolling
            .max_unavailable
            .is_none_or(|most| scaled(&most, 100) > 0);
        let surges = rolling.max_surge.is_some_and(|most| scaled(&most, 100) > 0);
        ensure!(
            removes != surges,
            "{field} needs exactly one of maxUnavailable (1 by default) and maxSurge to be 0"
        );
    }

    let pod = spec.template.spec.unwrap_or_default();
    let field = "spec.template.spec";
    one_of(
        &format!("{field}.restartPolicy"),
        pod.restart_policy.as_deref(),
        &["Always"],
    )?;
    ensure!(
        pod.active_deadline_seconds.is_none(),
        "{field}.activeDeadlineSeconds is not allowed in a DaemonSet"
    );
    labels(&format!("{field}.nodeSelector"), pod.node_selector.as_ref())?;
    ensure!(
        !pod.containers.is_empty(),
        "{field}.containers is missing or empty"
    );
    for (at, toleration) in pod.tolerations.iter().flatten().enumerate() {
        let field = format!("{field}.tolerations[{at}]");
        let is_set = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        one_of(
            &format!("{field}.operator"),
            toleration.operator.as_deref(),
            &["Equal", "Exists", "Gt", "Lt"],
        )?;
        one_of(
            &format!("{field}.effect"),
            toleration.effect.as_deref(),
            &["NoSchedule", "PreferNoSchedule", "NoExecute"],
        )?;
        if toleration.operator.as_deref() == Some("Exists") {
            ensure!(
                !is_set(&toleration.value),
                "{field}.operator is Exists, so it takes no value"
            );
        } else {
            ensure!(
                is_set(&toleration.key),
                "{field}.operator must be Exists when there is no key"
            );
        }
    }

    let volumes: HashSet<&str> = pod
        .volumes
        .iter()
        .flatten()
        .map(|volume| volume.name.as_str())
        .collect();
    let mut names = HashSet::default();
    for (list, containers) in [
        ("containers", &pod.containers),
        (
            "initContainers",
            &pod.init_containers.clone().unwrap_or_default(),
        ),
    ] {
        for (at, container) in containers.iter().enumerate() {
            let field = format!("{field}.{list}[{at}]");
            let is_valid = is_dns_name(&container.name, 63) && !container.name.contains('.');
            ensure!(
                is_valid && names.insert(container.name.clone()),
                "{field}.name is not valid, or not unique"
            );
            ensure!(
                container
                    .image
                    .as_ref()
                    .is_some_and(|image| !image.is_empty()),
                "{field}.image is missing"
            );
            for (at, mount) in container.volume_mounts.iter().flatten().enumerate() {
                ensure!(
                    volumes.contains(mount.name.as_str()),
                    "{field}.volumeMounts[{at}].name names no volume"
                );
            }
            for (at, port) in container.ports.iter().flatten().enumerate() {
                ensure!(
                    (1..=65535).contains(&port.container_port),
                    "{field}.ports[{at}].containerPort is not from 1 to 65535"
                );
            }
        }
    }
    Ok(())
}

/// kubectl refuses a field that the type does not have.
fn strictly<T: DeserializeOwned + Serialize>(object: &Value) -> Result<T> {
    let typed: T = serde_path_to_error::deserialize(object)
        .map_err(|error| anyhow!("{}: {}", error.path(), error.inner()))?;
    match unknown_field(object, &json!(typed)) {
        Some(path) => bail!(
            "{} is no field that Kubernetes knows; check its spelling and indentation",
            path.trim_start_matches('.')
        ),
        None => Ok(typed),
    }
}

fn unknown_field(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields
            .iter()
            .find_map(|(name, given)| match kept.get(name) {
                Some(kept) => Some(format!(".{name}{}", unknown_field(given, kept)?)),
                None => Some(format!(".{name}")),
            }),
        Value::Array(items) => items.iter().enumerate().find_map(|(at, given)| {
            Some(format!("[{at}]{}", unknown_field(given, kept.get(at)?)?))
        }),
        _ => None,
    }
}

fn metadata(field: &str, metadata: &ObjectMeta) -> Result<()> {
    let is_valid = metadata
        .name
        .as_deref()
        .is_none_or(|name| is_dns_name(name, 253));
    ensure!(
        is_valid,
        "{field}.name may only have lower-case letters, digits, '-' and '.'"
    );
    labels(&format!("{field}.labels"), metadata.labels.as_ref())
}

fn selector(selector: &LabelSelector) -> Result<()> {
    labels("spec.selector.matchLabels", selector.match_labels.as_ref())?;
    for (at, requirement) in selector.match_expressions.iter().flatten().enumerate() {
        let field = format!("spec.selector.matchExpressions[{at}]");
        let has_values = requirement
            .values
            .as_ref()
            .is_some_and(|values| !values.is_empty());
        match requirement.operator.as_str() {
            "In" | "NotIn" => ensure!(has_values, "{field}.values is needed for its operator"),
            "Exists" | "DoesNotExist" => ensure!(
                !has_values,
                "{field}.values is not allowed for its operator"
            ),
            _ => bail!("{field}.operator is none of In, NotIn, Exists and DoesNotExist"),
        }
        ensure!(
            is_label_key(&requirement.key),
            "{field}.key is no valid label key"
        );
    }
    Ok(())
}

fn labels(field: &str, labels: Option<&BTreeMap<String, String>>) -> Result<()> {
    for (key, value) in labels.into_iter().flatten() {
        ensure!(
            is_label_key(key),
            "{field} has the key {key:?}, which is not valid"
        );
        // The parser gives this for a word such as 12e4567.
        ensure!(
            value.is_empty() || value == ".inf" || is_label_word(value),
            "{field}.{key} is no valid label value"
        );
    }
    Ok(())
}

fn amount(field: &str, amount: Option<&IntOrString>) -> Result<()> {
    let is_valid = match amount {
        None => true,
        Some(IntOrString::Int(count)) => *count >= 0,
        Some(IntOrString::String(text)) => {
            let digits = text
                .strip_suffix('%')
                .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()));
            digits
                .and_then(|digits| digits.parse::<u8>().ok())
                .is_some_and(|percent| percent <= 100)
        }
    };
    ensure!(
        is_valid,
        "{field} is neither an unquoted count nor a percentage up to 100%"
    );
    Ok(())
}

fn one_of(field: &str, value: Option<&str>, allowed: &[&str]) -> Result<()> {
    ensure!(
        value.is_none_or(|value| value.is_empty() || allowed.contains(&value)),
        "{field} must be {}",
        allowed.join(" or ")
    );
    Ok(())
}

fn is_word(text: &str, is_plain: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text
            .chars()
            .all(|letter| is_plain(letter) || inner.contains(letter))
}

fn is_dns_name(text: &str, longest: usize) -> bool {
    text.len() <= longest
        && text.split('.').all(|part| {
            is_word(
                part,
                |letter| letter.is_ascii_lowercase() || letter.is_ascii_digit(),
                "-",
            )
        })
}

fn is_label_word(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |letter| letter.is_ascii_alphanumeric(), "-_.")
}

fn is_label_key(key: &str) -> bool {
    key.split_once('/')
        .map_or(is_label_word(key), |(prefix, name)| {
            is_dns_name(prefix, 253) && is_label_word(name)
        })
}
