use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};

use crate::collections::HashSet;

/// A key and its value.
type Label = Arc<(Box<str>, Box<str>)>;

/// In the order of their keys.
#[derive(Clone, Default, Deserialize, Eq, Hash, PartialEq)]
#[serde(from = "BTreeMap<String, String>")]
pub struct Labels(Box<[Label]>);

/// Keeps each label once. Nodes have dozens, and nearly all of them in common.
#[derive(Default)]
pub struct SharedLabels(HashSet<Label>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        let at = self.0.binary_search_by(|label| (*label.0).cmp(key)).ok()?;
        Some(&self.0.get(at)?.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|label| (&*label.0, &*label.1))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }
}

impl SharedLabels {
    pub fn share(&mut self, labels: &mut Labels) {
        for label in &mut labels.0 {
            match self.0.get(label) {
                Some(shared) => *label = shared.clone(),
                None => _ = self.0.insert(label.clone()),
            }
        }
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|label| Arc::strong_count(label) > 1);
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(map: BTreeMap<String, String>) -> Self {
        let labels = map
            .into_iter()
            .map(|(key, value)| Arc::new((key.into(), value.into())));
        Self(labels.collect())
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

    #[test]
    fn a_shared_label_is_kept_once_and_only_while_it_is_used() {
        let mut shared = SharedLabels::default();
        let [first, second] = ["a", "b"].map(|name| {
            let pairs = [("name", name), ("zone", "z")];
            let map = BTreeMap::from(pairs.map(|(key, value)| (key.into(), value.into())));
            let mut labels = Labels::from(map);
            shared.share(&mut labels);
            assert!(labels.iter().eq(pairs));
            labels
        });
        assert!(Arc::ptr_eq(&first.0[1], &second.0[1]));
        assert_eq!(shared.0.len(), 3);
        drop(first);
        shared.forget_unused();
        assert_eq!(shared.0.len(), 2);
    }
}
