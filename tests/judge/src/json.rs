//! Shorthand for reading JSON. Anything absent reads as empty or zero, as it does in Go.

use serde_json::Value;

pub trait Json {
    fn text(&self) -> &str;
    fn int(&self) -> i64;
    fn items(&self) -> &[Value];
    fn name(&self) -> &str;
    fn uid(&self) -> &str;
    fn condition(&self, kind: &str) -> &Value;
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn int(&self) -> i64 {
        self.as_i64().unwrap_or_default()
    }

    fn items(&self) -> &[Self] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn condition(&self, kind: &str) -> &Self {
        self["status"]["conditions"]
            .items()
            .iter()
            .find(|condition| condition["type"] == kind)
            .unwrap_or(&Self::Null)
    }
}

pub fn is_healthy(pod: &Value) -> bool {
    pod.condition("Ready")["status"] == "True" && !is_terminating(pod)
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub fn is_linked(pod: &Value) -> bool {
    let mut owners = pod["metadata"]["ownerReferences"].items().iter();
    owners.any(|owner| owner["apiVersion"] == "daemonset-scale.io/v1")
}

pub fn is_guard_pod(pod: &Value) -> bool {
    pod.name().starts_with("daemonset-scale-guard-")
}

/// The reference to the DaemonSet that controls it.
pub fn daemonset_of(pod: &Value) -> Option<&Value> {
    let mut owners = pod["metadata"]["ownerReferences"].items().iter();
    owners.find(|owner| owner["kind"] == "DaemonSet" && owner["controller"] == true)
}

/// One of ours, named without its prefix.
pub fn annotation<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    let mut all = object["metadata"]["annotations"].as_object()?.iter();
    all.find(|(key, _)| key.strip_prefix("daemonset-scale.io/") == Some(name))?
        .1
        .as_str()
}

pub fn has_labels(object: &Value, wanted: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    wanted
        .as_object()
        .into_iter()
        .flatten()
        .all(|(key, value)| labels[key] == *value)
}

/// Takes a pod or a pod template. Only `matchLabels` is understood.
pub fn selects(pdb: &Value, pod: &Value) -> bool {
    has_labels(pod, &pdb["spec"]["selector"]["matchLabels"])
}

pub fn has_taint(node: &Value, keys: &[&str]) -> bool {
    node["spec"]["taints"]
        .items()
        .iter()
        .any(|taint| keys.contains(&taint["key"].text()))
}

pub fn needs_scale(pdb: &Value) -> bool {
    !pdb["spec"]["maxUnavailable"].is_null() || pdb["spec"]["minAvailable"].is_string()
}

/// How many of that many pods a PDB's spec wants healthy.
pub fn desired_healthy(spec: &Value, expected: i64) -> i64 {
    let scaled = |amount: &Value| match amount.text().strip_suffix('%') {
        Some(percent) => (percent.parse::<i64>().expect("a percentage") * expected + 99) / 100,
        None => amount.int(),
    };
    match &spec["maxUnavailable"] {
        Value::Null => scaled(&spec["minAvailable"]),
        most => (expected - scaled(most)).max(0),
    }
}

/// By its own annotations, and not by a DaemonSet's.
pub fn asks_for_guard(object: &Value) -> bool {
    annotation(object, "guard-drains") == Some("true")
        || annotation(object, "one-at-a-time").is_some()
        || annotation(object, "limit-per").is_some()
}

/// The uids of the nodes that the guard's ConfigMap lists as reserved.
pub fn reserved_uids(config_map: &Value) -> Vec<String> {
    let stored: Value =
        serde_json::from_str(config_map["data"]["reservations"].text()).unwrap_or_default();
    let nodes = stored["nodes"].as_object().into_iter().flatten();
    nodes
        .map(|(key, node)| node["uid"].as_str().unwrap_or(key).into())
        .collect()
}
