//! A shortage in words: what uses the PDB up, and what would free a place.

use std::collections::BTreeSet;

use super::{
    count::{Cause, Count, Gap},
    guard_settings,
    loss::Loss,
    room::{Room, Shortage},
    scale,
    zones::{Zone, Zones},
};
use crate::{
    names,
    text::{counted, some_of},
};

impl<'a> Room<'a> {
    pub fn in_words(&self, shortage: &Shortage<'a>, loss: &Loss) -> String {
        let cost = loss.cost;
        let limit = self
            .count
            .pdb
            .limit()
            .map(|limit| limit.to_string())
            .unwrap_or_default();
        let (rule, gaps) = match *shortage {
            Shortage::NoLimit => {
                return "The disruption budget sets no limit, so it allows no disruption.".into();
            }
            Shortage::Mistake => {
                let mistake = self.mistake.as_deref().unwrap_or_default();
                return format!(
                    "The disruption budget allows nothing until its annotation is corrected: {mistake}."
                );
            }
            Shortage::Turn(zone) => (
                format!(
                    "Only one {} may be down at a time, and {zone} is.",
                    label_of(&self.turns)
                ),
                self.gaps_in(&self.turns, Some(zone)),
            ),
            Shortage::Limit {
                zone,
                needed,
                remaining,
            } => {
                let there = zone
                    .map(|zone| format!(" in {} {zone}", label_of(&self.shares)))
                    .unwrap_or_default();
                let needed = counted(needed, "healthy pod");
                (
                    format!("With {limit} it needs {needed}{there}, and would have {remaining}."),
                    self.gaps_in(&self.shares, zone),
                )
            }
        };
        let remedy = if cost > 1 && cost > self.when_whole(None) {
            format!(
                "This node has {cost} of its pods, which the disruption budget never lets go at once. \
                 Widen the limit, or give each DaemonSet a PDB of its own."
            )
        } else {
            remedy(self.count, &gaps)
        };
        format!(
            "{rule}{} {remedy}{}",
            gaps_in_words(&gaps),
            self.advice_for_a_drain(shortage, loss)
        )
    }

    fn advice_for_a_drain(&self, shortage: &Shortage, loss: &Loss) -> String {
        let (count, mut advice) = (self.count, String::new());
        if loss.is_of_a_node && loss.cost == 0 {
            advice += " This node may also go once its own pod has been unhealthy for 5 minutes.";
        }
        let is_cordoned = |name| {
            count
                .cluster
                .node(name)
                .is_some_and(|node| node.spec.unschedulable)
        };
        let mut others = count
            .up
            .iter()
            .filter_map(|replica| replica.node())
            .filter(|other| Some(*other) != loss.node);
        let may_be_a_whole_pool = loss.is_of_a_node
            && count.gaps.iter().any(|gap| gap.reservation().is_some())
            && others.any(is_cordoned);
        if matches!(shortage, Shortage::Limit { .. })
            && count.pdb.needs_scale()
            && may_be_a_whole_pool
        {
            advice += " To drain a whole pool before any of its nodes is deleted, use an integer minAvailable.";
        }
        advice
    }

    fn gaps_in(&self, zones: &Option<Zones<'a>>, zone: Option<Zone<'a>>) -> Vec<&'a Gap<'a>> {
        let mut gaps = Vec::from_iter(&self.count.gaps);
        if let Some((zones, zone)) = zones.as_ref().zip(zone) {
            gaps.retain(|gap| zones.zones_down_with(gap).contains(&zone));
        }
        gaps
    }
}

fn label_of<'a>(zones: &Option<Zones<'a>>) -> &'a str {
    zones.as_ref().map_or("", |zones| zones.label)
}

fn gaps_in_words(gaps: &[&Gap]) -> String {
    let [
        mut reserved,
        mut replacing,
        mut unhealthy,
        mut warming,
        mut empty,
    ] = [const { BTreeSet::new() }; 5];
    let mut lacking = String::new();
    for gap in gaps {
        let name = gap
            .daemonset
            .map_or("", |daemonset| &daemonset.metadata.name);
        match gap.cause {
            Cause::Reserved(node) => {
                reserved.insert(node.name.clone());
            }
            Cause::Replacing(node) => {
                replacing.insert(node.name.clone());
            }
            Cause::Unhealthy(replica) => {
                unhealthy.insert(replica.to_string());
            }
            Cause::Warming(replica) => {
                warming.insert(replica.to_string());
            }
            Cause::NoPod(node) => {
                empty.insert(node.to_owned());
            }
            Cause::BelowFloor(nodes) => {
                let floor = gap.daemonset.and_then(scale::floor).unwrap_or_default();
                let nodes = counted(nodes, "node");
                lacking += &format!(
                    " DaemonSet {name} is {nodes} below {}={floor}.",
                    names::FLOOR_ANNOTATION
                );
            }
            Cause::Unseen(nodes) => {
                lacking += &format!(" DaemonSet {name} lacks {}.", counted(nodes, "pod"))
            }
        }
    }

    let mut words = String::new();
    for (what, names) in [
        ("Being drained", reserved),
        ("Deleted and not yet replaced", replacing),
        ("Not healthy", unhealthy),
        ("Within minReadySeconds", warming),
        ("No pod on", empty),
    ] {
        if !names.is_empty() {
            words += &format!(" {what}: {}.", some_of(&Vec::from_iter(names)));
        }
    }
    words + &lacking
}

fn remedy(count: &Count, gaps: &[&Gap]) -> String {
    let reservation_of = |gap: &&Gap| {
        let reservation = gap.reservation()?;
        Some((
            reservation.since,
            reservation.name.clone(),
            matches!(gap.cause, Cause::Replacing(_)),
        ))
    };
    let event = match gaps.iter().filter_map(reservation_of).min() {
        Some((since, node, false)) => {
            format!(
                "{node}, reserved since {since:.0}, is uncordoned and back, or is deleted and replaced"
            )
        }
        Some((since, node, true)) => format!(
            "{node}, reserved since {since:.0}, has a replacement, or {:#} after its deletion",
            guard_settings::replacement_timeout(count.pdb)
        ),
        None if gaps.is_empty() => "its limit is widened, or it has more healthy pods".into(),
        None if gaps
            .iter()
            .all(|gap| matches!(gap.cause, Cause::BelowFloor(_))) =>
        {
            "nodes are added, or the floor is lowered".into()
        }
        None => "those pods are healthy".into(),
    };
    format!("The disruption budget gains room when {event}.")
}
