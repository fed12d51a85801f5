use std::collections::BTreeSet;
use std::time::SystemTime;

use super::*;

#[test]
fn a_handler_keeps_to_its_own_cap_and_leaves_the_rest_to_others() {
    let mut rig = filled("[handlers.one]\nconcurrency = 2", SINGLE, [0; 5]);
    assert_eq!(std::iter::from_fn(|| rig.start()).count(), 2);
    (5..14).for_each(|offset| rig.receive(0, offset, to(BATCHED, 0)));
    rig.step(0);
    assert_eq!(std::iter::from_fn(|| rig.start()).count(), 3);
}

#[test]
fn a_rate_limit_spaces_calls_and_says_when_the_next_is_due() {
    let mut rig = filled("[handlers.one]\nrate_limit = '4/s'", SINGLE, [0; 3]);
    for offset in 0..2 {
        assert_eq!(work(&mut rig), [offset]);
        let due = rig.scheduler.next_due(rig.now).unwrap();
        assert_eq!(due - rig.now, Duration::from_millis(250));
        rig.now = due;
    }
    assert_eq!(work(&mut rig), [2]);
    assert_eq!(rig.scheduler.next_due(rig.now), None);
}

#[test]
fn a_fast_handler_runs_no_further_ahead_of_a_limited_one_than_a_drain_can_make_up() {
    let mut rig = Rig::new("drain_timeout = '20s'\n[handlers.one]\nrate_limit = '2/s'", 1);
    for offset in 0..400 {
        rig.receive(0, offset, to(if offset % 4 == 0 { SINGLE } else { BATCHED }, 0));
    }
    work(&mut rig);
    rig.queues[0].1.drain(&mut rig.scheduler, rig.now);
    let began = rig.now;
    while !rig.queues[0].1.is_drained(&BTreeSet::new()) {
        rig.now += Duration::from_millis(100);
        work(&mut rig);
    }
    assert!((1..=10).contains(&(rig.now - began).as_secs()), "{:?}", rig.now - began);
}

#[test]
fn messages_are_shed_until_the_lag_is_within_the_limit() {
    for (order, handler) in [("none", SINGLE), ("key", SINGLE), ("queue", BATCHED)] {
        let settings = "[handlers]\none.shed.lag = 5\nmany.shed.lag = 5";
        let mut rig = filled(&format!("order = '{order}'\n{settings}"), handler, [0; 30]);
        rig.scheduler.set_present(rig.queues[0].0, 30, (rig.now, SystemTime::now()));
        let handled: Vec<_> = (0..30).flat_map(|_| work(&mut rig)).collect();
        assert_eq!(handled, Vec::from_iter(24..30), "{order}");
        assert_eq!(rig.queues[0].1.window().committable(), 30);
    }
}

#[test]
fn a_message_that_grows_too_old_in_line_is_shed() {
    let mut rig = filled("[handlers.one]\nshed.age = '1m'", SINGLE, [0; 3]);
    let first = rig.start().unwrap();
    rig.scheduler.set_present(rig.queues[0].0, 3, (rig.now, first.messages[0].stored_at()));
    rig.finish(first, vec![DONE]);
    rig.now += Duration::from_secs(59);
    let second = rig.start().unwrap();
    rig.finish(second, vec![DONE]);
    rig.now += Duration::from_secs(2);
    assert!(work(&mut rig).is_empty());
    rig.step(0);
    assert_eq!(rig.queues[0].1.window().committable(), 3);
}

#[test]
fn a_drain_does_not_wait_for_a_batch_that_the_rate_limit_holds_back_for_too_long() {
    let mut rig = filled("[handlers.many]\nrate_limit = '1/m'", BATCHED, [0; 6]);
    assert_eq!(work(&mut rig), [0, 1, 2]);
    rig.queues[0].1.drain(&mut rig.scheduler, rig.now);
    assert!(rig.queues[0].1.is_drained(&BTreeSet::new()));
}
