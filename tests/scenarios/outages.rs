//! Handlers whose calls all fail, and the breaker. These run on the test kit's paused clock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use harness::{Gate, Journal};
use rocketmq_actors::middleware::{Deduplicate, SeenStore};
use rocketmq_actors::testing::{Delivery, Member, TestKit};
use rocketmq_actors::{
    App, Batch, BoxError, Config, Json, Outcome, Outgoing, ResultExt, State, consumer, handlers,
};
use tokio::time::{Instant, interval, sleep};

const ORDERS: [&str; 3] = ["none", "key", "queue"];
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct Database {
    is_down: Arc<AtomicBool>,
}

impl Database {
    /// Zero is refused for good, and a negative amount fails each time.
    async fn book(&self, amount: i64) -> Result<(), BoxError> {
        sleep(Duration::from_millis(10)).await;
        if self.is_down.load(SeqCst) {
            return Err("connection refused".into());
        }
        std::num::NonZeroI64::try_from(amount).permanent()?;
        Ok(u64::try_from(amount).map(drop)?)
    }
}

impl SeenStore for Database {
    async fn contains(&self, _: &str) -> Result<bool, BoxError> {
        self.book(1).await.map(|()| false)
    }

    async fn insert(&self, _: &str) -> Result<(), BoxError> {
        self.book(1).await
    }
}

#[consumer(topic = "payments", retry(attempts = 5, backoff = "1s"))]
async fn book(Json(amount): Json<i64>, State(database): State<Database>) -> Result<(), BoxError> {
    database.book(amount).await
}

#[consumer(topic = "payments", retry(attempts = 5, backoff = "1s"), batch(size = 10))]
async fn book_all(
    amounts: Batch<Json<i64>>,
    State(database): State<Database>,
) -> Result<(), BoxError> {
    futures::future::try_join_all(amounts.iter().map(|it| database.book(it.0))).await.map(drop)
}

#[consumer(topic = "payments", breaker = false, on_undecodable = "retry", retry(attempts = 2))]
async fn unguarded(
    Json(amount): Json<i64>,
    State(database): State<Database>,
) -> Result<(), BoxError> {
    database.book(amount).await
}

#[consumer(topic = "audit", breaker(failure_rate = 0.5, min_calls = 10, patience = "1m"))]
async fn audit(Json(amount): Json<i64>) -> Result<(), std::num::TryFromIntError> {
    u64::try_from(amount).map(drop)
}

struct Service {
    kit: TestKit,
    database: Database,
    member: Member,
    sent: AtomicUsize,
}

fn config(listed: &[&str], order: &str, more: &str) -> Config {
    let all = ["book", "book_all", "unguarded", "audit"].into_iter();
    let off =
        all.filter(|it| !listed.contains(it)).map(|it| format!("handlers.{it}.enabled = false\n"));
    let group =
        format!("groups.g = {{ handlers = {listed:?}, order = '{order}', start_from = 'first' }}");
    Config::from_toml(format!("{}{group}\n{more}", String::from_iter(off))).unwrap()
}

fn app(config: Config, database: &Database) -> App {
    App::new(config).state(database.clone()).handlers(handlers![book, book_all, unguarded, audit])
}

impl Service {
    async fn start(listed: &[&str], order: &str, more: &str) -> Self {
        let (kit, database) = (TestKit::new(), Database::default());
        let member = kit.start(app(config(listed, order, more), &database)).await.unwrap();
        Self { kit, database, member, sent: AtomicUsize::new(0) }
    }

    /// Each message has a key of its own.
    async fn publish(&self, bodies: impl IntoIterator<Item = impl ToString>) {
        for body in bodies {
            let key = self.sent.fetch_add(1, SeqCst);
            let message = Outgoing::new("payments", body.to_string()).order_key(key.to_string());
            self.kit.publish(message).await;
        }
    }

    async fn backlog(&self, bodies: Vec<&str>) {
        self.member.handle().pause("g").await.unwrap();
        self.publish(bodies).await;
        self.member.handle().resume("g").await.unwrap();
    }

