//! What a count leaves room for: under the PDB's limit, and in its zones.

use super::{
    count::Count,
    guard_settings,
    numbers::Numbers,
    zones::{Tally, Zone, Zones},
};
use crate::collections::HashMap;

pub struct Room<'a> {
    pub count: &'a Count<'a>,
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
    /// This other zone has nodes down.
    Turn(Zone<'a>),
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

    /// `None` if the PDB holds with `cost` more replicas down on this node.
    pub fn shortage(&self, node: Option<&'a str>, cost: i64) -> Option<Shortage<'a>> {
        if self.count.pdb.limit().is_none() {
            return Some(Shortage::NoLimit);
        }
        if self.mistake.is_some() {
            return Some(Shortage::Mistake);
        }
        if let Some((turns, node)) = self.turns.as_ref().zip(node) {
            let own = turns.zone_of(node);
            if let Some(other) = turns.disrupted.iter().find(|zone| **zone != own) {
                return Some(Shortage::Turn(*other));
            }
        }

        let over_the_limit = |zone, tally: Tally| {
            let (needed, remaining) = (self.needed(tally), tally.up - cost);
            (remaining < needed).then_some(Shortage::Limit {
                zone,
                needed,
                remaining,
            })
        };
        if let Some(shortage) = over_the_limit(None, self.whole()) {
            return Some(shortage);
        }
        let (shares, node) = self.shares.as_ref().zip(node)?;
        let zone = shares.zone_of(node);
        over_the_limit(Some(zone), shares.tally(zone))
    }

    /// The most replicas that could go down now, together.
    pub fn size(&self) -> i64 {
        let mut candidates = HashMap::<_, i64>::default();
        for replica in &self.count.up {
            let node = replica.node();
            if self.shortage(node, 1).is_none() {
                let zone_in = |zones: &Option<Zones<'a>>| Some(zones.as_ref()?.zone_of(node?));
                *candidates
                    .entry((zone_in(&self.turns), zone_in(&self.shares)))
                    .or_default() += 1;
            }
        }

        let mut by_turn = HashMap::<_, i64>::default();
        for ((turn, share), replicas) in candidates {
            let most = match self.shares.as_ref().zip(share) {
                Some((shares, zone)) => self.spare(shares.tally(zone)),
                None => replicas,
            };
            *by_turn.entry(turn).or_default() += replicas.min(most);
        }
        let largest = by_turn.into_values().max().unwrap_or(0);
        largest.min(self.spare(self.whole()))
    }

    /// The zone whose turn it is.
    pub fn current_zone(&self) -> Option<Zone<'a>> {
        match self.turns.as_ref()?.disrupted.as_slice() {
            [only] => Some(*only),
            _ => None,
        }
    }

    /// How many replicas the limit lets go with this node when all are up.
    pub fn when_whole(&self, node: Option<&'a str>) -> i64 {
        let mut tallies = vec![self.whole()];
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
        let is_closed = self.count.pdb.limit().is_none() || self.mistake.is_some();
        self.whole().down <= 0 && (is_closed || self.when_whole(node) == 0)
    }

    fn whole(&self) -> Tally {
        let up = self.count.healthy();
        Tally {
            up,
            down: self.count.expected - up,
        }
    }

    fn needed(&self, Tally { up, down }: Tally) -> i64 {
        Numbers::compute(self.count.pdb.limit().as_ref(), up + down, up).desired_healthy
    }

    fn spare(&self, tally: Tally) -> i64 {
        (tally.up - self.needed(tally)).max(0)
    }
}
