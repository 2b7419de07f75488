//! The order in which zones get their turn.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    count::{Count, Gap},
    loss::{broken_since, may_go_past_the_limit},
    room::Room,
};

/// Drains that begin within this time of each other have arrived together.
const TOGETHER: SignedDuration = SignedDuration::from_secs(20);

/// As it is stored.
pub fn began(count: &Count) -> Option<Timestamp> {
    count
        .gaps
        .iter()
        .filter_map(Gap::reservation)
        .filter_map(|reservation| reservation.turn_began)
        .min()
}

/// A node in another zone that must go first. Otherwise drains that keep arriving in one zone would keep its turn for good.
pub fn next_in_line<'a>(room: &Room<'a>, node: &'a str, now: Timestamp) -> Option<&'a str> {
    let (turns, count) = (room.turns.as_ref()?, room.count);
    if count
        .gaps
        .iter()
        .any(|gap| may_go_past_the_limit(count, gap, now))
    {
        return None;
    }
    let seen = |stored| count.cluster.first_seen(stored).unwrap_or(now);
    let own_wait = count
        .reservations
        .waits
        .get(&count.cluster.node(node)?.metadata.uid);
    let arrived = own_wait.map_or(now, |wait| seen(wait.since));
    let turn_began = began(count).map_or(Timestamp::MIN, seen);
    let first_breakage = count
        .gaps
        .iter()
        .filter_map(|gap| broken_since(count, gap, now))
        .min();

    let first = count.waits().into_iter().find(|wait| {
        let since = seen(wait.since);
        // A pod that was broken before then keeps the other zone waiting anyway.
        let is_held_by_drains = first_breakage.is_none_or(|broken| broken > since);
        wait.is_for_turn
            && is_held_by_drains
            && turns.zone_of(&wait.name) != turns.zone_of(node)
            && arrived.duration_since(since.max(turn_began)) > TOGETHER
    });
    Some(&first?.name)
}