    /// Sends `rate` good messages in each of these `seconds`.
    async fn traffic(&self, rate: u32, seconds: u32) {
        let mut ticks = interval(SECOND / rate);
        for _ in 0..rate * seconds {
            ticks.tick().await;
            self.publish([1]).await;
        }
    }

    async fn until_done(&self, count: usize) -> Duration {
        let began = Instant::now();
        self.kit.until(|all| all.iter().filter(is_done).count() >= count).await;
        began.elapsed()
    }

    async fn breaker(&self) -> Option<String> {
        Some(self.member.handle().status().await.groups[0].open_breakers.first()?.reason.clone())
    }
}

fn is_done(delivery: &&Delivery) -> bool {
    delivery.outcome == Outcome::Done
}

#[tokio::test(start_paused = true)]
async fn an_outage_costs_no_dead_letter_and_its_end_is_noticed_within_seconds() {
    for (order, rate, handler) in ORDERS
        .into_iter()
        .flat_map(|order| [(order, 10, "book"), (order, 1, "book"), (order, 10, "book_all")])
    {
        let (service, case) = (Service::start(&[handler], order, "").await, (order, rate, handler));
        service.traffic(rate, 2).await;
        service.database.is_down.store(true, SeqCst);
        service.traffic(rate, 60).await;

        let (status, reason) = (service.member.handle().status().await, service.breaker().await);
        assert!(status.live && status.ready, "{case:?}: {status:?}");
        assert!(reason.is_some_and(|it| it.contains("connection refused")), "{case:?}");
        let probes =
            service.kit.deliveries().into_iter().filter(|it| it.began.elapsed() < SECOND * 30);
        assert!((10..=25).contains(&probes.count()), "{case:?}");
        let lag: u64 = status.queues().map(|it| it.lag).sum();
        assert!(lag >= u64::from(rate) * 58, "{case:?}: the lag is {lag}");

        service.database.is_down.store(false, SeqCst);
        service.until_done(rate as usize * 2 + 20).await;
        assert_eq!(service.breaker().await, None, "{case:?}");
        let took = service.until_done(rate as usize * 62).await;
        assert!(
            took < SECOND * 5 && service.kit.dead_letters("g").is_empty(),
            "{case:?}: {took:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_deploy_dead_letters_nothing_however_few_messages_come() {
    for (order, count, apart) in [("none", 600, 0), ("none", 3, 4), ("key", 3, 4), ("queue", 30, 0)]
    {
        let more = "handlers.book.on_undecodable = 'dead_letter'";
        let service = Service::start(&["book"], order, more).await;
        for _ in 0..count {
            service.publish(["{}"]).await;
            sleep(SECOND * apart).await;
        }
        sleep(SECOND * 600).await;
        assert_eq!(service.kit.dead_letters("g").len(), 0, "{order} {count}");
        assert!(service.breaker().await.unwrap().contains("cannot extract Json<i64>"));
        service.member.stop().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_run_of_bad_messages_keeps_no_good_one_waiting() {
    for (order, bad) in [("none", "-1"), ("none", "{}"), ("key", "-1"), ("key", "{}")] {
        let service = Service::start(&["book"], order, "").await;
        service.backlog([[bad; 500], ["1"; 500]].concat()).await;
        let took = service.until_done(500).await;
        assert!(took < SECOND * 5, "{order} {bad}: a backlog took {took:?}");

        // Probes have to search for these.
        service.backlog([[bad; 200], ["1"; 200], [bad; 200]].concat()).await;
        let took = service.until_done(700).await;
        assert!(took < SECOND * 30, "{order} {bad}: those between two runs took {took:?}");

        sleep(SECOND * 100).await;
        for count in 701..705 {
            service.publish([1]).await;
            let took = service.until_done(count).await;
            assert!(took < SECOND * 5, "{order} {bad}: a new message took {took:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_steady_fifth_of_bad_messages_gets_exactly_its_attempts() {
    for (order, bad, attempts) in
        [("none", "{}", 1), ("none", "-1", 5), ("key", "-1", 5), ("queue", "-1", 5)]
    {
        let (service, mut random) =
            (Service::start(&["book"], order, "").await, fastrand::Rng::with_seed(3));
        let bodies = Vec::from_iter((0..500).map(|_| if random.u32(..5) == 0 { bad } else { "1" }));
        let good = bodies.iter().filter(|body| **body == "1").count();
        service.publish(bodies).await;
        let took = service.until_done(good).await;
        assert!(order == "queue" || took < SECOND, "{order} {bad}: {took:?}");
        service.kit.settled().await;
        let counts = (service.kit.dead_letters("g").len(), service.kit.deliveries().len());
        assert_eq!(counts, (500 - good, good + (500 - good) * attempts), "{order} {bad}");
    }
}

#[tokio::test(start_paused = true)]
async fn bad_messages_alone_are_given_up_one_at_a_time_once_the_patience_is_over() {
    for order in ORDERS {
        let service =
            Service::start(&["book"], order, "handlers.book.breaker.patience = '2m'").await;
        service.publish([-1; 30]).await;
        sleep(SECOND * 119).await;
        assert_eq!(service.kit.dead_letters("g").len(), 0, "{order}");
        sleep(SECOND * 10).await;
        assert!(service.breaker().await.unwrap().contains("its patience is over"), "{order}");
        assert!(service.kit.dead_letters("g").len() <= 5, "{order}");
        service.kit.settled().await;
        sleep(SECOND * 65).await;
        assert_eq!((service.kit.dead_letters("g").len(), service.breaker().await), (30, None));
    }
}

#[tokio::test(start_paused = true)]
async fn bad_keys_beyond_the_reach_of_probes_hold_up_a_good_one_only_for_the_patience() {
    let settings = "groups.g = { handlers = ['audit'], order = 'key', start_from = 'first' }";
    let kit = TestKit::new();
    let bodies = ["-1"; 8000].into_iter().chain(["1"]);
    for (key, body) in bodies.enumerate() {
        kit.publish(Outgoing::new("audit", body).order_key(key.to_string())).await;
    }
    let app = App::new(Config::from_toml(settings).unwrap()).handlers(handlers![audit]);
    let member = kit.start(app).await.unwrap();
    sleep(SECOND * 55).await;
    assert_eq!(member.handle().status().await.groups[0].open_breakers.len(), 1);
    assert!(kit.deliveries().len() < 200);
    sleep(SECOND * 10).await;
    assert_eq!(
        (kit.deliveries().iter().filter(is_done).count(), kit.dead_letters("g").len()),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_the_store_for_duplicates_opens_the_breaker_too() {
    let (kit, database) = (TestKit::new(), Database::default());
    let app = app(config(&["book"], "none", ""), &database);
    let member = kit.start(app.middleware(Deduplicate::by_id(database.clone()))).await.unwrap();
    let service = Service { kit, database, member, sent: AtomicUsize::new(0) };
    service.database.is_down.store(true, SeqCst);
    service.traffic(5, 60).await;
    assert!(service.breaker().await.unwrap().contains("duplicate: connection refused"));
    service.database.is_down.store(false, SeqCst);
    service.until_done(300).await;
    assert_eq!(service.kit.dead_letters("g").len(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_leaves_its_backlog_in_the_topic_and_the_memory_to_other_handlers() {
    for order in ORDERS {
        let service = Service::start(&["book", "audit"], order, "client.memory = '2MiB'").await;
        service.database.is_down.store(true, SeqCst);
        service.publish((0..1000).map(|_| format!("1{}", " ".repeat(8000)))).await;
        sleep(SECOND * 10).await;
        let held: usize =
            service.member.handle().status().await.queues().map(|it| it.buffered_bytes).sum();
        assert!(held < 1 << 20, "{order}: it holds {held} bytes");
        for key in 0..500 {
            let body = format!("1{}", " ".repeat(8000));
            service.kit.publish(Outgoing::new("audit", body).order_key(key.to_string())).await;
        }
        assert!(service.until_done(500).await < SECOND, "{order}");

        service.database.is_down.store(false, SeqCst);
        service.kit.settled().await;
        let done = service.kit.deliveries();
        let ids = Vec::from_iter(done.iter().filter(is_done).map(|it| it.message.id()));
        assert_eq!((ids.len(), BTreeSet::from_iter(ids).len()), (1500, 1500), "{order}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deploy_during_an_outage_is_quick_and_repeats_nothing() {
    for order in ORDERS {
        let service = Service::start(&["book"], order, "").await;
        service.database.is_down.store(true, SeqCst);
        service.traffic(20, 20).await;
        service.kit.start(app(config(&["book"], order, ""), &service.database)).await.unwrap();
        let began = Instant::now();
        service.member.stop().await.unwrap();
        assert!(began.elapsed() < SECOND * 2, "{order}");
        service.traffic(20, 20).await;
        service.database.is_down.store(false, SeqCst);
        service.kit.settled().await;
        let done = service.kit.deliveries().iter().filter(is_done).count();
        assert_eq!((done, service.kit.dead_letters("g").len()), (800, 0), "{order}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_attribute_sets_the_breaker_and_a_reload_overrides_it() {
    let service = Service::start(&["unguarded", "audit"], "key", "").await;
    service.publish(["{}"; 30]).await;
    service.kit.settled().await;
    assert_eq!((service.kit.dead_letters("g").len(), service.kit.deliveries().len()), (30, 60));

    for key in 0..5 {
        service.kit.publish(Outgoing::new("audit", "-1").order_key(key.to_string())).await;
    }
    sleep(SECOND).await;
    assert!(service.breaker().await.unwrap().contains("\"audit\""));
    sleep(SECOND * 60).await;
    assert!(service.breaker().await.unwrap().contains("its patience is over"));

    let changes = "handlers.audit = { breaker = false, retry.attempts = 1 }
                   handlers.unguarded = { breaker = true, on_undecodable = 'dead_letter' }";
    let changed = config(&["unguarded", "audit"], "key", changes);
    let reloaded = service.member.handle().reconfigure(changed).await.unwrap();
    assert_eq!((reloaded.applied.len(), service.breaker().await), (4, None), "{reloaded:?}");
    service.publish(["{}"]).await;
    service.kit.settled().await;
    let tried = service.kit.deliveries().iter().filter(|it| it.handler == "unguarded").count();
    assert_eq!((service.kit.dead_letters("g").len(), tried), (36, 61));
    service.publish(["{}"; 30]).await;
    sleep(SECOND).await;
    assert!(service.breaker().await.unwrap().contains("\"unguarded\""));
}

#[tokio::test(start_paused = true)]
async fn permanent_errors_are_obeyed_at_once_and_each_dead_letter_waits_for_its_callback() {
    let (kit, letters, gate) = (TestKit::new(), Journal::default(), Gate::default());
    let (seen, passage) = (letters.clone(), gate.clone());
    let app =
        app(config(&["book"], "key", ""), &Database::default()).on_dead_letter(move |letter| {
            seen.push(letter);
            let passage = passage.clone();
            async move { passage.pass().await }
        });
    let app =
        app.on_dead_letter(async |_| std::panic::resume_unwind(Box::new("a faulty callback")));
    kit.start(app).await.unwrap();
    for key in 0..30 {
        kit.publish(Outgoing::new("payments", "0").order_key(key.to_string())).await;
    }
    let letter = letters.count(30).await.remove(0);
    assert_eq!((letter.group(), letter.message().body()), ("g", &b"0"[..]));
    assert!(letter.reason().contains("out of range"), "{letter:?}");
    sleep(SECOND).await;
    assert_eq!((kit.dead_letters("g").len(), kit.committed("g", "payments")), (30, 0));
    gate.open();
    kit.settled().await;
    assert_eq!((kit.deliveries().len(), letters.size()), (30, 30));
}
