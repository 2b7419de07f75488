//! Who is calling, from kube-apiserver's front proxy, and whether they may, from kube-apiserver itself.

mod access;
mod front_proxy;
mod trust;

use std::collections::BTreeMap;

pub use access::Authorizer;
pub use front_proxy::{FrontProxy, Peer};
pub use trust::{CONFIG_MAP, CONFIG_MAP_NAMESPACE};

#[derive(Debug, Default, PartialEq)]
pub struct User {
    name: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

impl User {
    fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }
}
