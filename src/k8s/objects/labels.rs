use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize, Serializer};

/// A sorted map in two allocations. For a node's labels, a `BTreeMap` takes three times the memory.
#[derive(Clone, Default, Deserialize, Eq, Hash, PartialEq)]
#[serde(from = "BTreeMap<String, String>")]
pub struct Labels {
    text: Box<str>,
    /// For each label: where its key starts, where its value starts, and where that ends.
    spans: Box<[[u32; 3]]>,
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        let at = self
            .spans
            .binary_search_by(|span| self.label(span).0.cmp(key))
            .ok()?;
        Some(self.label(self.spans.get(at)?).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.spans.iter().map(|span| self.label(span))
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }

    fn label(&self, span: &[u32; 3]) -> (&str, &str) {
        let [key, value, end] = span.map(|at| at as usize);
        (
            self.text.get(key..value).unwrap_or_default(),
            self.text.get(value..end).unwrap_or_default(),
        )
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(map: BTreeMap<String, String>) -> Self {
        let mut text =
            String::with_capacity(map.iter().map(|(key, value)| key.len() + value.len()).sum());
        let mut append = |part: &str| {
            text.push_str(part);
            u32::try_from(text.len()).unwrap_or(u32::MAX)
        };
        let spans = map
            .iter()
            .map(|(key, value)| [append(""), append(key), append(value)])
            .collect();
        Self {
            text: text.into(),
            spans,
        }
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::tests::jumbles;

    #[test]
    fn it_holds_what_a_map_holds() {
        let words: Vec<String> = jumbles(&["a", "b", "é", ""]).take(600).collect();
        for words in words.chunks(12) {
            let map: BTreeMap<_, _> = words[..8]
                .chunks(2)
                .map(|pair| (pair[0].clone(), pair[1].clone()))
                .collect();
            let labels = Labels::from(map.clone());
            assert_eq!(labels.to_map(), map);
            assert!(
                words
                    .iter()
                    .all(|key| labels.get(key) == map.get(key).map(String::as_str))
            );
        }
    }
}
