//! The world's own chance. The replicas draw from `fastrand`, so a change of their code does not change what befalls them.

use std::{cell::RefCell, ops::Range, time::Duration};

use fastrand::Rng;

thread_local! {
    static DICE: RefCell<Rng> = const { RefCell::new(Rng::with_seed(0)) };
}

pub fn seed(seed: u64) {
    fastrand::seed(seed);
    DICE.set(Rng::with_seed(!seed));
}

pub fn roll<T>(roll: impl FnOnce(&mut Rng) -> T) -> T {
    DICE.with_borrow_mut(roll)
}

pub fn any<T>(choices: Vec<T>) -> Option<T> {
    roll(|dice| dice.choice(choices))
}

pub fn millis(range: Range<u64>) -> Duration {
    Duration::from_millis(roll(|dice| dice.u64(range)))
}

pub fn seconds(range: Range<u64>) -> Duration {
    millis(range.start * 1000..range.end * 1000)
}

pub fn one_in(times: u32) -> bool {
    roll(|dice| dice.u32(..times)) == 0
}
