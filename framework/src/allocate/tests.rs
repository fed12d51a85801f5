use std::collections::BTreeMap;

use super::*;

const MEMBERS: [&str; 7] = ["eu-1@1", "eu-10@1", "eu-9@1", "us-1@1", "us-2@1", "ü@1", "𝄞@1"];

struct Custom<F>(F);

impl<F> AllocationStrategy for Custom<F>
where
    F: Fn(&GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError> + Send + Sync + 'static,
{
    fn allocate(&self, group: &GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError> {
        self.0(group)
    }
}

fn fault_of(allocate: fn(&GroupView<'_>) -> Result<Vec<MessageQueue>, BoxError>) -> String {
    check(&Custom(allocate), &["a", "b"], &["x"]).unwrap_err().to_string()
}

fn queues(sizes: &[u32]) -> Vec<MessageQueue> {
    let topic =
        |(index, size)| (0..size).map(move |id| MessageQueue::new(format!("t{index:02}"), "b", id));
    sizes.iter().copied().enumerate().flat_map(topic).collect()
}

fn owners(
    strategy: &dyn AllocationStrategy,
    members: usize,
    all: &[MessageQueue],
) -> BTreeMap<MessageQueue, usize> {
    let members: Vec<_> = (0..members).map(|index| format!("host-{index:02}@7")).collect();
    let mut owners = BTreeMap::new();
    for queues in all.chunk_by(|left, right| left.topic() == right.topic()) {
        for (index, me) in members.iter().enumerate() {
            let view = GroupView::new("g", me, &members, queues).unwrap().among(all);
            for queue in strategy.allocate(&view).unwrap() {
                assert_eq!(owners.insert(queue, index), None);
            }
        }
    }
    assert_eq!(owners.len(), all.len());
    owners
}

fn shares<'a>(owners: impl Iterator<Item = &'a usize>, members: usize) -> Vec<usize> {
    let mut shares = vec![0; members];
    owners.for_each(|owner| shares[*owner] += 1);
    shares
}

#[test]
fn each_built_in_strategy_gives_every_queue_one_owner() {
    let brokers = ["eu@a", "us@a", "asia@a"];
    let nearby =
        Nearby::new(Circle).room("eu", ["eu", "ü"]).room("us", ["us", "𝄞"]).room("asia", ["asia"]);
    check(&Average, &MEMBERS, &brokers).unwrap();
    check(&Circle, &MEMBERS, &brokers).unwrap();
    check(&MachineRoom::new(["eu", "us", "asia"]), &MEMBERS, &brokers).unwrap();
    check(&nearby, &MEMBERS, &brokers).unwrap();
    check(&ConsistentHash::new(10), &MEMBERS[..4], &brokers[..2]).unwrap();
    check(&Even, &MEMBERS[..4], &brokers[..2]).unwrap();
}

#[test]
fn retry_queues_outside_every_room_have_one_owner() {
    let retries = ["eu@a", "plain", "us@a"].map(|name| MessageQueue::new("%RETRY%g", name, 0));
    let nearby = Nearby::new(Average).room("eu", ["eu", "host"]);
    for strategy in [&MachineRoom::new(["eu"]) as &dyn AllocationStrategy, &nearby] {
        assert_eq!(Vec::from_iter(owners(strategy, 2, &retries).into_values()), [0, 0, 1]);
    }
}

#[test]
fn the_check_names_each_kind_of_fault() {
    assert!(fault_of(|_| Ok(Vec::new())).contains("has no owner"));
    assert!(
        fault_of(|group| Ok(group.queues().to_vec())).contains(r#"owned by all of ["a", "b"]"#)
    );
    assert!(fault_of(|_| Err("no zone".into())).contains("no zone"));
    assert!(fault_of(|_| panic!("oops")).contains("it panicked: oops"));
    assert!(
        fault_of(|_| Ok(vec![MessageQueue::new("t", "b", 0)]))
            .contains("t/b/0, which is not a queue")
    );
}

#[test]
fn consistent_hash_agrees_with_a_known_answer_of_javas() {
    let members = ["10.0.0.1@a".to_owned(), "10.0.0.2@b".to_owned()];
    let queues: Vec<_> = (0..8).map(|id| MessageQueue::new("T", "broker-a", id)).collect();
    let view = GroupView::new("g", &members[0], &members, &queues).unwrap();
    let mine = ConsistentHash::new(10).allocate(&view).unwrap();
    assert_eq!(mine.iter().map(MessageQueue::id).collect::<Vec<_>>(), [1, 4, 5]);
}

#[test]
fn a_fixed_list_leaves_other_topics_to_average_and_skips_absent_queues() {
    let (members, all) = (["a".to_owned(), "b".to_owned()], queues(&[2, 2]));
    let fixed = Fixed::new([all[1].clone(), MessageQueue::new("t00", "down", 0)]);
    let mine =
        |queues| fixed.allocate(&GroupView::new("g", "a", &members, queues).unwrap()).unwrap();
    assert_eq!(mine(&all[..2]), [all[1].clone()]);
    assert_eq!(mine(&all[2..]), [all[2].clone()]);
}

#[test]
fn even_balances_over_all_topics_where_average_does_not() {
    let all = queues(&[5; 10]);
    assert_eq!(shares(owners(&Even, 2, &all).values(), 2), [25, 25]);
    assert_eq!(shares(owners(&Average, 2, &all).values(), 2), [30, 20]);
}

#[test]
fn even_shares_differ_by_at_most_one_in_each_topic_and_in_all() {
    let mut random = fastrand::Rng::with_seed(1);
    let spread = |shares: Vec<usize>| shares.iter().max().unwrap() - shares.iter().min().unwrap();
    for _ in 0..100 {
        let sizes: Vec<_> = (0..random.usize(1..8)).map(|_| random.u32(1..12)).collect();
        let (members, all) = (random.usize(1..9), queues(&sizes));
        let owners = owners(&Even, members, &all);
        assert!(spread(shares(owners.values(), members)) <= 1, "{members} members, {sizes:?}");
        for topic in all.chunk_by(|left, right| left.topic() == right.topic()) {
            assert!(spread(shares(topic.iter().map(|queue| &owners[queue]), members)) <= 1);
        }
    }
}

#[test]
fn even_moves_a_third_fewer_queues_than_average_when_a_member_joins() {
    let all = queues(&[64, 16, 8, 8, 4, 4]);
    let moved = |strategy: &dyn AllocationStrategy| -> usize {
        let steps: Vec<_> = (4..12).map(|members| owners(strategy, members, &all)).collect();
        steps
            .windows(2)
            .map(|pair| all.iter().filter(|queue| pair[0][queue] != pair[1][queue]).count())
            .sum()
    };
    let (even, average) = (moved(&Even), moved(&Average));
    assert!(even * 3 < average * 2, "{even} against {average}");
}
