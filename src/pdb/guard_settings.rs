//! The annotations that tune a guarded PDB.

use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;

use crate::{
    k8s::objects::{Node, Pdb},
    names,
};

pub const DEFAULT_REPLACEMENT_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
/// Of a wrong value, as much as a message shows.
const LONGEST_QUOTE: usize = 80;

/// How long a reserved node that is deleted keeps its place.
pub fn replacement_timeout(pdb: &Pdb) -> SignedDuration {
    let stated = pdb.metadata.annotations.replacement_timeout.as_deref();
    stated
        .and_then(duration)
        .unwrap_or(DEFAULT_REPLACEMENT_TIMEOUT)
}

/// The annotations that are set, each with the node label that it names.
pub fn zone_labels(pdb: &Pdb) -> impl Iterator<Item = (&'static str, &str)> {
    let annotations = &pdb.metadata.annotations;
    [
        (names::ONE_AT_A_TIME_ANNOTATION, &annotations.one_at_a_time),
        (names::LIMIT_PER_ANNOTATION, &annotations.limit_per),
    ]
    .into_iter()
    .filter_map(|(annotation, label)| Some((annotation, label.as_deref()?)))
}

/// Those of these labels that the node has, with their values.
pub fn zones_of(pdb: &Pdb, node: &Node) -> impl Iterator<Item = (String, String)> {
    zone_labels(pdb)
        .filter_map(|(_, label)| Some((label.into(), node.metadata.labels.get(label)?.into())))
}

/// In words, what is wrong with the annotation that sets a node aside. It then has no effect.
pub fn mistake_on(node: &Node) -> Option<String> {
    let value = node
        .metadata
        .annotations
        .ignore_until
        .as_deref()
        .filter(|_| node.set_aside_until().is_none())?;
    Some(wrong(
        names::IGNORE_UNTIL_ANNOTATION,
        value,
        "time such as 2030-01-31T00:00:00Z",
    ))
}

fn wrong(annotation: &str, value: &str, expected: &str) -> String {
    let value: String = value.chars().take(LONGEST_QUOTE).collect();
    format!("{annotation} is {value:?}, which is no {expected}")
}

/// In words, which annotation cannot be understood.
pub fn mistake(pdb: &Pdb) -> Option<String> {
    if let Some((annotation, label)) = zone_labels(pdb).find(|(_, label)| !is_label_key(label)) {
        return Some(wrong(
            annotation,
            label,
            "label key such as topology.kubernetes.io/zone",
        ));
    }
    let timeout = pdb.metadata.annotations.replacement_timeout.as_deref()?;
    match duration(timeout) {
        Some(_) => None,
        None => Some(wrong(
            names::REPLACEMENT_TIMEOUT_ANNOTATION,
            timeout,
            "duration such as 5m or 0s",
        )),
    }
}

fn duration(text: &str) -> Option<SignedDuration> {
    let duration: kube::core::Duration = text.parse().ok()?;
    if duration.is_negative() || text.is_empty() {
        return None;
    }
    Duration::from(duration).try_into().ok()
}

fn is_label_key(key: &str) -> bool {
    let is_word = |word: &str, is_allowed: fn(char) -> bool| {
        let is_edge = |letter: char| letter.is_ascii_alphanumeric();
        word.starts_with(is_edge) && word.ends_with(is_edge) && word.chars().all(is_allowed)
    };
    let in_name = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let in_prefix = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-');
    let is_name = |name: &str| name.len() <= 63 && is_word(name, in_name);
    match key.split_once('/') {
        Some((prefix, name)) => {
            prefix.len() <= 253
                && prefix.split('.').all(|part| is_word(part, in_prefix))
                && is_name(name)
        }
        None => is_name(key),
    }
}

#[test]
fn a_value_that_is_not_understood_is_named() {
    let is_named = |annotation: &str, value: &str| {
        let pdb = serde_json::json!({"metadata": {"annotations": {annotation: value}}});
        mistake(&serde_json::from_value(pdb).unwrap())
            .is_some_and(|words| words.starts_with(annotation))
    };
    for label in ["zone", "Pool_1", "topology.kubernetes.io/zone"] {
        assert!(!is_named(names::LIMIT_PER_ANNOTATION, label), "{label}");
    }
    for label in [
        "",
        "zone=a",
        "zone ",
        "a/b/c",
        "/zone",
        "Example.com/zone",
        "a..b/zone",
        "-a",
    ] {
        assert!(is_named(names::ONE_AT_A_TIME_ANNOTATION, label), "{label}");
    }
    let timeouts = ["0s", "1h30m", "5", "-1s", "", "99999999999999999999999h"];
    assert_eq!(
        timeouts.map(|timeout| is_named(names::REPLACEMENT_TIMEOUT_ANNOTATION, timeout)),
        [false, false, true, true, true, true]
    );
}
