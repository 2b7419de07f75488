use std::{
    collections::BTreeMap,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use serde::{Deserialize, Serialize, Serializer};

use crate::collections::HashSet;

/// A key and its value.
type Label = Arc<(Box<str>, Box<str>)>;

#[derive(Clone, Default, Deserialize, Eq, Hash, PartialEq)]
#[serde(from = "BTreeMap<String, String>")]
pub struct Labels {
    /// In the order of their keys.
    sorted: Box<[Label]>,
    /// Each label sets the bit that its hash picks. Every selector meets every pod, and this rules out most at once.
    bits: u64,
}

/// Keeps each label once. Nodes have dozens, and nearly all of them in common.
#[derive(Default)]
pub struct SharedLabels(HashSet<Label>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        let at = self
            .sorted
            .binary_search_by(|label| (*label.0).cmp(key))
            .ok()?;
        Some(&self.sorted.get(at)?.1)
    }

    pub fn include(&self, others: &Self) -> bool {
        others.bits & !self.bits == 0
            && others
                .iter()
                .all(|(key, value)| self.get(key) == Some(value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.sorted.iter().map(|label| (&*label.0, &*label.1))
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }
}

impl SharedLabels {
    pub fn share(&mut self, labels: &mut Labels) {
        for label in &mut labels.sorted {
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
        let bit = |label| 1 << (BuildHasherDefault::<DefaultHasher>::new().hash_one(label) % 64);
        let bits = map.iter().fold(0, |bits, label| bits | bit(label));
        let sorted = map
            .into_iter()
            .map(|(key, value)| Arc::new((key.into(), value.into())));
        Self {
            sorted: sorted.collect(),
            bits,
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

    #[test]
    fn labels_include_just_their_own_whichever_bits_collide() {
        let numbered = |numbers: std::ops::Range<u32>| {
            let labels = numbers.map(|number| (format!("k{number}"), number.to_string()));
            Labels::from(BTreeMap::from_iter(labels))
        };
        let labels = numbered(0..100);
        for first in 0..200 {
            assert_eq!(labels.include(&numbered(first..first + 2)), first < 99);
        }
        assert!(labels.include(&Labels::default()));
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
        assert!(Arc::ptr_eq(&first.sorted[1], &second.sorted[1]));
        assert_eq!(shared.0.len(), 3);
        drop(first);
        shared.forget_unused();
        assert_eq!(shared.0.len(), 2);
    }
}
