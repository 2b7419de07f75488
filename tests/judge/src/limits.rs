//! Holds one admission to the limit and the zones of each PDB.

use std::time::Duration;

use serde_json::Value;

use crate::{
    history::{Asked, History, Life, Objects, Pod, REMOVAL_TAINTS, is_set_aside},
    json::{
        Json, annotation, asks_for_guard, daemonset_of, desired_healthy, has_labels, has_taint,
        needs_scale, selects,
    },
};

const LONG_UNHEALTHY: Duration = Duration::from_secs(300);
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(300);
const TIME_TO_REPLACE_A_PDB: Duration = Duration::from_secs(30);
/// A node that joined this long before a cordon can be the replacement.
const TIME_TO_JOIN: Duration = Duration::from_mins(15);
/// For a node that registers again to report on the pods of its predecessor.
const TIME_TO_REPORT: Duration = Duration::from_mins(3);
const TIME_TO_COUNT: Duration = Duration::from_secs(1);
const DEAD: [&str; 2] = [
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/not-ready",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disruption {
    Drain,
    Eviction,
    Rollout,
}

/// One admission, in one view that the server may have had.
struct Case<'a> {
    history: &'a History,
    disruption: Disruption,
    /// The uids of the node, and of the pod unless it is a drain.
    node: &'a str,
    pod: Option<&'a Pod>,
    asked: Asked,
    nodes: &'a Objects,
    daemonsets: &'a Objects,
}

/// One DaemonSet on one node.
struct Slot<'a> {
    /// `None` below the floor.
    node: Option<&'a Value>,
    /// Once the disruption has happened.
    is_up: bool,
    is_away: bool,
    /// Whether the disruption takes something from it that must keep to the limit.
    is_paced: bool,
}

/// Returns whether any PDB paced it. It passes if it was right in any one view.
pub fn check(history: &History, disruption: Disruption, uid: &str) -> Result<bool, String> {
    let pod = history.pods.get(uid);
    let Some(&asked) = history
        .asked
        .get(uid)
        .filter(|_| pod.is_some() || disruption == Disruption::Drain)
    else {
        return Ok(false);
    };
    let node = pod.map_or(uid, |pod| &pod.node);
    if pod.is_some() && (history.reserved.contains(node) || history.away.contains_key(node)) {
        return Ok(false);
    }
    let mut first_breach = None;
    // The server knows of the node that it is asked about, and of a DaemonSet whose pods it has seen.
    let knows = |view: &Objects, uid: &str| view.values().any(|(object, _)| object.uid() == uid);
    let is_up = |pod: &&Pod| {
        pod.healthy
            .iter()
            .any(|(from, until)| *from < asked.at && *until > history.now)
    };
    let owners = Vec::from_iter(
        history
            .pods
            .values()
            .filter(is_up)
            .filter_map(|pod| daemonset_of(&pod.object)),
    );
    for nodes in history
        .nodes
        .since(asked.view_from)
        .filter(|view| pod.is_some() || knows(view, node))
    {
        for daemonsets in history
            .daemonsets
            .since(asked.view_from)
            .filter(|view| owners.iter().all(|owner| knows(view, owner["uid"].text())))
        {
            for pdbs in history.pdbs.since(asked.view_from) {
                let case = Case {
                    history,
                    disruption,
                    node,
                    pod,
                    asked,
                    nodes,
                    daemonsets,
                };
                let mut verdicts = pdbs
                    .values()
                    .map(|(pdb, deleted_at)| case.under(pdb, *deleted_at));
                match verdicts.try_fold(false, |any, verdict| Ok(verdict? || any)) {
                    Ok(is_paced) => return Ok(is_paced),
                    Err(breach) => first_breach = first_breach.or(Some::<String>(breach)),
                }
            }
        }
    }
    let name = history.name_of(uid);
    first_breach.map_or(Ok(false), |breach| {
        Err(format!("{disruption:?} of {name} broke {breach}"))
    })
}

impl Slot<'_> {
    fn in_words(&self) -> String {
        format!(
            "{}{}",
            self.node.map_or("a missing node", Value::name),
            if self.is_away { " (drained)" } else { "" }
        )
    }
}

fn floor(daemonset: &Value) -> usize {
    annotation(daemonset, "min-replicas")
        .and_then(|floor| floor.parse().ok())
        .unwrap_or(0)
}

