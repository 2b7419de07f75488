//! The fixed seeds that `scripts/test` runs.

use simulation::Run;

fn assert_pass(seeds: impl IntoIterator<Item = u64>) {
    let mut judged = 0;
    for run in seeds.into_iter().map(Run::of) {
        assert!(run.failure.is_none(), "{}", run.report(false));
        judged += run.judged;
    }
    assert!(judged > 0, "no admission was held to a limit");
}

#[test]
fn the_first_seeds_pass() {
    assert_pass(0..20);
}

/// Each of these needs a safety rule that the first seeds do without. A change of the generator calls for new ones.
#[test]
fn the_seeds_that_need_a_rare_rule_pass() {
    assert_pass([2753, 3002, 3299, 8754, 21133]);
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    for seed in 0..3 {
        let [first, second] = [seed; 2].map(Run::of);
        assert!(first.history.len() > 10);
        assert_eq!(
            (first.history, first.duration),
            (second.history, second.duration)
        );
    }
}
