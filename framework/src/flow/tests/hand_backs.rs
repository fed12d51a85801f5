//! Messages that go back to a broker, come back from one early, or belong to another member.

use bytes::Bytes;

use super::*;
use crate::flow::dispatch::Stage;
use crate::outcome::Purpose;
use crate::protocol::{Part, Record};

const HOUR: Duration = Duration::from_secs(3600);

impl Rig {
    fn purposes(&mut self) -> Vec<(u64, Purpose)> {
        let hand_backs = std::iter::from_fn(|| self.dispatch().next_hand_back());
        hand_backs.map(|it| (it.ticket, it.purpose)).collect()
    }

    /// Receives the copy for a second attempt, which has an hour of its delay left.
    fn receive_early(&mut self, offset: u64) {
        let properties = Part::owned("RMQA_WAIT\u{1}1 1 3600000 0");
        let record = Record { offset, properties, reconsume_times: 1, ..Record::default() };
        let messages = Message::from_records(queue(0), true, None, Bytes::new(), vec![record]);
        let routed = messages.into_iter().map(|message| (message, to(SINGLE, 7)));
        self.read(0, Read::First, offset..offset + 1, routed.collect());
    }
}

/// One queue with a message for each lane. Those at the offsets `theirs` are for another member.
fn mixed(settings: &str, handler: usize, lanes: &[LaneId], theirs: &[u64]) -> Rig {
    let mut rig = Rig::new(settings, 1);
    for (offset, &lane) in (0..).zip(lanes) {
        let is_theirs = theirs.contains(&offset);
        let handler = (!is_theirs).then_some(handler);
        rig.receive(0, offset, Destination { handler, lane, defect: None });
    }
    rig
}

#[test]
fn a_retry_that_no_broker_takes_holds_the_offset_and_comes_here_as_the_next_attempt() {
    let mut rig = filled("", SINGLE, [0]);
    let call = rig.start().unwrap();
    rig.finish(call, vec![Verdict::Returned(Outcome::retry_after(HOUR))]);
    rig.step(0);
    let hand_back = rig.dispatch().next_hand_back().unwrap();
    assert_eq!((hand_back.message.attempt(), hand_back.purpose), (1, Purpose::Retry(HOUR)));

    let due = rig.now + HOUR;
    rig.dispatch().keep(0, due);
    assert!(work(&mut rig).is_empty());
    assert_eq!(rig.backlog().lowest(), 0);
    rig.now = due;
    rig.step(0);
    assert_eq!(rig.start().unwrap().messages[0].attempt(), 2);
}

#[test]
fn a_copy_that_comes_early_goes_back_for_the_rest_or_waits_here_and_spends_no_attempt() {
    let mut rig = Rig::new("", 1);
    rig.receive_early(0);
    assert!(work(&mut rig).is_empty());
    assert_eq!(rig.purposes(), [(0, Purpose::Postpone(HOUR))]);
    let due = rig.now;
    rig.dispatch().keep(0, due);
    rig.step(0);
    assert_eq!(rig.start().unwrap().messages[0].attempt(), 2);
}

#[test]
fn an_ordered_group_waits_for_an_early_copy_in_its_lane() {
    let mut rig = Rig::new("order = 'key'", 1);
    rig.receive(0, 0, to(SINGLE, 7));
    rig.receive_early(1);
    rig.receive(0, 2, to(SINGLE, 7));
    assert_eq!((work(&mut rig), rig.purposes()), (vec![0], vec![]));
    rig.now += HOUR;
    assert_eq!(work(&mut rig), [1, 2]);
}

#[test]
fn an_unordered_group_forwards_another_members_message_before_the_offset_passes_it() {
    let mut rig = mixed("", SINGLE, &[0; 3], &[1]);
    assert_eq!((work(&mut rig), rig.purposes()), (vec![0, 2], vec![(1, Purpose::Forward)]));
    assert_eq!((rig.dispatch().awaiting_others(), rig.backlog().lowest()), (1, 1));
    rig.dispatch().handed_back(1);
    assert_eq!((rig.dispatch().awaiting_others(), rig.backlog().lowest()), (0, 3));
}

#[test]
fn another_members_message_holds_its_lane_in_its_turn_and_no_other() {
    for handler in [SINGLE, BATCHED] {
        let mut rig = mixed("order = 'key'", handler, &[7, 7, 7, 8, 8], &[1]);
        let mut handled = work(&mut rig);
        handled.sort();
        assert_eq!((handled, rig.purposes()), (vec![0, 3, 4], vec![]));
        assert_eq!(rig.dispatch().awaiting_others(), 1);
        assert_eq!(rig.dispatch().window().first().unwrap().stage, Stage::Held);
    }
}

#[test]
fn a_held_message_that_is_given_up_frees_its_lane_once_a_broker_has_the_dead_letter() {
    let mut rig = mixed("order = 'key'", SINGLE, &[7, 8, 7, 8], &[0, 1]);
    assert!(work(&mut rig).is_empty());
    rig.dispatch().give_up_held(|message| (message.offset() == 0).then(|| "nobody".into()));
    assert!(work(&mut rig).is_empty());
    assert_eq!(rig.purposes(), [(0, Purpose::DeadLetter("nobody".into()))]);
    rig.dispatch().handed_back(0);
    assert_eq!((work(&mut rig), rig.dispatch().awaiting_others()), (vec![2], 1));
}

#[test]
fn calls_wait_while_their_failures_come_faster_than_a_broker_takes_them() {
    for (memory, unsent) in [(1 << 30, 64..80), (1, 1..16)] {
        let mut rig = filled("concurrency = 4", SINGLE, [0; 500]);
        rig.budget.set_limit(memory);
        while let Some(call) = rig.start() {
            rig.finish(call, vec![Verdict::Returned(Outcome::Retry)]);
            rig.step(0);
        }
        assert!(unsent.contains(&rig.purposes().len()));
        assert!(!work(&mut rig).is_empty());
    }
}
