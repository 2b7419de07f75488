//! A shortage in words: what uses the PDB up, and what would free a place.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    count::{Cause, Count, Gap},
    guard_settings,
    loss::Loss,
    room::{Room, Shortage},
    scale,
    zones::{Zone, Zones},
};
use crate::{
    k8s::objects::Node,
    names,
    text::{counted, first_of, some_of},
};

/// Of each kind of blocker.
const MOST_NAMED: usize = 5;

/// Why a node is down, in the order in which a refusal names them.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Blocker {
    Draining,
    Dead,
    BackButCordoned,
    AwaitingReplacement,
    Unhealthy,
    Warming,
    WithoutAPod,
}

impl Room<'_> {
    /// For a loss that has a shortage. It names the same blockers for every node in the same zones.
    pub fn in_words(&self, loss: &Loss) -> String {
        let (mut rules, mut lacking) = (Vec::new(), 0);
        let shortages = Vec::from_iter(self.shortages(self.zones_of(loss.node), loss.cost));
        for shortage in &shortages {
            match *shortage {
                Shortage::NoLimit => {
                    return "The disruption budget sets no limit, so it allows no disruption."
                        .into();
                }
                Shortage::Mistake => {
                    let mistake = self.mistake.as_deref().unwrap_or_default();
                    return format!(
                        "The disruption budget allows nothing until its annotation is corrected: {mistake}."
                    );
                }
                Shortage::Turn { own } => {
                    let all = self.turns.iter().flat_map(Zones::all);
                    let others =
                        Vec::from_iter(all.filter(|(zone, tally)| *zone != own && tally.down > 0));
                    lacking = others.iter().map(|(_, tally)| tally.down).sum();
                    let zones = Vec::from_iter(others.iter().map(|(zone, _)| zone.to_string()));
                    let (label, verb) = (
                        label_of(&self.turns),
                        if zones.len() == 1 { "is" } else { "are" },
                    );
                    rules.push(format!(
                        "Only one {label} may be down at a time, and {} {verb}.",
                        some_of(&zones)
                    ));
                }
                Shortage::Limit {
                    zone,
                    needed,
                    remaining,
                } => {
                    lacking = lacking.max(needed - remaining);
                    let there = zone
                        .map(|zone| format!(" in {} {zone}", label_of(&self.shares)))
                        .unwrap_or_default();
                    let limit = self
                        .limit
                        .as_ref()
                        .map(ToString::to_string)
                        .unwrap_or_default();
                    let needed = counted(needed, "healthy pod");
                    rules.push(format!(
                        "With {limit} it needs {needed}{there}, and would have {remaining}."
                    ));
                }
            }
        }

        let is_in_the_way =
            |gap: &&Gap| shortages.iter().any(|shortage| self.adds_to(shortage, gap));
        let gaps = Vec::from_iter(self.count.gaps.iter().filter(is_in_the_way));
        format!(
            "{}{} {}{}",
            rules.join(" "),
            gaps_in_words(self.count, &gaps),
            self.remedy(loss, &gaps, lacking),
            self.advice_for_a_drain(&shortages, loss)
        )
    }

    fn adds_to(&self, shortage: &Shortage, gap: &Gap) -> bool {
        let is_down_in = |zones: &Option<Zones>, is_meant: &dyn Fn(Zone) -> bool| {
            zones
                .as_ref()
                .is_some_and(|zones| zones.zones_down_with(gap).into_iter().any(is_meant))
        };
        match *shortage {
            Shortage::Turn { own } => is_down_in(&self.turns, &|zone| zone != own),
            Shortage::Limit {
                zone: Some(own), ..
            } => is_down_in(&self.shares, &|zone| zone == own),
            _ => true,
        }
    }

    /// It promises room only where one thing is in the way. `lacking` is the least number of pods that must come back.
    fn remedy(&self, loss: &Loss, gaps: &[&Gap], lacking: i64) -> String {
        let cost = loss.cost;
        if cost > 1 && cost > self.when_whole(None) {
            return format!(
                "This node has {cost} of its pods, which the disruption budget never lets go at once. \
                 Widen the limit, or give each DaemonSet a PDB of its own."
            );
        }
        let nodes = BTreeSet::from_iter(gaps.iter().map(|gap| {
            gap.reservation()
                .map(|node| node.name.as_str())
                .or(gap.node())
        }));
        let event = match gaps
            .first()
            .filter(|_| cost <= self.when_whole(loss.node))
            .map(|gap| gap.cause)
        {
            None => "its limit is widened, or it has more healthy pods".into(),
            Some(_) if nodes.len() > 1 => {
                return format!(
                    "The disruption budget needs at least {lacking} of those pods back."
                );
            }
            Some(Cause::Reserved(node)) => {
                format!(
                    "{}, reserved since {:.0}, is uncordoned and back, or is deleted and replaced",
                    node.name, node.since
                )
            }
            Some(Cause::Replacing(node)) => format!(
                "{}, reserved since {:.0}, has a replacement, or {:#} after its deletion",
                node.name,
                node.since,
                guard_settings::replacement_timeout(self.count.pdb)
            ),
            Some(Cause::BelowFloor(_)) => "nodes are added, or the floor is lowered".into(),
            Some(_) => "those pods are healthy".into(),
        };
        format!("The disruption budget gains room when {event}.")
    }

    fn advice_for_a_drain(&self, shortages: &[Shortage], loss: &Loss) -> String {
        let (count, mut advice) = (self.count, String::new());
        if loss.is_of_a_node && loss.cost == 0 {
            advice += " This node may also go once its own pod has been unhealthy for 5 minutes.";
        }
        let may_be_a_whole_pool = loss.is_of_a_node
            && count.most_cordoned > 1
            && count.gaps.iter().any(|gap| gap.reservation().is_some());
        if matches!(shortages.first(), Some(Shortage::Limit { .. }))
            && count.pdb.needs_scale()
            && may_be_a_whole_pool
        {
            advice += " To drain a whole pool before any of its nodes is deleted, use an integer minAvailable.";
        }
        advice
    }
}

