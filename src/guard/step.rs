//! What to do next with one node's guard pods. A pod that holds the node goes only when another does, or a reservation.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::cache::guard_pods::{GuardPod, Phase, Slot};

/// A pod that is still unbound after this time is given up, as when the scheduler is down.
pub const TIME_TO_SCHEDULE: SignedDuration = SignedDuration::from_secs(15);

/// A pod that is still gated after this time was left by a lost answer, or by a leader that stopped.
const TIME_TO_UNGATE: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Step {
    /// A pod that runs.
    Start(Slot),
    /// A spare that has finished before it is bound, and so needs no room.
    AddFinished,
    /// The rest of a start that broke off.
    Resume(Slot),
    Delete(Slot),
    /// Deletes a pod that has found no room.
    GiveUp(Slot),
    /// For the scheduler.
    Wait,
    Rest,
}

pub struct Situation<'a> {
    pub main: Option<&'a GuardPod>,
    pub spare: Option<&'a GuardPod>,
    /// False on Windows, and while the node has no slot to spare.
    pub can_run_a_pod: bool,
    pub is_being_removed: bool,
    /// Whether the main pod differs from a new one.
    pub is_outdated: bool,
    /// Whether the main pod, or else the spare, is from before its reserved node had settled, and so cannot prove that node back.
    pub proves_nothing: bool,
    pub now: Timestamp,
}

impl Situation<'_> {
    pub fn next_step(&self) -> Step {
        match self.spare {
            Some(spare) if self.has_no_room(spare) => return Step::GiveUp(Slot::Spare),
            Some(spare) if self.is_left_gated(spare) => return Step::Resume(Slot::Spare),
            Some(spare) if !spare.holds_its_node() => return Step::Wait,
            _ => {}
        }
        let has_spare = self.spare.is_some();
        let Some(main) = self.main else {
            return match (has_spare, self.can_run_a_pod) {
                (false, false) => Step::AddFinished,
                (_, true) => Step::Start(Slot::Main),
                // The reservation holds the node until a new one is there.
                (true, false) if self.proves_nothing => Step::Delete(Slot::Spare),
                (true, false) => Step::Rest,
            };
        };

        if self.has_no_room(main) || main.phase == Phase::Finished {
            if has_spare {
                Step::GiveUp(Slot::Main)
            } else {
                Step::AddFinished
            }
        } else if self.is_left_gated(main) {
            Step::Resume(Slot::Main)
        } else if !main.holds_its_node() {
            Step::Wait
        } else if !self.is_outdated && !self.proves_nothing {
            if has_spare {
                Step::Delete(Slot::Spare)
            } else {
                Step::Rest
            }
        } else if has_spare {
            Step::Delete(Slot::Main)
        } else if self.can_run_a_pod && !self.proves_nothing {
            Step::Start(Slot::Spare)
        } else {
            Step::AddFinished
        }
    }

    fn has_no_room(&self, pod: &GuardPod) -> bool {
        let is_overdue = self.now.duration_since(pod.first_seen) > TIME_TO_SCHEDULE;
        // Its kubelet may have refused it, which a policy hides for the sake of a removal that is now off.
        let may_be_refused =
            pod.holds_removal && pod.phase == Phase::Starting && !self.is_being_removed;
        matches!(pod.phase, Phase::Unplaced | Phase::Stray)
            || may_be_refused
            || !pod.holds_its_node() && is_overdue
    }

    fn is_left_gated(&self, pod: &GuardPod) -> bool {
        pod.phase == Phase::Gated && self.now.duration_since(pod.first_seen) > TIME_TO_UNGATE
    }
}

#[test]
fn from_any_state_it_comes_to_rest_with_one_pod_and_never_opens_a_node() {
    let now = Timestamp::now();
    let pod = |phase| GuardPod {
        uid: "".into(),
        phase,
        is_reported: false,
        first_seen: now - SignedDuration::from_secs(3),
        settled_at: None,
        generation: None,
        has_daemonset_owner: false,
        node_uid: None,
        config_map: None,
        holds_removal: false,
        has_hints: false,
    };
    let phases = [
        None,
        Some(Phase::Gated),
        Some(Phase::Unplaced),
        Some(Phase::Stray),
        Some(Phase::Starting),
        Some(Phase::Running),
        Some(Phase::Finished),
    ];
    for (main, spare) in phases
        .into_iter()
        .flat_map(|main| phases.map(|spare| (main, spare)))
    {
        for flags in 0..8 {
            let [is_full, mut proves_nothing, mut is_outdated] =
                [1, 2, 4].map(|bit| flags & bit != 0);
            let mut pods = [main.map(pod), spare.map(pod)];
            let mut can_run_a_pod = true;
            let holders = |pods: &[Option<GuardPod>]| {
                pods.iter()
                    .flatten()
                    .filter(|pod| pod.holds_its_node())
                    .count()
            };
            let rests = (0..10).any(|_| {
                let [main, spare] = pods.each_ref().map(Option::as_ref);
                let step = Situation {
                    main,
                    spare,
                    can_run_a_pod,
                    is_being_removed: false,
                    proves_nothing,
                    is_outdated,
                    now,
                }
                .next_step();
                let was_held = holders(&pods) > 0;
                match step {
                    Step::Start(slot) | Step::Resume(slot) => {
                        pods[slot as usize] = Some(pod(if is_full {
                            Phase::Unplaced
                        } else {
                            Phase::Running
                        }))
                    }
                    Step::AddFinished => pods[1] = Some(pod(Phase::Finished)),
                    Step::Delete(slot) | Step::GiveUp(slot) => pods[slot as usize] = None,
                    Step::Wait | Step::Rest => {}
                }
                can_run_a_pod &= !matches!(step, Step::GiveUp(_));
                is_outdated &= pods[0].is_some();
                assert!(
                    !was_held || holders(&pods) > 0 || proves_nothing,
                    "{step:?} opens the node"
                );
                proves_nothing &=
                    pods.iter().any(Option::is_some) && step != Step::Start(Slot::Main);
                step == Step::Rest
            });
            assert!(
                rests && holders(&pods) == 1 && pods.iter().flatten().count() == 1,
                "{main:?} {spare:?} {flags}"
            );
        }
    }
}
