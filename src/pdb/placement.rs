//! Which nodes the DaemonSet controller wants a pod on, and what keeps it off the others.

use k8s_openapi::api::core::v1::Toleration;

use crate::k8s::objects::{Node, NodeSelectorTerm, PodSpec, Requirement, Taint};

#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Cause {
    NodeName(String),
    NodeSelector(String),
    Affinity(String),
    Taint(Taint),
}

/// The same as having no [`causes_against`] it, without the cost of wording them.
pub fn is_wanted(pod: &PodSpec, node: &Node) -> bool {
    is_selected(pod, node) && untolerated(pod, node).next().is_none()
}

/// Whether it would be wanted if the node were neither down nor tainted for removal.
pub fn is_wanted_in_service(pod: &PodSpec, node: &Node) -> bool {
    is_selected(pod, node)
        && untolerated(pod, node).all(|taint| taint.marks_removal() || taint.marks_dead_node())
}

/// Whether the DaemonSet controller would leave a running pod there.
pub fn may_stay(pod: &PodSpec, node: &Node) -> bool {
    is_selected(pod, node) && untolerated(pod, node).all(|taint| taint.effect != "NoExecute")
}

/// Whatever its taints.
pub fn is_selected(pod: &PodSpec, node: &Node) -> bool {
    pinned_elsewhere(pod, node).is_none()
        && unmet_labels(pod, node).next().is_none()
        && meets_affinity(pod, node)
}

pub fn causes_against(pod: &PodSpec, node: &Node) -> Vec<Cause> {
    let mut causes =
        Vec::from_iter(pinned_elsewhere(pod, node).map(|name| Cause::NodeName(name.to_owned())));
    causes.extend(
        unmet_labels(pod, node).map(|(key, value)| Cause::NodeSelector(format!("{key}={value}"))),
    );
    if !meets_affinity(pod, node) {
        for (number, term) in (1..).zip(pod.required_terms().unwrap_or_default()) {
            causes.push(Cause::Affinity(match unmet_requirement(term, node) {
                Some(requirement) => format!("term {number} wants {requirement}"),
                None => format!("term {number} is empty, and so matches no node"),
            }));
        }
    }
    causes.extend(untolerated(pod, node).cloned().map(Cause::Taint));
    causes
}

fn pinned_elsewhere<'a>(pod: &'a PodSpec, node: &Node) -> Option<&'a str> {
    pod.node_name
        .as_deref()
        .filter(|pinned| *pinned != node.metadata.name)
}

fn unmet_labels<'a>(pod: &'a PodSpec, node: &'a Node) -> impl Iterator<Item = (&'a str, &'a str)> {
    pod.node_selector
        .iter()
        .filter(|(key, value)| node.metadata.labels.get(key) != Some(value))
}

fn meets_affinity(pod: &PodSpec, node: &Node) -> bool {
    let holds = |term: &NodeSelectorTerm| {
        let is_empty = term.match_expressions.is_empty() && term.match_fields.is_empty();
        !is_empty && unmet_requirement(term, node).is_none()
    };
    pod.required_terms()
        .is_none_or(|terms| terms.iter().any(holds))
}

fn unmet_requirement<'a>(term: &'a NodeSelectorTerm, node: &Node) -> Option<&'a Requirement> {
    let by_label = term
        .match_expressions
        .iter()
        .find(|requirement| !requirement.admits(node.metadata.labels.get(&requirement.key)));
    by_label.or_else(|| {
        term.match_fields
            .iter()
            .find(|requirement| !requirement.admits(Some(&node.metadata.name)))
    })
}

fn untolerated<'a>(pod: &'a PodSpec, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
    node.hard_taints().filter(|taint| !tolerates(pod, taint))
}

/// For a DaemonSet's pod or template.
pub fn tolerates(pod: &PodSpec, taint: &Taint) -> bool {
    // The DaemonSet controller adds these tolerations to every pod.
    let is_built_in = match (
        taint.key.strip_prefix("node.kubernetes.io/"),
        taint.effect.as_str(),
    ) {
        (Some("not-ready" | "unreachable"), "NoExecute") => true,
        (
            Some("disk-pressure" | "memory-pressure" | "pid-pressure" | "unschedulable"),
            "NoSchedule",
        ) => true,
        (Some("network-unavailable"), "NoSchedule") => pod.host_network,
        _ => false,
    };
    is_built_in
        || pod
            .tolerations
            .iter()
            .any(|toleration| covers(toleration, taint))
}

fn covers(toleration: &Toleration, taint: &Taint) -> bool {
    let is_any_or = |field: &Option<String>, wanted| {
        field
            .as_deref()
            .is_none_or(|stated| stated.is_empty() || stated == wanted)
    };
    let value = toleration.value.as_deref().unwrap_or_default();
    let numbers = || {
        taint
            .value
            .parse::<i64>()
            .ok()
            .zip(value.parse::<i64>().ok())
    };
    let covers_value = match toleration.operator.as_deref().unwrap_or_default() {
        "" | "Equal" => value == taint.value,
        "Exists" => true,
        // kube-apiserver stores these two only where their feature gate is on.
        "Gt" => numbers().is_some_and(|(taint, bound)| taint > bound),
        "Lt" => numbers().is_some_and(|(taint, bound)| taint < bound),
        _ => false,
    };
    is_any_or(&toleration.effect, &taint.effect)
        && is_any_or(&toleration.key, &taint.key)
        && covers_value
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn affinity(terms: Value) -> Value {
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    }

    #[test]
    fn each_cause_keeps_a_pod_away() {
        let node: Node =
            from_value(json!({"metadata": {"name": "n", "labels": {"size": "5"}}})).unwrap();
        let size = |operator, value| json!({"matchExpressions": [{"key": "size", "operator": operator, "values": [value]}]});
        for (spec, causes) in [
            (json!({"nodeName": "n", "nodeSelector": {"size": "5"}}), 0),
            (json!({"nodeName": "m", "nodeSelector": {"size": "6"}}), 2),
            (affinity(json!([size("Gt", "5"), size("Lt", "6")])), 0),
            (affinity(json!([size("Gt", "5"), {}])), 2),
        ] {
            let pod = from_value(spec.clone()).unwrap();
            assert_eq!(
                (causes_against(&pod, &node).len(), is_wanted(&pod, &node)),
                (causes, causes == 0),
                "{spec}"
            );
        }
    }

    #[test]
    fn tolerations_match_as_upstream() {
        let taint = Taint {
            key: "sla".into(),
            value: "950".into(),
            effect: "NoSchedule".into(),
        };
        for (toleration, is_tolerated) in [
            (json!({"operator": "Exists"}), true),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
            (json!({"key": "sla", "value": "950"}), true),
            (json!({"key": "sla"}), false),
            (
                json!({"key": "sla", "operator": "Gt", "value": "900"}),
                true,
            ),
            (
                json!({"key": "sla", "operator": "Gt", "value": "950"}),
                false,
            ),
            (
                json!({"key": "sla", "operator": "Lt", "value": "1000"}),
                true,
            ),
            (json!({"key": "sla", "operator": "Lt", "value": "x"}), false),
        ] {
            let pod = from_value(json!({"tolerations": [toleration]})).unwrap();
            assert_eq!(tolerates(&pod, &taint), is_tolerated, "{toleration}");
        }
    }
}