fn label_of<'a>(zones: &Option<Zones<'a>>) -> &'a str {
    zones.as_ref().map_or("", |zones| zones.label)
}

fn gaps_in_words(count: &Count, gaps: &[&Gap]) -> String {
    let mut blockers = BTreeMap::<Blocker, BTreeSet<String>>::new();
    let mut lacking = String::new();
    for gap in gaps {
        let node = gap.node().and_then(|node| count.cluster.node(node));
        let daemonset = gap
            .daemonset
            .map_or("", |daemonset| &daemonset.metadata.name);
        let (blocker, name) = match gap.cause {
            _ if let Some(dead) = node.filter(|node| node.is_dead()) => {
                (Blocker::Dead, dead.metadata.name.clone())
            }
            Cause::Reserved(reserved) => {
                let is_back = |node: &Node| node.spec.unschedulable && reserved.has_rebooted(node);
                let blocker = if node.is_some_and(is_back) {
                    Blocker::BackButCordoned
                } else {
                    Blocker::Draining
                };
                (blocker, reserved.name.clone())
            }
            Cause::Replacing(reserved) => (Blocker::AwaitingReplacement, reserved.name.clone()),
            Cause::Unhealthy(replica) => (Blocker::Unhealthy, replica.to_string()),
            Cause::Warming(replica) => (Blocker::Warming, replica.to_string()),
            Cause::NoPod(node) => (Blocker::WithoutAPod, node.into()),
            Cause::BelowFloor(nodes) => {
                let floor = gap.daemonset.and_then(scale::floor).unwrap_or_default();
                lacking += &format!(
                    " DaemonSet {daemonset} is {} below {}={floor}.",
                    counted(nodes, "node"),
                    names::FLOOR_ANNOTATION
                );
                continue;
            }
            Cause::Unseen(nodes) => {
                lacking += &format!(" DaemonSet {daemonset} lacks {}.", counted(nodes, "pod"));
                continue;
            }
        };
        blockers.entry(blocker).or_default().insert(name);
    }

    let sentence = |(blocker, names): (Blocker, BTreeSet<String>)| {
        let what = match blocker {
            Blocker::Draining => "Being drained",
            Blocker::Dead => "Dead (NotReady or unreachable)",
            Blocker::BackButCordoned => "Back but still cordoned",
            Blocker::AwaitingReplacement => "Deleted and not yet replaced",
            Blocker::Unhealthy => "Not healthy",
            Blocker::Warming => "Within minReadySeconds",
            Blocker::WithoutAPod => "No pod on",
        };
        format!(" {what}: {}.", first_of(MOST_NAMED, &Vec::from_iter(names)))
    };
    blockers.into_iter().map(sentence).collect::<String>() + &lacking
}
