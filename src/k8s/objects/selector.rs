//! Label selectors, matched and printed as apimachinery does it.
//!
//! kube's own selector drops repeated values and has no `Gt` or `Lt`, which node affinity needs.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::labels::Labels;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    match_labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        labels.include(&self.match_labels)
            && self
                .match_expressions
                .iter()
                .all(|requirement| requirement.admits(labels.get(&requirement.key)))
    }

    /// Whether it would match, but for slips of the finger in its `matchLabels`.
    pub fn nearly_matches(&self, labels: &Labels) -> bool {
        let is_near = |ours: &str, theirs: &str| {
            strsim::damerau_levenshtein(ours, theirs) <= (ours.len() / 4).min(2)
        };
        let is_met = |(key, value)| {
            labels.iter().any(|(their_key, their_value)| {
                is_near(key, their_key) && is_near(value, their_value)
            })
        };
        !self.match_labels.is_empty() && self.match_labels.iter().all(is_met)
    }
}

impl Requirement {
    /// `value` is what the object has under the key, if anything.
    pub fn admits(&self, value: Option<&str>) -> bool {
        let listed = value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let number = |text: Option<&str>| text?.parse::<i64>().ok();
        let numbers = || number(value).zip(number(self.values.first().map(String::as_str)));
        match self.operator.as_str() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(have, bound)| have > bound),
            "Lt" => numbers().is_some_and(|(have, bound)| have < bound),
            _ => false,
        }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut values = self.values.clone();
        values.sort();
        let key = &self.key;
        let values = values.join(",");
        match self.operator.as_str() {
            "Exists" => write!(out, "{key}"),
            "DoesNotExist" => write!(out, "!{key}"),
            "Gt" => write!(out, "{key}>{values}"),
            "Lt" => write!(out, "{key}<{values}"),
            set => write!(out, "{key} {} ({values})", set.to_lowercase()),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let labels = self
            .match_labels
            .iter()
            .map(|(key, value)| (key, format!("{key}={value}")));
        let expressions = self
            .match_expressions
            .iter()
            .map(|requirement| (requirement.key.as_str(), requirement.to_string()));
        let mut terms: Vec<_> = labels.chain(expressions).collect();
        terms.sort_by_key(|(key, _)| *key);
        out.write_str(
            &terms
                .into_iter()
                .map(|(_, term)| term)
                .collect::<Vec<_>>()
                .join(","),
        )
    }
}