fn is_of(pod: &Pod, daemonset: &Value) -> bool {
    daemonset_of(&pod.object).is_some_and(|owner| owner["uid"] == daemonset.uid())
}

fn existing(objects: &Objects) -> impl Iterator<Item = &Value> {
    objects
        .values()
        .filter(|(_, deleted_at)| deleted_at.is_none())
        .map(|(object, _)| &**object)
}

impl<'a> Case<'a> {
    fn under(&self, pdb: &Value, deleted_at: Option<Duration>) -> Result<bool, String> {
        let daemonsets = Vec::from_iter(existing(self.daemonsets).filter(|daemonset| {
            daemonset["metadata"]["namespace"] == pdb["metadata"]["namespace"]
                && selects(pdb, &daemonset["spec"]["template"])
        }));
        let is_guarded =
            asks_for_guard(pdb) || daemonsets.iter().any(|daemonset| asks_for_guard(daemonset));
        let is_marked = annotation(pdb, "nudged-at").is_some();
        let applies = match (self.disruption, deleted_at) {
            (Disruption::Drain | Disruption::Rollout, Some(at)) => {
                is_guarded
                    && !self.history.may_forget
                    && self.history.now < at + TIME_TO_REPLACE_A_PDB
            }
            (_, Some(_)) => false,
            (Disruption::Eviction, _) => {
                asks_for_guard(pdb) || is_marked && (is_guarded || needs_scale(pdb))
            }
            _ => is_guarded,
        };
        if !applies {
            return Ok(false);
        }

        let slots = Vec::from_iter(
            daemonsets
                .iter()
                .flat_map(|daemonset| self.slots(pdb, daemonset, is_guarded)),
        );
        let Some(own) = slots.iter().find(|slot| slot.is_paced) else {
            return Ok(false);
        };
        let breach = |rule: String| {
            let down = Vec::from_iter(slots.iter().filter(|slot| !slot.is_up).map(Slot::in_words));
            Err(format!(
                "{rule} of PDB {}, with these of {} down: {}",
                pdb.name(),
                slots.len(),
                down.join(", ")
            ))
        };
        let is_within_limit = |is_chosen: &dyn Fn(&Slot) -> bool| {
            let chosen = || slots.iter().filter(|slot| is_chosen(slot));
            chosen().filter(|slot| slot.is_up).count() as i64
                >= desired_healthy(&pdb["spec"], chosen().count() as i64)
        };
        let shares_zone = |slot: &Slot, label: &str| {
            let zone = |slot: &Slot| {
                Some(
                    slot.node?["metadata"]["labels"][label]
                        .as_str()
                        .unwrap_or(slot.node?.name())
                        .to_owned(),
                )
            };
            zone(slot) == zone(own)
        };

        let allows_nothing = |is_chosen: &dyn Fn(&Slot) -> bool| {
            let size = slots.iter().filter(|slot| is_chosen(slot)).count() as i64;
            desired_healthy(&pdb["spec"], size) >= size
        };
        if self.disruption == Disruption::Rollout
            && slots.iter().filter(|slot| !slot.is_up).count() == 1
            && (allows_nothing(&|_| true)
                || annotation(pdb, "limit-per")
                    .is_some_and(|label| allows_nothing(&|slot| shares_zone(slot, label))))
        {
            return Ok(true);
        }
        if !is_within_limit(&|_| true) {
            return breach("the limit".into());
        }
        if let Some(label) = annotation(pdb, "limit-per")
            && !is_within_limit(&|slot| shares_zone(slot, label))
        {
            return breach(format!("the limit per {label}"));
        }
        // The server may still keep a deleted node's place in its zone, where this count has a node below the floor.
        let mut reserved = self
            .history
            .reserved
            .iter()
            .filter_map(|uid| self.history.lives.get(uid));
        let is_below_floor = |daemonset: &&Value| {
            let selector = &daemonset["spec"]["template"]["spec"]["nodeSelector"];
            existing(self.nodes)
                .filter(|node| has_labels(node, selector))
                .count()
                < floor(daemonset)
        };
        let is_floor_certain =
            reserved.all(|life| life.deleted_at.is_none()) && daemonsets.iter().any(is_below_floor);
        if let Some(label) = annotation(pdb, "one-at-a-time")
            && slots.iter().any(|slot| {
                !slot.is_up
                    && (slot.node.is_some() || is_floor_certain)
                    && !shares_zone(slot, label)
            })
        {
            return breach(format!("one {label} at a time"));
        }
        Ok(true)
    }

