use super::*;

const DRAIN: Duration = Duration::from_secs(25);

fn queue() -> MessageQueue {
    MessageQueue::new("orders", "a", 0)
}

fn lock() -> Action {
    Action::Lock { broker: "a".into(), queues: vec![queue()] }
}

fn unlock() -> Action {
    Action::Unlock { broker: "a".into(), queues: vec![queue()] }
}

/// Answers the lock request in flight, and gives what follows.
fn answer(handover: &mut Handover, granted: Option<bool>, now: Instant) -> Vec<Action> {
    let granted = granted.map(|granted| granted.then(queue).into_iter().collect());
    handover.locked("a", &[queue()], granted.as_ref(), now, now);
    handover.poll(now)
}

fn asking(locking: Locking, now: Instant) -> Handover {
    let mut handover = Handover::new(locking, DRAIN);
    handover.allocate(&[queue()].into(), now);
    assert_eq!(handover.poll(now), [lock()]);
    handover
}

fn running(locking: Locking, now: Instant) -> Handover {
    let mut handover = asking(locking, now);
    assert!(matches!(answer(&mut handover, Some(true), now)[..], [Action::Start(..)]));
    handover
}

#[test]
fn a_queue_is_unlocked_only_after_it_has_drained() {
    let now = Instant::now();
    let mut handover = running(Locking::Advisory, now);
    handover.allocate(&BTreeSet::new(), now);
    assert_eq!(handover.poll(now), [Action::Drain(queue())]);
    handover.stopped(&queue(), now);
    assert_eq!(handover.poll(now), [unlock()]);
    handover.unlocked("a", &[queue()], now);
    assert!(handover.is_empty());
}

#[test]
fn an_unlock_waits_for_the_lock_request_before_it() {
    let now = Instant::now();
    let mut handover = asking(Locking::Strict, now);
    handover.allocate(&BTreeSet::new(), now);
    assert_eq!(handover.poll(now), []);
    assert_eq!(answer(&mut handover, Some(true), now), [unlock()]);
}

#[test]
fn only_an_unordered_group_goes_on_without_its_lock() {
    let now = Instant::now();
    let going_on = vec![Action::Waived(queue()), Action::Start(queue(), Permit::Always)];
    for (locking, expected) in [(Locking::Advisory, going_on), (Locking::Strict, vec![])] {
        let mut refused = asking(locking, now);
        assert_eq!(answer(&mut refused, Some(false), now), []);
        assert_eq!(answer(&mut refused, Some(false), now + DRAIN + PATIENCE_MARGIN), expected);
        assert_eq!(answer(&mut asking(locking, now), None, now), expected);
    }
}

#[test]
fn an_ordered_queue_stops_when_its_lock_goes_stale_or_its_connection_breaks() {
    let now = Instant::now();
    assert_eq!(
        running(Locking::Strict, now).poll(now + STALE_AFTER),
        [Action::Abort(queue()), lock()]
    );
    let mut handover = running(Locking::Strict, now);
    handover.disconnected("a", now);
    assert_eq!(handover.poll(now), [Action::Abort(queue()), lock()]);
}

#[test]
fn an_unordered_queue_locks_again_before_it_starts_more_work() {
    let now = Instant::now();
    let mut handover = running(Locking::Advisory, now);
    handover.disconnected("a", now);
    assert_eq!(handover.poll(now), [Action::Permit(queue(), Permit::Suspended), lock()]);
    assert_eq!(answer(&mut handover, Some(true), now), [Action::Permit(queue(), Permit::Always)]);
}

#[test]
fn a_failed_queue_restarts_after_a_growing_delay() {
    let mut now = Instant::now();
    let mut handover = running(Locking::Advisory, now);
    for millis in [100, 200, 400] {
        handover.stopped(&queue(), now);
        assert_eq!(handover.poll(now), []);
        assert_eq!(handover.next_due(now), Some(now + Duration::from_millis(millis)));
        now += Duration::from_millis(millis);
        assert_eq!(handover.poll(now), [Action::Start(queue(), Permit::Always)]);
    }
}

#[test]
fn the_next_owner_waits_only_for_a_lock_that_is_held_and_without_order_only_so_long() {
    let now = Instant::now();
    let mut waived = asking(Locking::Advisory, now);
    answer(&mut waived, None, now);
    let (unordered, ordered) = (running(Locking::Advisory, now), running(Locking::Strict, now));
    let waits = [waived, unordered, ordered].map(|mut handover| {
        handover.allocate(&BTreeSet::new(), now + DRAIN);
        handover.poll(now + DRAIN);
        [2, 3].map(|times| handover.is_waited_for(&queue(), now + DRAIN * times))
    });
    assert_eq!(waits, [[false, false], [true, false], [true, true]]);
}

#[test]
fn a_static_topics_queue_is_locked_at_its_host_and_anew_after_a_move() {
    let (queue, now) = (MessageQueue::new("orders", "__syslo__global__", 0), Instant::now());
    let (queues, granted) = (vec![queue.clone()], BTreeSet::from([queue.clone()]));
    let lock_at = |host: &str| Action::Lock { broker: host.into(), queues: queues.clone() };
    let mut handover = Handover::new(Locking::Strict, DRAIN);
    handover.allocate(&granted, now);
    handover.follow_hosts(|_| "a".into(), now);
    assert_eq!(handover.poll(now), [lock_at("a")]);
    handover.locked("a", &queues, Some(&granted), now, now);
    assert!(matches!(handover.poll(now)[..], [Action::Start(..)]));

    handover.follow_hosts(|_| "b".into(), now);
    assert_eq!(handover.poll(now), [Action::Abort(queue.clone()), lock_at("b")]);
    handover.stopped(&queue, now);
    handover.locked("a", &queues, Some(&granted), now, now);
    assert_eq!(handover.poll(now), []);
    handover.locked("b", &queues, Some(&granted), now, now);
    assert!(matches!(handover.poll(now)[..], [Action::Start(..)]));
}
