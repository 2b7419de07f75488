//! What a count leaves room for: under the PDB's limit, and in its zones.

use super::{
    count::Count,
    guard_settings,
    numbers::Numbers,
    zones::{Tally, Zone, Zones},
};
use crate::{collections::HashMap, k8s::objects::Limit};

/// A node's zone among a room's `turns`, and among its `shares`.
pub type NodeZones<'a> = (Option<Zone<'a>>, Option<Zone<'a>>);

#[derive(Clone)]
pub struct Room<'a> {
    pub count: &'a Count<'a>,
    pub limit: Option<Limit>,
    whole: Tally,
    /// Nodes may be down in only one of these.
    pub turns: Option<Zones<'a>>,
    /// The limit also applies inside each of these.
    pub shares: Option<Zones<'a>>,
    /// In words, what is wrong with the PDB's annotations. It then has no room.
    pub mistake: Option<String>,
}

/// Why something cannot go down.
#[derive(Debug, PartialEq)]
pub enum Shortage<'a> {
    NoLimit,
    Mistake,
    /// Another zone than this one has nodes down.
    Turn {
        own: Zone<'a>,
    },
    /// Too few would be left, in this zone or in all.
    Limit {
        zone: Option<Zone<'a>>,
        needed: i64,
        remaining: i64,
    },
}

impl<'a> Room<'a> {
    pub fn of(count: &'a Count<'a>) -> Self {
        let mut room = Self {
            count,
            limit: count.pdb.limit(),
            whole: Tally {
                up: count.healthy(),
                down: count.expected - count.healthy(),
            },
            turns: None,
            shares: None,
            mistake: None,
        };
        if !count.is_guarded {
            return room;
        }
        room.mistake = guard_settings::mistake(count.pdb);
        if room.mistake.is_some() || count.cluster.nodes().is_none() {
            return room;
        }

        let annotations = &count.pdb.metadata.annotations;
        room.turns = annotations
            .one_at_a_time
            .as_deref()
            .map(|label| Zones::of(count, label));
        room.shares = annotations
            .limit_per
            .as_deref()
            .map(|label| Zones::of(count, label));
        let unknown = room
            .turns
            .iter()
            .chain(&room.shares)
            .find(|zones| zones.is_label_unknown());
        room.mistake =
            unknown.map(|zones| format!("none of its nodes has the label {}", zones.label));
        room
    }

    /// The first of its [`Self::shortages`].
    pub fn shortage(&self, node: Option<&'a str>, cost: i64) -> Option<Shortage<'a>> {
        self.shortages(self.zones_of(node), cost).next()
    }

    /// None if the PDB holds with `cost` more replicas down in these zones.
    pub fn shortages(
        &self,
        (turn, share): NodeZones<'a>,
        cost: i64,
    ) -> impl Iterator<Item = Shortage<'a>> {
        let over_the_limit = |zone, tally: Tally| {
            let (needed, remaining) = (self.needed(tally), tally.up - cost);
            (remaining < needed).then_some(Shortage::Limit {
                zone,
                needed,
                remaining,
            })
        };
        let is_anothers_turn = |own: &Zone| {
            self.turns
                .iter()
                .flat_map(|turns| &turns.disrupted)
                .any(|zone| zone != own)
        };
        [
            self.limit.is_none().then_some(Shortage::NoLimit),
            self.mistake.is_some().then_some(Shortage::Mistake),
            turn.filter(is_anothers_turn)
                .map(|own| Shortage::Turn { own }),
            over_the_limit(None, self.whole),
            self.shares
                .as_ref()
                .zip(share)
                .and_then(|(shares, zone)| over_the_limit(Some(zone), shares.tally(zone))),
        ]
        .into_iter()
        .flatten()
    }

    pub fn zones_of(&self, node: Option<&'a str>) -> NodeZones<'a> {
        let zone_in = |zones: &Option<Zones<'a>>| Some(zones.as_ref()?.zone_of(node?));
        (zone_in(&self.turns), zone_in(&self.shares))
    }

    /// As if that many replicas on this node went down. A negative number brings them back.
    pub fn take_down(&mut self, node: &'a str, replicas: i64) {
        self.whole.take_down(replicas);
        for zones in self.turns.iter_mut().chain(&mut self.shares) {
            zones.take_down(node, replicas);
        }
    }

    /// How many replicas the limit lets go now, in one of the `shares` or in all.
    pub fn spare_in(&self, zone: Option<Zone<'a>>) -> i64 {
        self.spare(
            self.shares
                .as_ref()
                .zip(zone)
                .map_or(self.whole, |(shares, zone)| shares.tally(zone)),
        )
    }

    /// The most replicas that could go down now, together.
    pub fn size(&self) -> i64 {
        let mut candidates = HashMap::<_, i64>::default();
        for replica in &self.count.up {
            *candidates.entry(self.zones_of(replica.node())).or_default() += 1;
        }
        candidates.retain(|zones, _| self.shortages(*zones, 1).next().is_none());

        let mut by_turn = HashMap::<_, i64>::default();
        for ((turn, share), replicas) in candidates {
            *by_turn.entry(turn).or_default() += replicas.min(self.spare_in(share));
        }
        let largest = by_turn.into_values().max().unwrap_or(0);
        largest.min(self.spare(self.whole))
    }

    /// The zone whose turn it is.
    pub fn current_zone(&self) -> Option<Zone<'a>> {
        let disrupted = &self.turns.as_ref()?.disrupted;
        disrupted.first().copied().filter(|_| disrupted.len() == 1)
    }

    /// How many replicas the limit lets go with this node when all are up.
    pub fn when_whole(&self, node: Option<&'a str>) -> i64 {
        let mut tallies = vec![self.whole];
        if let Some((shares, node)) = self.shares.as_ref().zip(node) {
            tallies.push(shares.tally(shares.zone_of(node)));
        }
        let spare = tallies.iter().map(|Tally { up, down }| {
            self.spare(Tally {
                up: up + down,
                down: 0,
            })
        });
        spare.min().unwrap_or(0)
    }

    /// A PDB that allows nothing even with every node up would stop a rollout for good.
    pub fn lets_one_pod_roll(&self, node: Option<&'a str>) -> bool {
        let is_closed = self.limit.is_none() || self.mistake.is_some();
        self.whole.down <= 0 && (is_closed || self.when_whole(node) == 0)
    }

    fn needed(&self, Tally { up, down }: Tally) -> i64 {
        Numbers::compute(self.limit.as_ref(), up + down, up).desired_healthy
    }

    fn spare(&self, tally: Tally) -> i64 {
        (tally.up - self.needed(tally)).max(0)
    }
}
