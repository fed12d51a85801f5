use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::assert_says;
use super::peers::{A, B, Peers, TIMEOUT, queue, refusal};
use crate::protocol::request::{
    CREATE_TOPIC, END_TRANSACTION, SEND, SEND_BATCH, TOPIC_STATS, UNREGISTER,
};
use crate::protocol::{Frame, batch, response};
use crate::{Admin, AdminError, MessageQueue, Outgoing, Producer, Resolution, SendError};

async fn start() -> (Peers, Producer) {
    let (peers, client) = Peers::start().await;
    (peers, Producer::new(client))
}

fn plain() -> Outgoing {
    Outgoing::new("t", "x")
}

#[tokio::test(start_paused = true)]
async fn messages_go_round_all_queues_and_keys_go_where_java_puts_them() {
    let (_peers, producer) = start().await;
    let mut queues = BTreeSet::new();
    for _ in 0..8 {
        queues.insert(producer.send(plain()).await.unwrap().queue().clone());
    }
    assert_eq!(queues.len(), 8);

    // Their hashes are 2598919, -392709271 and i32::MIN.
    for (key, index) in [("TagA", 7), ("order-created", 7), ("polygenelubricants", 0), ("b", 2)] {
        let receipt = producer.send(plain().order_key(key)).await.unwrap();
        assert_eq!(Some(receipt.queue()), queues.iter().nth(index), "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_send_moves_to_another_broker_with_its_id_and_later_sends_avoid_the_first() {
    let (peers, producer) = start().await;
    peers.ignore(A, SEND);
    let start = Instant::now();
    for _ in 0..16 {
        assert_eq!(producer.send(plain()).await.unwrap().queue().broker(), "b");
    }
    assert_eq!(start.elapsed(), TIMEOUT);
    let lost = peers.seen(A, SEND).remove(0).frame;
    assert!(peers.seen(B, SEND).iter().any(|sent| sent.frame.field("i") == lost.field("i")));
}

#[tokio::test(start_paused = true)]
async fn a_keyed_message_never_moves_and_an_illegal_one_is_not_repeated() {
    let (peers, producer) = start().await;
    peers.answer(A, SEND, refusal(response::SERVICE_NOT_AVAILABLE, "disk full"));
    assert_says(producer.send(plain().order_key("b")).await.unwrap_err(), &["a:1", "disk full"]);
    peers.answer(A, SEND, Frame::response(response::MESSAGE_ILLEGAL));
    assert_says(producer.send(plain().queue(queue())).await.unwrap_err(), &["4 MiB"]);
    assert_eq!([A, B].map(|server| peers.seen(server, SEND).len()), [4, 0]);
}

#[tokio::test(start_paused = true)]
async fn what_is_not_durable_is_an_error_with_its_receipt_and_later_sends_avoid_the_broker() {
    let (peers, producer) = start().await;
    for (code, expected) in [(10, [true, false]), (11, [false, true]), (12, [false, true])] {
        peers.answer(A, SEND, Frame::response(code).with("queueOffset", 1));
        let sent = producer.send(plain().queue(queue())).await;
        let Err(SendError::NotDurable(receipt)) = sent else { panic!("{sent:?}") };
        assert_eq!([receipt.flush_timed_out(), receipt.replica_timed_out()], expected);
        assert_eq!((receipt.queue(), receipt.offset()), (&queue(), 1));
    }
    for _ in 0..8 {
        producer.send(plain()).await.unwrap();
    }
    assert_eq!(peers.seen(A, SEND).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_half_message_that_is_not_durable_is_rolled_back() {
    let (peers, producer) = start().await;
    let check = async |_| Ok(Resolution::Commit);
    let producer = producer.transactional("p", ["t"], check).await.unwrap();
    let stored = Frame::response(12).with("queueOffset", 1).with("msgId", format!("{:032X}", 77));
    peers.answer(A, SEND, stored);
    let begun = producer.begin(plain().queue(queue())).await;
    assert!(matches!(begun, Err(SendError::Abandoned(_))), "{begun:?}");
    let [end] = &peers.seen(A, END_TRANSACTION)[..] else { panic!("not one end") };
    let fields = ["commitOrRollback", "commitLogOffset"].map(|name| end.frame.field(name));
    assert_eq!(fields, [Some("12"), Some("77")]);
}

#[tokio::test(start_paused = true)]
async fn a_timed_message_goes_only_to_a_broker_that_has_a_timer() {
    let (peers, producer) = start().await;
    for (broker, version) in [(A, 401), (B, 513)] {
        let mut reply = Frame::response(response::SUCCESS);
        reply.version = version;
        peers.answer(broker, UNREGISTER, reply);
    }
    let timed = || plain().delay(Duration::from_secs(5));
    for _ in 0..8 {
        assert_eq!(producer.send(timed()).await.unwrap().queue().broker(), "b");
    }
    let tied = producer.send(timed().queue(queue())).await;
    assert!(matches!(tied, Err(SendError::Unsupported(_))), "{tied:?}");
    assert_eq!((peers.seen(A, SEND).len(), peers.seen(B, UNREGISTER).len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_batch_tells_what_is_not_durable_from_what_is_safe_and_what_was_not_sent() {
    let (peers, producer) = start().await;
    peers.answer(A, SEND_BATCH, Frame::response(12).with("queueOffset", 7));
    let (on_a, on_b) = (plain().order_key("b"), plain().order_key("TagA"));
    let messages = [on_a.clone(), on_b, on_a.clone(), on_a.delay_level(1)];
    let error = producer.send_batch(messages).await.unwrap_err();
    let SendError::Partial { receipts, not_durable, cause } = error else { panic!("{error:?}") };
    assert_eq!(Vec::from_iter(receipts.iter().map(Option::is_some)), [false, true, false, false]);
    let offsets = not_durable.iter().map(|(index, receipt)| (*index, receipt.offset()));
    assert_eq!(Vec::from_iter(offsets), [(0, 7), (2, 8)]);
    assert!(matches!(*cause, SendError::NotDurable(_)) && peers.seen(A, SEND).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_split_by_size_and_around_delayed_messages() {
    let (peers, producer) = start().await;
    let large = || Outgoing::new("t", vec![1; 400_000]);
    let messages = [large(), large(), large(), plain(), plain().delay_level(1), plain(), plain()];
    let receipts = producer.send_batch(messages.map(|it| it.queue(queue()))).await.unwrap();

    let offsets: Vec<_> = receipts.iter().map(|receipt| receipt.offset()).collect();
    assert_eq!(offsets, [5, 6, 5, 6, 5, 5, 6]);
    let batches = peers.seen(A, SEND_BATCH);
    let sizes: Vec<_> =
        batches.iter().map(|it| batch::decode(&it.frame.body).unwrap().len()).collect();
    assert_eq!((sizes, peers.seen(A, SEND).len()), (vec![2, 2, 2], 1));
    assert_eq!(producer.send_batch([]).await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_says_what_was_stored_and_nothing_overtakes_the_failure() {
    let (peers, producer) = start().await;
    peers.answer(A, SEND_BATCH, Frame::response(response::MESSAGE_ILLEGAL));
    let (on_a, on_b) = (plain().order_key("b"), plain().order_key("TagA"));
    let messages = [on_a.clone(), on_b, on_a.clone(), on_a.delay_level(1)];
    let error = producer.send_batch(messages).await.unwrap_err();
    assert_says(&error, &["only 1 of 4", "code 13"]);
    let SendError::Partial { receipts, .. } = error else { panic!("{error:?}") };
    assert_eq!(receipts.iter().position(Option::is_some), Some(1));
    assert!(peers.seen(A, SEND).is_empty());
}

#[tokio::test(start_paused = true)]
async fn bad_messages_are_refused_before_anything_is_sent() {
    let (peers, producer) = start().await;
    for (message, problem) in [
        (Outgoing::new("a.b", "x"), "contains '.'"),
        (Outgoing::new("t", ""), "body is empty"),
        (Outgoing::new("t", vec![0; 65 << 20]), "max_body_size"),
        (plain().tag("a || b"), "give one tag"),
        (plain().tag(""), "\"TAGS\" is empty"),
        (plain().key("two words"), "holds a space"),
        (plain().property("", "x"), "empty name"),
        (plain().property("p", "a\u{1}b"), "separators"),
        (plain().property("p", "x".repeat(32_767)), "move data to the body"),
        (plain().property("TRAN_MSG", "true"), "transaction"),
        (plain().delay_level(19), "give 1 to 18"),
        (plain().queue(MessageQueue::new("u", "a", 0)), "is not in topic"),
        (plain().queue(MessageQueue::new("t", "a", 4)), "t/a/4 does not exist"),
    ] {
        assert_says(producer.send_batch([plain(), message]).await.unwrap_err(), &[problem]);
    }
    assert_eq!(peers.dials(A) + peers.dials(B), 0);
}

#[tokio::test(start_paused = true)]
async fn a_missing_topic_is_created_only_where_brokers_allow_it_and_keys_stay_put() {
    let (peers, producer) = start().await;
    let message = Outgoing::new("new", "x");
    assert_says(producer.send(message.clone()).await.unwrap_err(), &["autoCreateTopicEnable"]);
    peers.set_topic("TBW102", &["a", "b"]);
    assert_eq!(producer.send(message.clone()).await.unwrap().queue().topic(), "new");

    let keyed = message.order_key("k");
    assert_says(producer.send(keyed.clone()).await.unwrap_err(), &["order of keys", "create it"]);
    peers.set_topic("new", &["a", "b"]);
    producer.send(keyed).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_producer_follows_a_changed_route_but_a_key_waits_for_its_broker() {
    let (peers, client) = Peers::start().await;
    let producer = Producer::new(client.clone());
    let keyed = || producer.send(plain().order_key("b"));
    let queue = keyed().await.unwrap().queue().clone();
    // These name servers keep no record, so the producer's memory must do.
    peers.set_topic("t", &["b"]);
    tokio::time::advance(client.plan().route_interval + Duration::from_secs(1)).await;
    assert_says(keyed().await.unwrap_err(), &["is down", "updateKvConfig", "-v \"b:4\""]);
    assert_eq!(producer.send(plain()).await.unwrap().queue().broker(), "b");

    peers.set_topic("t", &["a", "b"]);
    peers.set_broker("a", &[(1, A)]);
    assert_says(keyed().await.unwrap_err(), &["has no master"]);
    peers.set_broker("a", &[(0, A)]);
    assert_eq!(keyed().await.unwrap().queue(), &queue);
}

#[tokio::test(start_paused = true)]
async fn creating_a_topic_never_shrinks_it_and_waits_for_the_route() {
    let (peers, client) = Peers::start().await;
    let admin = Admin::new(client);
    admin.create_topic("t", 4).await.unwrap();
    assert_says(admin.create_topic("t", 3).await.unwrap_err(), &["already has 4"]);
    assert_says(admin.create_topic("u", 0).await.unwrap_err(), &["give 1 to"]);
    assert!(peers.seen(A, CREATE_TOPIC).is_empty());

    for server in [A, B] {
        peers.answer(server, TOPIC_STATS, Frame::response(response::TOPIC_NOT_EXIST));
    }
    let unlisted = tokio::spawn(async move { admin.create_topic("u", 4).await });
    assert!(matches!(unlisted.await.unwrap(), Err(AdminError::NoRoute(_))));
    assert_eq!([A, B].map(|server| peers.seen(server, CREATE_TOPIC).len()), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_producer_can_be_used_from_a_spawned_task() {
    let (_peers, producer) = start().await;
    let task = tokio::spawn(async move {
        producer.send(plain().order_key("k")).await?;
        producer.send_batch((0..3).map(|n| plain().key(n.to_string()))).await
    });
    assert_eq!(task.await.unwrap().unwrap().len(), 3);
}
