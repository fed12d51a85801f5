//! The requests, by subject.

use super::*;
use crate::protocol::request::*;
use crate::protocol::{MessageModel, SubscriptionGroup, batch, dead_letter_topic, retry_topic};

impl Script<'_> {
    pub async fn sends(&mut self) {
        let n = &self.begin("sends").await;
        let large = "x".repeat(33_000);
        let long_names =
            (Frame::request(SEND_V1).with("producerGroup", "p").with("topic", &n.topic))
                .with("defaultTopic", "TBW102")
                .with("defaultTopicQueueNums", 4)
                .with("queueId", 0)
                .with("sysFlag", 0)
                .with("bornTimestamp", 1)
                .with("flag", 0);
        let (auto, missing) =
            (n.on(format!("{}-auto", self.unique)), n.on(format!("{}-missing", self.unique)));
        for (label, request) in [
            ("letters", n.send(&[("TAGS", "a"), ("WAIT", "true")])),
            ("long names", long_names.with_body("body")),
            ("batch", batch_of(n, &["a", "b"])),
            ("any queue", n.send(&[]).with("e", -1)),
            ("largest body", n.send(&[]).with_body(vec![0; 4 << 20])),
            ("larger body", n.send(&[]).with_body(vec![0; (4 << 20) + 1])),
            ("no body", n.send(&[]).with_body("")),
            ("large properties", n.send(&[("large", &large)])),
            ("timer too far", n.send(&[("TIMER_DELAY_SEC", "300000")])),
            ("level is no number", n.send(&[("DELAY", "soon")])),
            ("no such queue", n.send(&[]).with("e", 1)),
            ("bad topic name", n.on("a b").send(&[])),
            ("schedule topic", n.on("SCHEDULE_TOPIC_XXXX").send(&[])),
            ("no template", missing.send(&[]).with("c", &n.topic)),
            ("new topic", auto.send(&[]).with("d", 100)),
            ("create with a bad name", n.on("a b").create_topic(1)),
            ("create a system topic", n.on("TBW102").create_topic(8).with("perm", 7)),
            ("unknown request", Frame::request(9999)),
        ] {
            self.step(label, n, request).await;
        }
        self.await_message(n, 5).await;
        let single = self.step("stored single", n, n.pull(0).with("maxMsgNums", 1)).await;
        self.step("stored batch", n, n.pull(2).with("maxMsgNums", 2)).await;
        self.step("view", n, n.ask(VIEW_BY_ID).with("offset", log_offset(&single))).await;
        self.step("view nothing", n, n.ask(VIEW_BY_ID).with("offset", 1_i64 << 50)).await;
        self.broker.ok(n.send(&[("DELAY", "1")])).await;
        self.await_message(n, 6).await;
        self.step("stored after a delay", n, n.pull(6)).await;
    }

    pub async fn pulls(&mut self) {
        let n = &self.begin("pulls").await;
        self.step("empty queue", n, n.pull(0)).await;
        self.step("empty queue, offset 1", n, n.pull(1)).await;
        self.fill(n, &["Aa", "b", "BB", "", "b"]).await;
        let by_group = |version| n.pull(0).with("sysFlag", 0).with("subVersion", version);
        for (label, request) in [
            ("all", n.pull(0)),
            ("at the end", n.pull(5)),
            ("past the end", n.pull(6)),
            ("before the start", n.pull(-1)),
            ("two tags with one code", n.pull(0).with("subscription", "Aa")),
            ("no match", n.pull(0).with("subscription", "c || *")),
            ("no tag in the expression", n.pull(0).with("subscription", "||")),
            ("no such queue", n.pull(0).with("queueId", 1)),
            ("no such topic", n.pull(0).with("topic", format!("{}-missing", self.unique))),
            ("group offline", by_group(0)),
            ("join", n.heartbeat("one", "b", 5)),
            ("the group's filter", by_group(5)),
            ("newer than the group's", by_group(6)),
            ("same version", n.heartbeat("one", "BB", 5)),
            ("filter kept", by_group(5)),
            ("higher version", n.heartbeat("one", "BB", 6)),
            ("filter replaced", by_group(5)),
            ("other topic", n.on("other").heartbeat("one", "*", 1)),
            ("filter deleted", by_group(0)),
            ("commit with a pull", n.pull(5).with("sysFlag", 5).with("commitOffset", 3)),
            ("committed", n.ask(QUERY_OFFSET)),
            ("make write-only", n.create_topic(1).with("perm", 2)),
            ("write-only", n.pull(0)),
            ("make read-only", n.create_topic(1).with("perm", 4)),
            ("send to read-only", n.send(&[])),
            ("disable the group", settings(n, |group| group.consume_enable = false)),
            ("disabled", n.pull(0)),
        ] {
            self.step(label, n, request).await;
        }
    }

    pub async fn limits(&mut self) {
        let n = &self.begin("limits").await;
        self.fill(n, &["a"; 900]).await;
        self.fill(n, &["b"]).await;
        for size in [100, 100, 100, 300] {
            self.broker.ok(n.send(&[]).with_body(vec![0; size << 10])).await;
        }
        self.await_message(n, 904).await;
        let only_b = |offset| n.pull(offset).with("subscription", "b");
        for (label, request) in [
            ("count", n.pull(0).with("maxMsgNums", 100)),
            ("lower count", n.pull(0).with("maxMsgNums", 3)),
            ("scan", only_b(0)),
            ("scan just short", only_b(100)),
            ("scan just enough", only_b(101)),
            ("longer scan", only_b(0).with("maxMsgNums", 850)),
            ("bytes", n.pull(901)),
            ("bytes of filtered messages", only_b(900)),
            ("one large message", n.pull(904)),
        ] {
            self.step(label, n, request).await;
        }
    }

    pub async fn offsets(&mut self) {
        let n = &self.begin("offsets").await;
        self.step("empty queue", n, n.ask(QUERY_OFFSET)).await;
        self.fill(n, &["a"; 3]).await;
        let search = |millis: i64| n.ask(SEARCH_OFFSET).with("timestamp", millis);
        for (label, request) in [
            ("young queue", n.ask(QUERY_OFFSET)),
            ("zero not wanted", n.ask(QUERY_OFFSET).with("setZeroIfNotFound", false)),
            ("commit without a group", n.commit(1)),
            ("create the group", settings(n, |_| ())),
            ("no topic has an offset", n.ask(CONSUME_STATS).with("topic", "")),
            (
                "commit without a topic",
                n.commit(1).with("topic", format!("{}-missing", self.unique)),
            ),
            ("commit past the end", n.commit(9)),
            ("read", n.ask(QUERY_OFFSET)),
            ("commit backwards", n.commit(2)),
            ("read", n.ask(QUERY_OFFSET)),
            ("min", n.ask(MIN_OFFSET)),
            ("max", n.ask(MAX_OFFSET)),
            ("max of no queue", n.ask(MAX_OFFSET).with("queueId", 7)),
            ("search the past", search(1)),
            ("search the future", search(1 << 50)),
            ("upper bound in the past", search(1).with("boundaryType", "UPPER")),
            ("upper bound in the future", search(1 << 50).with("boundaryType", "UPPER")),
            ("topic statistics", n.ask(TOPIC_STATS)),
            ("group statistics", n.ask(CONSUME_STATS).with("topic", "")),
        ] {
            self.step(label, n, request).await;
        }
        let all = self.broker.ok(Frame::request(ALL_OFFSETS)).await.body;
        let entry = format!("\"{}@{}\":{{0:2}}", n.topic, n.group);
        assert!(String::from_utf8_lossy(&all).contains(&entry));
    }

    pub async fn membership(&mut self, mut first: Wire, mut second: Wire) {
        let n = &self.begin("membership").await;
        self.step("list of nobody", n, n.ask(CONSUMER_LIST)).await;
        self.step("connections of nobody", n, n.ask(CONSUMER_CONNECTIONS)).await;
        first.ok(n.heartbeat("same", "a", 1)).await;
        self.note("the joiner is told", n, &first.notice().await);
        self.step("connections", n, n.ask(CONSUMER_CONNECTIONS)).await;
        self.step("retry topic", n, n.on(retry_topic(&n.group)).pull(0)).await;
        second.ok(n.heartbeat("same", "a", 1)).await;
        self.note("a join is told", n, &first.notice().await);
        self.step("one id twice", n, n.ask(CONSUMER_LIST)).await;
        second.ok(n.ask(UNREGISTER).with("clientID", "another")).await;
        self.note("a leave is told", n, &first.notice().await);
        self.step("after the leave", n, n.ask(CONSUMER_LIST)).await;
        second.ok(n.heartbeat("second", "a", 1)).await;
        first.notice().await;
        drop(second);
        self.note("a close is told", n, &first.notice().await);
        self.step("after the close", n, n.ask(CONSUMER_LIST)).await;

        let long = &Names::new(&n.topic, format!("{:x<121}", n.group));
        self.step("group name too long", long, long.heartbeat("one", "*", 1)).await;
        self.step("not registered", long, long.ask(CONSUMER_LIST)).await;

        let (group, model) = (format!("{}-all", n.group), MessageModel::Broadcasting);
        first.ok(heartbeat_of("one", ConsumerData { group, model, ..Default::default() })).await;
        first.ok(n.on("other").heartbeat("same", "a", 1)).await;
        self.note("new topics are told, broadcasters are not", n, &first.notice().await);
    }

    pub async fn locks(&mut self) {
        let n = &self.begin("locks").await;
        for (label, code, client) in [
            ("take", LOCK, "one"),
            ("renew", LOCK, "one"),
            ("refused", LOCK, "two"),
            ("unlock by another", UNLOCK, "two"),
            ("still refused", LOCK, "two"),
            ("unlock", UNLOCK, "one"),
            ("take over", LOCK, "two"),
        ] {
            self.step(label, n, n.lock(code, client)).await;
        }
    }

    pub async fn retries(&mut self) {
        let n = &self.begin("retries").await;
        let (retry, dead) = (&n.on(retry_topic(&n.group)), &n.on(dead_letter_topic(&n.group)));
        self.broker.ok(n.send(&[("TAGS", "a")])).await;
        self.await_message(n, 0).await;
        let first = self.broker.ok(n.pull(0)).await;
        self.step("no such message", n, n.send_back(&first, 1, 1).with("offset", 1_i64 << 50))
            .await;
        let nameless = |level| n.send_back(&first, level, 1).with("originTopic", "");
        self.step("dead letter without its topic", n, nameless(-1)).await;
        self.step("retry without its topic", n, nameless(1)).await;
        self.await_message(retry, 0).await;
        let second = self.step("retried", retry, retry.pull(0)).await;

        let resend = |count, limit| retry.send(&[("why", "x")]).with("j", count).with("l", limit);
        let mut ends = BTreeMap::from([(&retry.topic, 1), (&dead.topic, 0)]);
        for (label, request, lands_in, locked) in [
            ("at the limit", n.send_back(&second, 1, 1), dead, false),
            ("negative level", n.send_back(&first, -1, 16), dead, false),
            ("negative limit", n.send_back(&first, 1, -1), dead, false),
            ("send at the limit", resend(2, 2), retry, false),
            ("send past the limit", resend(3, 2), dead, false),
            ("send under a lock", resend(0, 16), dead, true),
            ("send back under a lock", n.send_back(&first, 1, 16), retry, true),
        ] {
            if locked {
                self.broker.ok(n.lock(LOCK, "one")).await;
            }
            self.broker.ok(request).await;
            let end = ends.get_mut(&lands_in.topic).unwrap();
            self.await_message(lands_in, *end).await;
            self.step(label, lands_in, lands_in.pull(*end)).await;
            *end += 1;
        }
        self.step("batch to a retry topic", n, batch_of(retry, &["a"])).await;
        self.broker.ok(settings(n, |group| group.retry_queue_nums = 0)).await;
        self.step("no retry queues", n, n.send_back(&first, -1, 16)).await;
        self.step("discarded", n, dead.ask(MAX_OFFSET)).await;
    }

    pub async fn resets(&mut self) {
        let n = &self.begin("resets").await;
        self.fill(n, &["a"; 3]).await;
        let exact = |offset| n.reset(0).with("queueId", 0).with("offset", offset);
        for (label, request) in [
            ("no such group", n.reset(0)),
            ("create the group", settings(n, |_| ())),
            ("to the start", n.reset(0)),
            ("commit is ignored", n.commit(3)),
            ("read", n.ask(QUERY_OFFSET)),
            ("first pull", n.pull(3)),
            ("second pull", n.pull(3)),
            ("to the end", n.reset(-1)),
            ("pull that commits", n.pull(1).with("sysFlag", 5).with("commitOffset", 1)),
            ("overwritten", n.ask(QUERY_OFFSET)),
            ("one past the end", exact(4)),
            ("two past the end", exact(5)),
        ] {
            self.step(label, n, request).await;
        }
    }
}

pub fn batch_of(names: &Names, tags: &[&str]) -> Frame {
    let entry = |&tag| batch::Entry {
        flag: 0,
        body: "body".into(),
        properties: properties::encode([("TAGS", tag), ("KEYS", "k")]),
    };
    let mut frame = names.send(&[("outer", "x")]).with("m", true);
    frame.code = SEND_BATCH;
    frame.with_body(batch::encode(&tags.iter().map(entry).collect::<Vec<_>>()))
}

pub fn settings(names: &Names, change: fn(&mut SubscriptionGroup)) -> Frame {
    let mut group = SubscriptionGroup { group_name: names.group.clone(), ..Default::default() };
    change(&mut group);
    Frame::request(CREATE_GROUP).with_body(json::write(&group))
}
