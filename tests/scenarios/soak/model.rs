//! What the cluster should look like. This shares no code with the product.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    MaxUnavailable(i64),
    MaxUnavailablePercent(i64),
    MinAvailable(i64),
    MinAvailablePercent(i64),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    pub is_tainted: bool,
    pub is_cordoned: bool,
    /// A tainted node keeps its pod until that is evicted, and then gets no other.
    pub is_bare: bool,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub nodes: BTreeMap<String, Node>,
    pub limit: Limit,
    pub is_hands_off: bool,
}

impl Model {
    fn count(&self, chosen: impl Fn(&Node) -> bool) -> i64 {
        self.nodes
            .values()
            .map(|node| i64::from(chosen(node)))
            .sum()
    }

    pub fn desired(&self) -> i64 {
        self.count(|node| !node.is_tainted)
    }

    pub fn pods(&self) -> i64 {
        self.count(|node| !node.is_bare)
    }

    pub fn needs_scale(&self) -> bool {
        !matches!(self.limit, Limit::MinAvailable(_))
    }

    pub fn linked(&self) -> i64 {
        self.count(|node| {
            self.needs_scale() && !self.is_hands_off && !node.is_bare && !node.is_cordoned
        })
    }

    pub fn must_stay(&self) -> i64 {
        let share = |percent| {
            (0..)
                .find(|pods| pods * 100 >= percent * self.pods())
                .unwrap()
        };
        match self.limit {
            Limit::MaxUnavailable(pods) => (self.pods() - pods).max(0),
            Limit::MaxUnavailablePercent(percent) => self.pods() - share(percent),
            Limit::MinAvailable(pods) => pods,
            Limit::MinAvailablePercent(percent) => share(percent),
        }
    }

    /// With every pod healthy.
    pub fn allowed(&self) -> i64 {
        (self.pods() - self.must_stay()).max(0)
    }

    pub fn numbers(&self) -> [i64; 4] {
        [self.pods(), self.pods(), self.must_stay(), self.allowed()]
    }

    pub fn kustomization(&self) -> &'static str {
        if self.is_hands_off {
            crate::HANDS_OFF
        } else {
            "manifests"
        }
    }
}
