//! What operators do to a broker. Its answers are recorded from both 4.9.7 and 5.5.0.

use super::sections::settings;
use super::*;
use crate::embedded::codes::*;
use crate::protocol::request::*;
use crate::protocol::retry_topic;

pub const RECORDINGS: [(i32, &str, &str); 2] = [
    (407, "operations-4.9.7.txt", include_str!("../operations-4.9.7.txt")),
    (513, "operations-5.5.0.txt", include_str!("../operations-5.5.0.txt")),
];

/// It changes the broker's settings, and puts them back.
pub async fn run(unique: &str, mut name_server: Wire, broker: Wire) -> String {
    let mut script = Script { broker, unique, transcript: String::new() };
    script.versions().await;
    script.times().await;
    script.missing_queues().await;
    script.deletions(&mut name_server).await;
    script.compaction().await;
    script.read_only(&mut name_server).await;
    script.sizes().await;
    script.replication().await;
    script.transcript
}

fn configure(lines: &'static str) -> Frame {
    Frame::request(UPDATE_BROKER_CONFIG).with_body(lines)
}

impl Script<'_> {
    async fn steps(&mut self, names: &Names, steps: impl IntoIterator<Item = (&str, Frame)>) {
        for (label, request) in steps {
            self.step(label, names, request).await;
        }
    }

    fn remark(&mut self, label: &str, value: impl std::fmt::Debug) {
        writeln!(self.transcript, "{label}: {value:?}").unwrap();
    }

    /// Notes the topic's permissions in its route, once they are as `expected` or it is too late.
    async fn await_route(&mut self, name_server: &mut Wire, names: &Names, expected: Option<i32>) {
        let mut permissions = None;
        for _ in 0..500 {
            let route = json::parse::<TopicRoute>(&name_server.call(names.ask(ROUTE)).await.body);
            permissions = route.ok().and_then(|route| Some(route.queue_datas.first()?.perm));
            if permissions == expected {
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.remark("permissions in the route", permissions);
    }

    async fn versions(&mut self) {
        let n = &self.begin("versions").await;
        self.step("empty queue", n, n.ask(QUERY_OFFSET)).await;
        self.fill(n, &["a"]).await;
        let retry = n.on(retry_topic(&n.group));
        let steps = [
            ("zero not wanted", n.ask(QUERY_OFFSET).with("setZeroIfNotFound", false)),
            ("commit without a group", n.commit(1)),
            ("search the future", n.ask(SEARCH_OFFSET).with("timestamp", 1_i64 << 50)),
            ("lock", n.lock(LOCK, "one")),
        ];
        for (label, request) in steps {
            let reply = self.broker.call(request).await;
            self.remark(label, (reply.code, reply.field("offset")));
        }
        self.broker.ok(retry.send(&[]).with("j", 1).with("l", 5)).await;
        self.broker.ok(n.lock(UNLOCK, "one")).await;
        self.step("a retry, after one sent under a lock", n, retry.send(&[]).with("l", 5)).await;
        self.step("a retry at its limit", n, retry.send(&[]).with("j", 5).with("l", 5)).await;
        self.broker.ok(n.send(&[("TIMER_DELAY_SEC", "1000")])).await;
        self.step("a send after a timer", n, n.send(&[])).await;
    }

    async fn times(&mut self) {
        let n = &self.begin("times").await;
        let empty = self.broker.ok(n.ask(EARLIEST_STORE_TIME)).await;
        self.remark("earliest time of an empty queue", empty.field("timestamp"));
        self.fill(n, &["a"]).await;
        let first = n.messages(&self.broker.ok(n.pull(0)).await).remove(0);
        let stored = crate::client::epoch_millis(first.stored_at());
        let earliest = self.broker.ok(n.ask(EARLIEST_STORE_TIME)).await;
        self.remark("it is that of the first message", earliest.parse("timestamp") == Ok(stored));

        let info = self.broker.ok(Frame::request(RUNTIME_INFO)).await;
        let table = json::parse::<Value>(&info.body).unwrap()["table"].take();
        let booted: i64 = table["bootTimestamp"].as_str().unwrap().parse().unwrap();
        let (numbers, words): (Vec<_>, Vec<_>) = (table["runtime"].as_str().unwrap().split(' '))
            .partition(|word| word.parse::<i64>().is_ok());
        let parts = numbers.iter().zip([86_400, 3600, 60, 1]);
        let seconds: i64 = parts.map(|(number, unit)| number.parse::<i64>().unwrap() * unit).sum();
        self.remark("the words of the runtime", words.join(" "));
        let gap = booted + seconds * 1000 - stored;
        self.remark("boot and runtime give the time", (-1000..30_000).contains(&gap));
    }

    async fn missing_queues(&mut self) {
        let n = &self.begin("missing-queues").await;
        self.broker.ok(settings(n, |_| ())).await;
        for id in [1_000_000, i32::MAX] {
            let query = n.ask(QUERY_OFFSET).with("queueId", id);
            let commit = n.commit(i64::MAX).with("queueId", id);
            self.steps(n, [("none", query.clone()), ("commit", commit), ("read", query)]).await;
        }
        let statistics = self.broker.ok(n.ask(CONSUME_STATS)).await;
        let table: crate::protocol::OffsetTable<Value> = json::parse(&statistics.body).unwrap();
        self.remark(
            "queues in the statistics",
            Vec::from_iter(table.offsets.keys().map(|it| it.id())),
        );
    }

    async fn deletions(&mut self, name_server: &mut Wire) {
        let n = &self.begin("deletions").await;
        self.await_route(name_server, n, Some(6)).await;
        self.broker.ok(settings(n, |_| ())).await;
        self.fill(n, &["a"; 2]).await;
        self.broker.ok(n.commit(2)).await;
        let held = self.broker.start(n.long_poll(2, 100)).await;
        // The pull must be held before its topic goes.
        tokio::time::sleep(Duration::from_millis(500)).await;
        let steps = [
            ("delete the topic", n.ask(DELETE_TOPIC)),
            ("pull", n.pull(0)),
            ("end", n.ask(MAX_OFFSET)),
            ("offset", n.ask(QUERY_OFFSET)),
        ];
        self.steps(n, steps).await;
        self.await_route(name_server, n, Some(6)).await;
        name_server.ok(n.ask(DELETE_ROUTE)).await;
        self.await_route(name_server, n, None).await;
        self.broker.ok(n.create_topic(1)).await;
        self.fill(n, &["b"; 3]).await;
        let woken = self.broker.finish(held).await;
        let seen = Vec::from_iter(
            n.messages(&woken).iter().map(|it| (it.offset(), it.tag() == Some("b"))),
        );
        self.remark("the held pull gets, of the new queue", seen);

        let query = || n.ask(QUERY_OFFSET).with("setZeroIfNotFound", false);
        let delete = || Frame::request(DELETE_GROUP).with("groupName", &n.group);
        let steps = [
            ("commit", n.commit(1)),
            ("delete the group", delete()),
            ("offset", query()),
            ("commit", n.commit(2)),
            ("delete with cleanOffset", delete().with("cleanOffset", true)),
            ("offset", query()),
            ("commit", n.commit(3)),
            ("create the group", settings(n, |_| ())),
            ("commit", n.commit(3)),
            ("delete with removeOffset", delete().with("removeOffset", true)),
            ("offset", query()),
        ];
        self.steps(n, steps).await;
    }

    async fn compaction(&mut self) {
        let n = &self.begin("compaction").await;
        // An attribute can be given only to a new topic.
        let n = &n.on(format!("{}-new", n.topic));
        self.broker.ok(n.create_topic(1).with("attributes", "+cleanup.policy=COMPACTION")).await;
        for tag in ["a", "b"] {
            self.broker.ok(n.send(&[("TAGS", tag), ("KEYS", tag)])).await;
        }
        self.await_message(n, 1).await;
        let filtered = self.broker.ok(n.pull(0).with("subscription", "a")).await;
        self.remark("messages that a filter for one lets through", n.messages(&filtered).len());
        self.remark("the first has the commit-log offset 0", log_offset(&filtered) == 0);
        self.steps(n, [("past the end", n.pull(9)), ("no key", n.send(&[]))]).await;
    }

    async fn read_only(&mut self, name_server: &mut Wire) {
        let n = &self.begin("read-only").await;
        let ordered = n.on(format!("{}-ordered", n.topic));
        self.broker.ok(ordered.create_topic(1).with("order", true)).await;
        self.fill(n, &["a"]).await;
        let pulled = self.broker.ok(n.pull(0)).await;
        self.broker.ok(configure("brokerPermission=4")).await;
        self.await_route(name_server, n, Some(4)).await;
        let steps = [
            ("send", n.send(&[])),
            ("send to the retry topic", n.on(retry_topic(&n.group)).send(&[])),
            ("send to an ordered topic", ordered.send(&[])),
            ("send back", n.send_back(&pulled, 1, 16)),
            ("commit", n.commit(1)),
            ("make it write-only", configure("brokerPermission=2")),
            ("pull", n.pull(0)),
            ("open it", configure("brokerPermission=6")),
        ];
        self.steps(n, steps).await;
        self.await_route(name_server, n, Some(6)).await;
    }

    async fn sizes(&mut self) {
        let n = &self.begin("sizes").await;
        self.broker
            .ok(n.send(&[("UNIQ_KEY", &"0".repeat(32)), ("long", &"x".repeat(32_600))]))
            .await;
        self.await_message(n, 0).await;
        let pulled = self.broker.ok(n.pull(0)).await;
        let steps = [
            ("send back long properties", n.send_back(&pulled, 1, 16)),
            ("largest body", n.send(&[]).with_body(vec![0; 4 << 20])),
            ("larger body", n.send(&[]).with_body(vec![0; (4 << 20) + 1])),
        ];
        self.steps(n, steps).await;
    }

    async fn replication(&mut self) {
        let n = &self.begin("replication").await;
        self.fill(n, &["a"]).await;
        let pulled = self.broker.ok(n.pull(0)).await;
        let steps = [
            ("ask for a replica", configure("brokerRole=SYNC_MASTER\ninSyncReplicas=2")),
            ("send", n.send(&[])),
            ("send without waiting", n.send(&[("WAIT", "false")])),
            ("send back", n.send_back(&pulled, 1, 16)),
            ("ask for none", configure("brokerRole=ASYNC_MASTER\ninSyncReplicas=1")),
            ("send", n.send(&[])),
        ];
        self.steps(n, steps).await;
    }
}