    fn slots(&self, pdb: &Value, daemonset: &Value, is_guarded: bool) -> Vec<Slot<'a>> {
        // Without the guard it is as for any workload: a PDB finds a DaemonSet only through its pods.
        let mut pods = self.history.pods.values();
        if !is_guarded
            && !pods
                .any(|pod| is_of(pod, daemonset) && pod.bound_at < self.asked.at && !pod.is_deleted)
        {
            return Vec::new();
        }
        let mut slots = Vec::from_iter(
            existing(self.nodes).filter_map(|node| self.slot(pdb, daemonset, node, is_guarded)),
        );
        if is_guarded {
            slots.extend(self.unreplaced(pdb, daemonset));
        }
        while needs_scale(pdb) && slots.len() < floor(daemonset) {
            slots.push(Slot {
                node: None,
                is_up: false,
                is_away: false,
                is_paced: false,
            });
        }
        let is_left_out = |node: &Value| {
            is_set_aside(node) && existing(self.nodes).any(|other| other.uid() == node.uid())
        };
        slots.retain(|slot| slot.is_up || slot.is_paced || !slot.node.is_some_and(is_left_out));
        slots
    }

    /// Those of an earlier DaemonSet of its name too, and on an earlier node of its name.
    fn pods_on(&self, daemonset: &Value, node: &Value) -> Vec<&'a Pod> {
        let is_there = |pod: &&Pod| {
            pod.object["spec"]["nodeName"] == node.name()
                && daemonset_of(&pod.object).is_some_and(|owner| owner["name"] == daemonset.name())
        };
        self.history.pods.values().filter(is_there).collect()
    }

    /// `None` if the DaemonSet need not count this node.
    fn slot(
        &self,
        pdb: &Value,
        daemonset: &Value,
        node: &'a Value,
        is_guarded: bool,
    ) -> Option<Slot<'a>> {
        let history = self.history;
        let mut pods = self.pods_on(daemonset, node);
        let had_a_pod = pods
            .iter()
            .any(|pod| pod.bound_at < self.asked.at && pod.node == node.uid());
        pods.retain(|pod| is_of(pod, daemonset));

        // What failed while the request was on its way may have been up when it was decided.
        let is_unpaced_news =
            |uid: &str, at: Duration| at > self.asked.at && !history.paced.contains(uid);
        let warm_up = Duration::from_secs(if is_guarded {
            daemonset["spec"]["minReadySeconds"].int() as u64
        } else {
            0
        });
        let is_from_predecessor = |pod: &Pod, healthy_from: Duration| {
            let deleted_at = history
                .lives
                .get(&pod.node)
                .and_then(|life| life.deleted_at);
            is_guarded
                && pod.node != node.uid()
                && history.away.contains_key(&pod.node)
                && deleted_at
                    .is_some_and(|at| healthy_from < at && history.now < at + TIME_TO_REPORT)
        };
        let is_up = |pod: &Pod| {
            pod.healthy.iter().any(|(from, until)| {
                *from + warm_up <= history.now
                    && is_unpaced_news(pod.object.uid(), *until)
                    && !is_from_predecessor(pod, *from)
            })
        };
        let away = history
            .away
            .get(node.uid())
            .filter(|away| is_guarded && !away.is_lost && !is_unpaced_news(node.uid(), away.since));
        let is_hit = |pod: &Pod| {
            self.pod
                .map_or(node.uid() == self.node, |own| std::ptr::eq(own, pod))
        };
        let stays_up = away.is_none() && pods.iter().any(|pod| is_up(pod) && !is_hit(pod));

        let is_selected = has_labels(node, &daemonset["spec"]["template"]["spec"]["nodeSelector"]);
        let is_being_removed =
            is_guarded && has_taint(node, &REMOVAL_TAINTS) && history.was_guarded(node.uid());
        let is_on_its_way_out = (is_being_removed && is_selected || away.is_some())
            && self
                .unhealthy_for(&pods)
                .is_none_or(|time| time < LONG_UNHEALTHY);
        let should_have_one =
            is_selected && node["spec"]["taints"].items().is_empty() || is_on_its_way_out;
        let has_one = pods.iter().any(|pod| !pod.is_deleted);
        let is_counted =
            pods.iter().any(|pod| is_up(pod)) || had_a_pod && (has_one || should_have_one);
        if !is_counted {
            return None;
        }

        let is_own = node.uid() == self.node
            && self
                .pod
                .is_none_or(|_| pods.iter().any(|pod| is_hit(pod) && is_up(pod)));
        let is_past_hope =
            has_taint(node, &DEAD) || pdb["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow";
        let may_go_past_the_limit = self
            .unhealthy_for(&pods)
            .is_some_and(|time| is_past_hope || time >= LONG_UNHEALTHY);
        // One that is set aside and down is in no count.
        let is_left_out = is_set_aside(node)
            && (away.is_some()
                || self.unhealthy_for(&pods).is_some()
                || !pods.iter().any(|pod| is_up(pod)));
        let goes_anyway = self.pod.is_none() && annotation(node, "guard-drains") == Some("false");
        Some(Slot {
            node: Some(node),
            is_up: stays_up,
            is_away: away.is_some_and(|away| away.since < self.asked.at),
            is_paced: is_own && !stays_up && !may_go_past_the_limit && !goes_anyway && !is_left_out,
        })
    }

    /// For how long none of these pods had been healthy, at some moment of the request.
    fn unhealthy_for(&self, pods: &[&Pod]) -> Option<Duration> {
        let stretches = || pods.iter().flat_map(|pod| &pod.healthy);
        let moments = stretches()
            .map(|(from, _)| *from)
            .filter(|from| *from > self.asked.at)
            .chain([self.history.now]);
        let unhealthy_before = |moment: Duration| {
            let last_healthy = stretches()
                .filter(|(from, _)| *from < moment)
                .map(|(_, until)| *until)
                .max();
            moment.checked_sub(last_healthy.unwrap_or_default())
        };
        moments.filter_map(unhealthy_before).max()
    }

    /// The drained or lost nodes that are deleted, less the new nodes. Under zones, those must be in the same one.
    fn unreplaced(&self, pdb: &Value, daemonset: &Value) -> Vec<Slot<'a>> {
        let history = self.history;
        let stated = annotation(pdb, "replacement-timeout")
            .and_then(|text| text.strip_suffix('s')?.parse().ok());
        let timeout = stated.map_or(REPLACEMENT_TIMEOUT, Duration::from_secs);
        let deleted = Vec::from_iter(
            history
                .away
                .keys()
                .filter_map(|uid| history.lives.get(uid))
                .filter(|life| {
                    life.deleted_at.is_some_and(|at| history.now < at + timeout)
                        && !is_set_aside(&life.object)
                        && !existing(self.nodes).any(|node| node.uid() == life.object.uid())
                        && self.pods_on(daemonset, &life.object).iter().any(|pod| {
                            pod.node == life.object.uid()
                                && is_of(pod, daemonset)
                                && pod.bound_at + TIME_TO_COUNT < life.left_service_at
                        })
                }),
        );
        let Some(first_cordon) = deleted.iter().map(|life| life.left_service_at).min() else {
            return Vec::new();
        };
        let first_nodes = history
            .lives
            .values()
            .map(|life| life.joined_at)
            .min()
            .unwrap_or_default()
            + Duration::from_secs(1);
        let joined = history.lives.values().filter(|life| {
            life.joined_at > first_nodes.max(first_cordon.saturating_sub(TIME_TO_JOIN))
                && has_labels(
                    &life.object,
                    &daemonset["spec"]["template"]["spec"]["nodeSelector"],
                )
        });
        let zone_of = |node: &'a Value| {
            ["one-at-a-time", "limit-per"]
                .map(|name| annotation(pdb, name).map(|label| &node["metadata"]["labels"][label]))
        };
        let mut joined = Vec::from_iter(joined.map(|life| zone_of(&life.object)));
        let is_unreplaced = |life: &&'a Life| {
            let replacement = joined
                .iter()
                .position(|zone| *zone == zone_of(&life.object));
            replacement.map(|at| joined.swap_remove(at)).is_none()
        };
        let slot = |life: &'a Life| Slot {
            node: Some(&life.object),
            is_up: false,
            is_away: true,
            is_paced: false,
        };
        deleted
            .into_iter()
            .filter(is_unreplaced)
            .map(slot)
            .collect()
    }
}
