//! The network of a cluster with real nodes: the bridge `bN` has 10.N.0.1, and each node hangs on it by a veth.

use std::{
    process::Command,
    sync::atomic::{AtomicU8, Ordering},
};

use crate::process::run;

/// Panics if `ip` refuses.
pub fn ip(arguments: &str) {
    run(Command::new("ip").args(arguments.split_whitespace())).success();
}

/// Returns its number.
pub fn create() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    // The script sets this once it is inside namespaces of its own.
    assert!(
        std::env::var_os("TESTBED_NODES").is_some(),
        "real nodes run only under scripts/test-nodes"
    );
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    ip(&format!(
        "link add b{number} address 02:00:00:00:00:{number:02x} type bridge"
    ));
    ip(&format!("address add 10.{number}.0.1/24 dev b{number}"));
    ip(&format!("link set b{number} up"));
    number
}
