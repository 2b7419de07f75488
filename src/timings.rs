//! The timings that depend on each other, or on the manifests. The assertions at the end say how.

use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A cache that an eviction depends on is not trusted for longer than this after it was last known to be current.
pub const STALENESS_BOUND: Duration = seconds(15);
/// How long one watch of such a cache runs.
pub const WATCH_TURN: Duration = seconds(7);
/// The same two for the other watches. A turn ends before a load balancer's usual idle timeout of a minute.
pub const RELAXED_STALENESS_BOUND: Duration = seconds(110);
pub const RELAXED_WATCH_TURN: Duration = seconds(50);
/// How late a watch may end.
pub const WATCH_GRACE: Duration = seconds(5);
/// kube-apiserver queues a bookmark 2 s before a watch's timeout, on a timer with a resolution of 1 s.
pub const BOOKMARK_LEAD: Duration = seconds(3);

pub const LEASE_DURATION: Duration = seconds(15);
/// A leader that could not renew its Lease for this long stops.
pub const LEASE_GIVE_UP: Duration = seconds(10);
pub const LEASE_RENEW: Duration = seconds(4);

/// How long each webhook may take. The manifests give kube-apiserver a longer timeout for it.
pub const EVICTION_DEADLINE: Duration = seconds(4);
pub const FALLBACK_DEADLINE: Duration = Duration::from_millis(1500);
pub const CORDON_DEADLINE: Duration = seconds(9);
pub const OWNERS_DEADLINE: Duration = seconds(9);
pub const GUARD_DEADLINE: Duration = seconds(8);
pub const ROLLOUT_DEADLINE: Duration = seconds(4);

/// For the write that proves a cache, and for the watch to show it.
pub const BARRIER_TIME: Duration = seconds(3);

/// A pod that was let go keeps its entry among the reservations for this long.
pub const POD_ENTRY_LIFETIME: Duration = seconds(40);
/// Another webhook can hold the deletion that we have admitted for this long.
const LONGEST_ADMISSION: Duration = seconds(30);
/// A drain that has not asked for this long has given up. One that goes on asking is recorded again sooner.
pub const WAIT_LIFETIME: Duration = seconds(60);
pub const WAIT_RENEW: Duration = seconds(20);
/// A node that is still in service asks this often, as `kubectl drain` does. Each of its attempts is recorded.
pub const ASK_AGAIN: Duration = seconds(5);
/// For this long after its last record it goes before others, and after the second time it has given up.
pub const PLACE_IN_LINE: Duration = seconds(9);
pub const WAIT_LIFETIME_IN_SERVICE: Duration = seconds(13);
/// The least and the most time for which refusals are gathered into one write.
pub const GATHERING: (Duration, Duration) = (seconds(1), seconds(3));
/// A node whose pod has been unhealthy for this long may go past the limit.
pub const LONG_UNHEALTHY: SignedDuration = SignedDuration::from_mins(5);
/// A guarded PDB that is deleted holds its nodes for this long.
pub const TIME_TO_REPLACE_A_PDB: SignedDuration = SignedDuration::from_secs(30);

/// A call of the fallback holds the disruption controller's only worker, so it waits no longer than this.
pub const FALLBACK_PATIENCE: Duration = seconds(1);
/// A nudge makes the controller's write in flight conflict, so the next one leaves it this long to finish.
pub const TIME_TO_SYNC: Duration = seconds(1);

/// A pod that was unlinked for a cordon is not linked again for this long, unless the cordon shows first.
pub const HOLD_AFTER_UNLINK: Duration = seconds(15);
/// A new pod, which a cordon's webhook may have been too early to see, is not linked for this long.
pub const HOLD_WHEN_NEW: Duration = seconds(1);

const _: () = {
    const fn ms(duration: Duration) -> u128 {
        duration.as_millis()
    }
    // A working watch is confirmed again before its last confirmation runs out, and a stalled one is noticed by then.
    assert!(ms(BOOKMARK_LEAD) + ms(WATCH_TURN) + ms(WATCH_GRACE) <= ms(STALENESS_BOUND));
    assert!(
        ms(BOOKMARK_LEAD) + ms(RELAXED_WATCH_TURN) + ms(WATCH_GRACE) <= ms(RELAXED_STALENESS_BOUND)
    );
    // A leader gets two tries to renew, and stops before another may start.
    assert!(2 * ms(LEASE_RENEW) < ms(LEASE_GIVE_UP) && ms(LEASE_GIVE_UP) < ms(LEASE_DURATION));
    // The fallback answers in time, and is not cut short by the next nudge.
    assert!(ms(FALLBACK_PATIENCE) < ms(FALLBACK_DEADLINE));
    assert!(ms(FALLBACK_PATIENCE) <= ms(TIME_TO_SYNC));
    // By then the pod's deletion is stored, also before the barrier of a request that is still being decided.
    assert!(ms(LONGEST_ADMISSION) + ms(GUARD_DEADLINE) < ms(POD_ENTRY_LIFETIME));
    assert!(ms(BARRIER_TIME) < ms(EVICTION_DEADLINE) && ms(BARRIER_TIME) < ms(ROLLOUT_DEADLINE));
    assert!(2 * ms(WAIT_RENEW) < ms(WAIT_LIFETIME));
    // A caller that goes on asking keeps its place, and one that has gone holds up nobody for more than 15 s.
    assert!(ms(ASK_AGAIN) + ms(GATHERING.1) < ms(PLACE_IN_LINE));
    assert!(ms(GATHERING.1) + ms(PLACE_IN_LINE) < 15_000);
    // The first pod that a cordon's webhook unlinks is still held when that cordon is stored.
    assert!(ms(CORDON_DEADLINE) < ms(HOLD_AFTER_UNLINK));
};

#[test]
fn each_webhook_answers_just_before_the_charts_timeout() {
    let templates = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/chart/templates");
    let chart = ["webhooks", "guard"]
        .map(|file| std::fs::read_to_string(format!("{templates}/{file}.yaml")).unwrap())
        .concat();
    for (name, deadline) in [
        ("eviction", EVICTION_DEADLINE),
        ("fallback", FALLBACK_DEADLINE),
        ("cordon", CORDON_DEADLINE),
        ("owners", OWNERS_DEADLINE),
        ("guard", GUARD_DEADLINE),
        ("rollout", ROLLOUT_DEADLINE),
    ] {
        let (_, rest) = chart.split_once(&format!("(list . \"{name}\" ")).unwrap();
        let timeout = seconds(rest.split([')', ' ']).next().unwrap().parse().unwrap());
        assert!(
            deadline < timeout && timeout <= deadline + seconds(2),
            "{name}"
        );
    }
}
