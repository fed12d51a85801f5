use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::*;

/// How long a call takes and whether it succeeds, given how many are running.
type Downstream = fn(f64) -> (f64, bool);

const CAPACITY: f64 = 40.0;
const CALL: f64 = 0.02;
const QUEUEING: Downstream = |calls| (CALL * (calls / CAPACITY).max(1.0), true);
const THRASHING: Downstream = |calls| (CALL * (calls / CAPACITY).max(1.0).powi(2), true);
const REFUSING: Downstream = |calls| (CALL, calls <= CAPACITY);
const SMALL: Downstream = |calls| (CALL * (calls / 5.0).max(1.0).powi(2), true);
const DOWN: Downstream = |_| (CALL, false);
const WIDE: Concurrency = Concurrency { min: 2, max: 512 };

struct Simulation {
    governor: Governor,
    now: Instant,
    running: BinaryHeap<Reverse<(Instant, Instant, bool)>>,
    random: fastrand::Rng,
}

impl Simulation {
    fn new(range: Concurrency) -> Self {
        let (now, random) = (Instant::now(), fastrand::Rng::with_seed(7));
        Self { governor: Governor::new(range), now, running: BinaryHeap::new(), random }
    }

    /// Successes a second behind an endless backlog, with call times that vary by half.
    fn run(&mut self, downstream: Downstream, seconds: u64) -> f64 {
        let (end, mut successes) = (self.now + Duration::from_secs(seconds), 0_u32);
        while self.now < end {
            while self.running.len() < self.governor.limit() {
                let served = self.running.iter().filter(|Reverse((.., ok))| *ok).count();
                let (time, ok) = downstream(served as f64 + 1.0);
                let took = Duration::from_secs_f64(time * (0.5 + self.random.f64()));
                self.running.push(Reverse((self.now + took, self.now, ok)));
            }
            let Reverse((ended, started, ok)) = self.running.pop().unwrap();
            (self.now, successes) = (ended, successes + u32::from(ok));
            let (took, success) = (ended - started, f64::from(u8::from(ok)));
            self.governor.observe(&Sample { started, took, success, contended: true });
        }
        f64::from(successes) / seconds as f64
    }
}

#[test]
fn it_settles_within_a_fifth_of_the_best_fixed_value() {
    for (name, downstream) in
        [("queueing", QUEUEING), ("thrashing", THRASHING), ("refusing", REFUSING)]
    {
        let fixed = |calls| Simulation::new(Concurrency::fixed(calls)).run(downstream, 3);
        let best = [20, 30, 36, 40, 44, 60, 120].map(fixed).into_iter().fold(0.0, f64::max);
        let mut adaptive = Simulation::new(WIDE);
        adaptive.run(downstream, 10);
        let (rate, limit) = (adaptive.run(downstream, 20), adaptive.governor.limit());
        println!("{name}: {:.2} of the best fixed value, at {limit} calls", rate / best);
        assert!(rate >= best * 0.8, "{name}: {rate} against {best}");
        assert!(limit <= 80, "{name}: {limit} calls, where 40 are enough");
    }
}

#[test]
fn it_shrinks_when_calls_slow_down_or_fail_and_grows_again() {
    for trouble in [SMALL, DOWN] {
        let mut simulation = Simulation::new(WIDE);
        simulation.run(QUEUEING, 10);
        simulation.run(trouble, 30);
        assert!(simulation.governor.limit() <= 8, "{:?}", simulation.governor);
        simulation.run(QUEUEING, 15);
        assert!(simulation.governor.limit() >= 25, "{:?}", simulation.governor);
    }
}

#[test]
fn it_does_not_grow_without_a_backlog() {
    let (mut governor, start) = (Governor::new(WIDE), Instant::now());
    for call in 0..1000 {
        let (started, took) = (start + Duration::from_millis(call * 10), Duration::from_millis(5));
        governor.observe(&Sample { started, took, success: 1.0, contended: false });
        assert_eq!(governor.limit(), WIDE.min);
    }
}
