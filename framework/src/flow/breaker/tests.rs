use super::*;

const PLAN: BreakerPlan =
    BreakerPlan { failure_rate: 0.9, min_calls: 20, patience: Duration::from_secs(900) };
const OPEN: State = State::Open { spends_attempts: false };

struct Rig {
    breaker: Breaker,
    now: Instant,
    messages: u64,
}

impl Rig {
    fn new() -> Self {
        let mut breaker = Breaker::default();
        breaker.tune(Some(PLAN));
        Self { breaker, now: Instant::now(), messages: 0 }
    }

    fn end(&mut self, call: CallNumber, message: u64, key: u64) {
        let failure = Failure { message, key, is_old: false };
        self.breaker.call_failed(call, &[failure], Some("down".into()), self.now);
    }

    fn fail_again(&mut self, message: u64, key: u64) {
        let call = self.breaker.call_begins();
        self.end(call, message, key);
    }

    /// One call with a new message.
    fn call(&mut self, passes: bool) {
        self.messages += 1;
        if passes {
            let call = self.breaker.call_begins();
            self.breaker.call_passed(call);
        } else {
            self.fail_again(self.messages, self.messages);
        }
    }

    fn after(&mut self, seconds: u64) -> State {
        self.now += Duration::from_secs(seconds);
        self.breaker.tick(self.now);
        self.breaker.state(false, self.now)
    }
}

#[test]
fn eighteen_failures_in_twenty_calls_open_it_and_a_later_success_closes_it() {
    let mut rig = Rig::new();
    let earlier = rig.breaker.call_begins();
    (0..19).for_each(|index| rig.call([4, 9].contains(&index)));
    assert_eq!(rig.breaker.openings, 0);
    rig.call(false);
    rig.breaker.call_passed(earlier);
    assert_eq!((rig.after(0), rig.breaker.opening().unwrap().error.as_str()), (OPEN, "down"));
    rig.call(true);
    assert_eq!(rig.after(0), State::Closed);
}

#[test]
fn three_failures_open_it_on_a_quiet_topic_and_two_only_delay_a_dead_letter() {
    let mut rig = Rig::new();
    rig.call(false);
    assert_eq!(rig.after(4), State::InDoubt { is_urgent: false });
    rig.call(false);
    assert_eq!([rig.after(4), rig.after(1)], [State::InDoubt { is_urgent: false }, State::Closed]);
    rig.call(false);
    assert_eq!(rig.after(0), OPEN);
}

#[test]
fn neither_one_message_nor_one_key_opens_it() {
    let mut rig = Rig::new();
    for message in [1].repeat(5000).into_iter().chain(2..5000) {
        rig.fail_again(message, 7);
        rig.after(1);
    }
    assert_eq!(rig.breaker.openings, 0);
}

#[test]
fn a_fifth_of_bad_messages_never_opens_it_at_any_pace_and_an_outage_then_does() {
    for seconds in [0, 1, 60] {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seconds));
        (0..20).for_each(|index| rig.call(index % 5 > 0));
        for _ in 0..20_000 {
            rig.call(random.u32(..5) > 0);
            rig.after(seconds);
        }
        assert_eq!(rig.breaker.openings, 0, "one message in {seconds} s");
        (0..18).for_each(|_| rig.call(false));
        assert_eq!(rig.after(0), OPEN);
    }
}

#[test]
fn failures_that_end_before_or_after_all_successes_do_not_open_it() {
    for failures_first in [true, false] {
        let mut rig = Rig::new();
        let calls = Vec::from_iter((0..500).map(|_| rig.breaker.call_begins()));
        for is_failing in [failures_first, !failures_first] {
            for &call in calls.iter().filter(|call| (*call % 5 == 0) == is_failing) {
                if is_failing { rig.end(call, call, call) } else { rig.breaker.call_passed(call) }
            }
            rig.after(60);
        }
        assert_eq!(rig.breaker.openings, 0);
    }
}

#[test]
fn calls_that_time_out_open_it_while_their_successors_still_run() {
    let mut rig = Rig::new();
    let calls = Vec::from_iter((0..10_000).map(|_| rig.breaker.call_begins()));
    calls[..18].iter().for_each(|&call| rig.end(call, call, call));
    assert_eq!(rig.after(0), OPEN);
}

#[test]
fn its_patience_ends_and_with_nothing_to_probe_it_closes() {
    let mut rig = Rig::new();
    (0..18).for_each(|_| rig.call(false));
    for _ in 1..30 {
        assert_eq!(rig.after(30), OPEN);
        rig.breaker.want_probe(rig.now);
    }
    assert_eq!(
        [rig.after(30), rig.after(30)],
        [State::Open { spends_attempts: true }, State::Closed]
    );
}
