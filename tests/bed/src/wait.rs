//! Waiting for conditions.

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

use crate::client::Answer;

/// Long enough for the slowest recovery: a minute of discovery refresh, and then a nudge's back-off.
const PATIENCE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(100);
/// Polling is most of what a long wait costs.
const SLOWEST_POLL: Duration = Duration::from_millis(600);

/// Polls until `probe` gives `Ok`. On a timeout, its last `Err` says what was seen.
#[track_caller]
pub fn wait_for<T, Seen: Debug>(what: &str, mut probe: impl FnMut() -> Result<T, Seen>) -> T {
    let start = Instant::now();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(seen) => assert!(
                start.elapsed() < PATIENCE,
                "gave up waiting for {what}; last saw {seen:?}"
            ),
        }
        sleep((start.elapsed() / 8).clamp(POLL, SLOWEST_POLL));
    }
}

#[track_caller]
pub fn eventually<T: Debug + PartialEq<Wanted>, Wanted: Debug>(
    what: &str,
    wanted: Wanted,
    mut probe: impl FnMut() -> T,
) {
    wait_for(&format!("{what} to be {wanted:?}"), || match probe() {
        seen if seen == wanted => Ok(()),
        seen => Err(seen),
    });
}

/// Repeats a request while the server is in doubt, which is a legal answer on a busy machine. Nothing else is repeated.
#[track_caller]
pub fn decided(mut request: impl FnMut() -> Answer) -> Answer {
    wait_for("a decision", || {
        let answer = request();
        let is_in_doubt = [
            "daemonset-scale cannot decide",
            "daemonset-scale cannot count",
        ]
        .iter()
        .any(|words| answer.message().contains(words));
        if is_in_doubt { Err(answer) } else { Ok(answer) }
    })
}

/// For claims that something does not happen, which only time can show.
#[track_caller]
pub fn holds_for<T: Debug + PartialEq<Wanted>, Wanted: Debug>(
    seconds: u64,
    what: &str,
    wanted: Wanted,
    mut probe: impl FnMut() -> T,
) {
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        assert_eq!(probe(), wanted, "{what}, after {:?}", start.elapsed());
        sleep((start.elapsed() / 8).clamp(POLL * 2, SLOWEST_POLL));
    }
}
