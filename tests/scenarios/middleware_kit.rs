//! What middleware can do to the call inside it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use harness::Journal;
use rocketmq_actors::middleware::tower::Call;
use rocketmq_actors::middleware::{BatchNext, Deduplicate, Failure, Next, RecentKeys};
use rocketmq_actors::testing::{Member, TestKit};
use rocketmq_actors::{
    App, Batch, BoxError, Config, Extension, Handler, Json, Message, Outcome, Outgoing, Permanent,
    consumer, handlers,
};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tower::limit::{ConcurrencyLimitLayer, RateLimitLayer};
use tower::timeout::TimeoutLayer;
use tower::util::MapRequestLayer;
use tracing::{Instrument, Span, info_span};

const SECOND: Duration = Duration::from_secs(1);
const ONE_ATTEMPT: &str = "handlers.work.retry.attempts = 1";

fn config(settings: &str) -> Config {
    let group = "groups.g.handlers = ['work']\ngroups.g.start_from = 'first'";
    Config::from_toml(format!("{group}\n{settings}")).unwrap()
}

fn app(handler: Handler, settings: &str) -> App {
    App::new(config(settings)).handlers([handler.named("work").topic("t")])
}

/// One queue, which holds the numbers below `count` before the app starts.
async fn start(app: App, count: usize) -> (TestKit, Member) {
    let kit = TestKit::builder().queues(1).build();
    for number in 0..count {
        kit.publish(Outgoing::new("t", number.to_string())).await;
    }
    let member = kit.start(app).await.unwrap();
    (kit, member)
}

async fn run(app: App, count: usize) -> TestKit {
    let (kit, _) = start(app, count).await;
    kit.settled().await;
    kit
}

fn reasons(kit: &TestKit) -> Vec<String> {
    let mut letters = kit.dead_letters("g");
    letters.sort_by_key(Message::body_bytes);
    letters.iter().map(|it| it.property("DEAD_LETTER_REASON").unwrap().to_owned()).collect()
}

fn hangs() -> Handler {
    Handler::from_fn("work", std::future::pending::<()>)
}

/// Notes the numbers of each call, which takes `work`.
fn batches(calls: &Journal<Vec<u64>>, work: Duration) -> Handler {
    let calls = calls.clone();
    Handler::from_fn("work", async move |numbers: Batch<Json<u64>>| {
        sleep(work).await;
        calls.push(numbers.iter().map(|number| number.0).collect());
    })
}

#[tokio::test(start_paused = true)]
async fn a_span_and_a_task_local_around_run_reach_the_handler() {
    tokio::task_local!(static TENANT: &'static str);
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let seen = Journal::default();
    let notes = seen.clone();
    let handler = Handler::from_fn("work", async move || {
        tokio::task::yield_now().await;
        notes.push((TENANT.get(), Span::current().metadata().map(|it| it.name())));
    });
    let around = async |_: Message, next: Next| {
        TENANT.scope("acme", next.run()).instrument(info_span!("tenant")).await
    };
    run(app(handler, "").middleware(around), 1).await;
    assert_eq!(seen.all(), [("acme", Some("tenant"))]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_around_run_fires_also_before_a_batch_and_around_a_spawned_run() {
    struct Dropped(Journal<Instant>);

    impl Drop for Dropped {
        fn drop(&mut self) {
            self.0.push(Instant::now());
        }
    }
    for (takes_batch, spawns) in [(false, false), (false, true), (true, false), (true, true)] {
        let (began, drops) = (Instant::now(), Journal::default());
        let notes = drops.clone();
        let hang = async move || {
            let _dropped = Dropped(notes);
            std::future::pending::<()>().await;
        };
        let handler = match takes_batch {
            true => Handler::from_fn("work", |_: Batch<Message>| hang()),
            false => Handler::from_fn("work", hang),
        };
        let hurry = async move |_: Message, next: Next| match spawns {
            true => timeout(SECOND, tokio::spawn(next.run())).await.map(Result::unwrap),
            false => timeout(SECOND, next.run()).await,
        };
        let hurry = move |message, next| async move { hurry(message, next).await };
        let kit = run(app(handler, ONE_ATTEMPT).middleware(hurry), 1).await;
        assert_eq!(reasons(&kit), ["gave up at attempt 1: deadline has elapsed"]);
        assert!(drops.all()[0] - began < 2 * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn middleware_that_holds_one_of_few_permits_lets_batches_flow_in_order() {
    // With the delay, later messages get the permits first.
    for (order, delay) in [("none", 0), ("none", 1), ("queue", 0), ("queue", 1), ("key", 1)] {
        let (calls, permits) = (Journal::default(), Arc::new(Semaphore::new(8)));
        let limit = move |message: Message, next: Next| {
            let permits = permits.clone();
            async move {
                if delay > 0 {
                    sleep(Duration::from_millis(100 - message.offset())).await;
                }
                let _permit = permits.acquire().await;
                next.run().await
            }
        };
        let settings = format!("groups.g.order = '{order}'\nhandlers.work.timeout = '1s'");
        let handler = batches(&calls, SECOND / 5);
        let kit = run(app(handler, &settings).middleware(limit), 100).await;
        let mut handled = calls.all().concat();
        if order == "none" {
            handled.sort_unstable();
        }
        assert_eq!(handled, Vec::from_iter(0..100), "{order}");
        assert!(kit.deliveries().iter().all(|it| it.outcome == Outcome::Done), "{order}");
    }
}

#[tokio::test(start_paused = true)]
async fn middleware_that_only_takes_its_time_leaves_a_batch_whole() {
    let calls = Journal::default();
    let look_up = async |message: Message, next: Next| {
        sleep(Duration::from_millis(300 + message.offset())).await;
        next.run().await
    };
    run(app(batches(&calls, SECOND), "").middleware(look_up), 100).await;
    assert_eq!(calls.all(), [Vec::from_iter(0..100)]);
}

#[tokio::test(start_paused = true)]
async fn middleware_that_hangs_for_one_message_fails_no_other_of_its_batch() {
    let look_up = async |message: Message, next: Next| match message.offset() {
        0 | 5 => std::future::pending().await,
        _ => next.run().await,
    };
    for order in ["none", "queue"] {
        let (calls, settings) =
            (Journal::default(), format!("groups.g.order = '{order}'\n{ONE_ATTEMPT}"));
        let kit = run(app(batches(&calls, SECOND), &settings).middleware(look_up), 100).await;
        assert_eq!(calls.all().concat(), Vec::from_iter((1..5).chain(6..100)));
        assert_eq!(reasons(&kit), ["gave up at attempt 1: the handler timed out after 900s"; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_around_a_batch_that_permits_split_covers_one_part() {
    static PERMITS: Semaphore = Semaphore::const_new(8);
    let limit = async |_: Message, next: Next| {
        let _permit = PERMITS.acquire().await;
        next.run().await
    };
    for order in ["none", "queue"] {
        let calls = Journal::default();
        let app = app(batches(&calls, SECOND), &format!("groups.g.order = '{order}'"));
        run(app.layer(TimeoutLayer::new(2 * SECOND)).middleware(limit), 100).await;
        assert_eq!(calls.all().concat(), Vec::from_iter(0..100));
    }
}

#[tokio::test(start_paused = true)]
async fn what_follows_a_message_that_middleware_gave_up_on_is_no_duplicate() {
    let impatient = async |message: Message, next: Next| {
        let is_short = (message.offset(), message.attempt()) == (1, 1);
        timeout(if is_short { SECOND / 2 } else { 9 * SECOND }, next.run()).await
    };
    let (calls, once) = (Journal::default(), Deduplicate::by_id(RecentKeys::with_memory(1 << 20)));
    let app = app(batches(&calls, SECOND), "groups.g.order = 'queue'");
    run(app.middleware(once).middleware(impatient), 4).await;
    assert_eq!(calls.all(), [vec![0, 1, 2, 3], vec![1, 2, 3]]);
}

#[tokio::test(start_paused = true)]
async fn outer_middleware_finds_the_error_of_an_inner_layer() {
    let forgive = async |_: Message, next: Next| match next.try_run().await {
        Err(failure) if failure.downcast_ref::<tower::timeout::error::Elapsed>().is_some() => {
            Ok(Outcome::Done)
        }
        other => other,
    };
    let kit = run(app(hangs(), "").middleware(forgive).layer(TimeoutLayer::new(SECOND)), 1).await;
    assert_eq!(kit.deliveries()[0].outcome, Outcome::Done);
}

#[tokio::test(start_paused = true)]
async fn middleware_behind_a_slow_message_of_an_ordered_batch_gets_to_undo_its_work() {
    static CLAIMS: AtomicUsize = AtomicUsize::new(0);
    let claim = async |message: Message, next: Next| {
        sleep(SECOND * u32::from(message.offset() == 0)).await;
        CLAIMS.fetch_add(1, SeqCst);
        let outcome = next.run().await;
        CLAIMS.fetch_sub(usize::from(outcome != Outcome::Done), SeqCst);
        outcome
    };
    let calls = Journal::default();
    run(app(batches(&calls, SECOND), "groups.g.order = 'queue'").middleware(claim), 10).await;
    assert_eq!((calls.all().concat(), CLAIMS.load(SeqCst)), (Vec::from_iter(0..10), 10));
}

#[tokio::test(start_paused = true)]
async fn a_message_is_no_duplicate_after_outer_middleware_has_failed_to_commit_it() {
    let commit = async |message: Message, next: Next| match (next.run().await, message.attempt()) {
        (_, 1) => Err("the commit failed"),
        (outcome, _) => Ok(outcome),
    };
    for takes_batch in [false, true] {
        let calls = Journal::default();
        let notes = calls.clone();
        let handler = match takes_batch {
            true => batches(&calls, SECOND),
            false => Handler::from_fn("work", async move |it: Json<u64>| notes.push(vec![it.0])),
        };
        let once = Deduplicate::by(RecentKeys::with_memory(1 << 20), |_| Some("the same"));
        let kit = run(app(handler, "").middleware(commit).middleware(once), 1).await;
        kit.publish(Outgoing::new("t", "1")).await;
        kit.settled().await;
        assert_eq!(calls.all(), [[0], [0]]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_error_stays_when_middleware_chooses_the_delay() {
    let handler = Handler::from_fn("work", async || Err::<(), _>("no database"));
    let later = async |_: Message, next: Next| match next.run().await {
        Outcome::Retry => Outcome::retry_after(100 * SECOND),
        other => other,
    };
    let settings =
        "groups.g.order = 'queue'\nhandlers.work = { retry.attempts = 2, breaker = false }";
    let (kit, member) = start(app(handler, settings).middleware(later), 1).await;
    let says_why = |it: &rocketmq_actors::Status| {
        it.queues().any(|it| it.reason.as_ref().is_some_and(|it| it.contains("no database")))
    };
    harness::until_status(member.handle(), says_why).await;
    kit.settled().await;
    let all = kit.deliveries();
    assert!(all[1].began - all[0].began >= 100 * SECOND);
    assert_eq!(all[0].error.as_deref(), Some("no database"));
    assert_eq!(reasons(&kit), ["gave up at attempt 2: no database"]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_behind_such_middleware_opens_the_breaker() {
    let handler = Handler::from_fn("work", async || Err::<(), _>("no database"));
    let later =
        async |_: Message, next: Next| next.try_run().await.unwrap_or(Outcome::retry_after(SECOND));
    let (kit, member) =
        start(app(handler, "handlers.work.retry.attempts = 2").middleware(later), 50).await;
    kit.until(|all| all.len() > 150).await;
    assert!(
        member.handle().status().await.groups[0].open_breakers[0].reason.contains("no database")
    );
    assert_eq!(reasons(&kit), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn try_run_shows_each_kind_of_failure_and_passing_it_on_changes_nothing() {
    #[consumer(topic = "t")]
    async fn work(Json(number): Json<u8>, message: Message) -> Result<Outcome, BoxError> {
        match (number, message.attempt()) {
            (0, _) => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
            (1, _) => Err(Permanent::new(io::Error::other("never")).into()),
            (2, _) => panic!("on purpose"),
            _ => Ok(Outcome::Retry),
        }
    }
    let seen = Journal::<(u64, Result<Outcome, Failure>)>::default();
    let notes = seen.clone();
    let watch = move |message: Message, next: Next| {
        let notes = notes.clone();
        async move {
            let result = next.try_run().await;
            notes.push((message.offset(), result.clone()));
            result
        }
    };
    let settings =
        "groups.g.concurrency = 1\nhandlers.work = { retry.attempts = 1, breaker = false }";
    let (kit, _) = start(app(handlers![work].remove(0), settings).middleware(watch), 4).await;
    kit.publish(Outgoing::new("t", "x")).await;
    kit.settled().await;

    let seen = seen.all();
    let failure = |index: usize| seen[index].1.clone().unwrap_err();
    assert_eq!(failure(0).downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::TimedOut);
    assert!(failure(1).is_permanent() && failure(2).is_panic() && failure(4).is_undecodable());
    assert_eq!(failure(1).downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::Other);
    assert!(matches!(seen[3].1, Ok(Outcome::Retry)));
    let expected = [
        "gave up at attempt 1: timed out",
        "never",
        "gave up at attempt 1: the handler panicked: on purpose",
        "gave up at attempt 1: the handler asked for a retry",
        "cannot extract Json<u8>: expected value at line 1 column 1",
    ];
    assert_eq!(reasons(&kit), expected);
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_in_place_of_a_failure_names_the_error() {
    let handler = Handler::from_fn("work", async || Err::<(), _>(io::Error::other("no such card")));
    let give_up = async |_: Message, next: Next| match next.try_run().await {
        Err(failure) if failure.downcast_ref::<io::Error>().is_some() => {
            Outcome::dead_letter("refused")
        }
        _ => Outcome::Done,
    };
    assert_eq!(
        reasons(&run(app(handler, "").middleware(give_up), 1).await),
        ["refused: no such card"]
    );
}

#[tokio::test(start_paused = true)]
async fn middleware_is_shown_an_undecodable_message_as_a_reload_has_set() {
    let seen = Journal::default();
    let notes = seen.clone();
    let watch = move |_: Message, next: Next| {
        let notes = notes.clone();
        async move { next.try_run().await.inspect_err(|it| notes.push(it.outcome())) }
    };
    let handler = Handler::from_fn("work", async |_: Json<bool>| ());
    let (kit, member) = start(app(handler, "").middleware(watch), 0).await;
    member.handle().reconfigure(config("handlers.work.on_undecodable = 'retry'")).await.unwrap();
    kit.publish(Outgoing::new("t", "x")).await;
    assert_eq!(seen.count(1).await[0], Outcome::Retry);
}

#[tokio::test(start_paused = true)]
async fn values_reach_inner_middleware_each_message_and_the_whole_batch() {
    type Own = (Json<u64>, Extension<u64>, Extension<char>);
    let handler = Handler::from_fn("work", async |size: Extension<usize>, all: Batch<Own>| {
        let describe = |(number, double, letter): &Own| {
            Outcome::dead_letter(format!("{} {} {} {}", **number, **double, **letter, *size))
        };
        Vec::from_iter(all.iter().map(describe))
    });
    let app = app(handler, "")
        .middleware(async |message: Message, mut next: Next| {
            next.insert(message.offset());
            next.run().await
        })
        .batch_middleware(async |all: Batch<Message>, mut next: BatchNext| {
            next.insert(all.len());
            next.insert('x');
            next.run().await
        })
        .middleware(async |_: Message, mut next: Next| {
            next.insert(2 * next.get::<u64>().unwrap());
            next.run().await
        });
    assert_eq!(reasons(&run(app, 3).await), ["0 0 x 3", "1 2 x 3", "2 4 x 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_missing_extension_fails_and_names_the_type_and_the_call() {
    let single = Handler::from_fn("work", async |_: Extension<u8>| ());
    let batch = Handler::from_fn("work", async |_: Batch<Message>, _: Extension<u8>| ());
    for (handler, adder) in [(single, "App::middleware"), (batch, "App::batch_middleware")] {
        let reason = reasons(&run(app(handler, ONE_ATTEMPT), 1).await).remove(0);
        let parts = ["gave up", "Extension<u8>", adder, "next.insert::<u8>(..)"];
        assert!(parts.iter().all(|part| reason.contains(part)), "{reason}");
    }
}

#[tokio::test(start_paused = true)]
async fn batch_middleware_times_out_a_batch_and_must_answer_for_each_message() {
    let slow = || batches(&Journal::default(), 10 * SECOND);
    let hurry = async |_: Batch<Message>, next: BatchNext| timeout(SECOND, next.run()).await;
    let kit = run(app(slow(), ONE_ATTEMPT).batch_middleware(hurry), 2).await;
    assert_eq!(reasons(&kit), ["gave up at attempt 1: deadline has elapsed"; 2]);

    let too_few = async |_: Batch<Message>, _: BatchNext| vec![Outcome::Done];
    let kit = run(app(slow(), ONE_ATTEMPT).batch_middleware(too_few), 2).await;
    assert!(reasons(&kit)[1].contains("middleware returned 1 outcomes for a batch of 2"));

    let error =
        kit.start(app(hangs(), "").batch_middleware_for("work", too_few)).await.unwrap_err();
    assert!(error.to_string().contains("takes one message at a time; use App::middleware_for"));
}

#[tokio::test(start_paused = true)]
async fn batch_middleware_cannot_finish_a_message_that_the_handler_never_saw() {
    let calls = Journal::default();
    let forgive = async |all: Batch<Message>, next: BatchNext| {
        next.run().await;
        vec![Outcome::Done; all.len()]
    };
    let kit = TestKit::builder().queues(1).build();
    for body in ["0", "x", "2"] {
        kit.publish(Outgoing::new("t", body)).await;
    }
    let app = app(batches(&calls, SECOND), "groups.g.order = 'queue'").batch_middleware(forgive);
    kit.start(app).await.unwrap();
    kit.settled().await;
    assert_eq!(calls.all(), [[0], [2]]);
}

#[tokio::test(start_paused = true)]
async fn towers_timeout_cancels_a_call_of_either_kind() {
    for handler in [hangs(), batches(&Journal::default(), 10 * SECOND)] {
        let kit =
            run(app(handler, ONE_ATTEMPT).layer_for("work", TimeoutLayer::new(SECOND)), 2).await;
        assert_eq!(reasons(&kit), ["gave up at attempt 1: request timed out"; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn towers_limits_hold_across_calls_and_a_layer_passes_values_and_keeps_errors() {
    static CALLS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    let handler = Handler::from_fn("work", async |Extension(offset): Extension<u64>| {
        let [running, peak] = &CALLS;
        peak.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        sleep(SECOND).await;
        running.fetch_sub(1, SeqCst);
        if offset == 7 { Err(Permanent::new("never")) } else { Ok(()) }
    });
    let with_offset = MapRequestLayer::new(|mut call: Call| {
        call.insert(call.messages()[0].offset());
        call
    });
    let app = (app(handler, "").layer(RateLimitLayer::new(10, 60 * SECOND)))
        .layer(ConcurrencyLimitLayer::new(3))
        .layer(TimeoutLayer::new(2 * SECOND))
        .layer(with_offset);
    let began = Instant::now();
    let kit = run(app, 30).await;
    assert_eq!((CALLS[1].load(SeqCst), reasons(&kit)), (3, vec!["never".to_owned()]));
    assert!(began.elapsed() >= 120 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn towers_retry_calls_the_handler_again_within_one_attempt() {
    #[derive(Clone)]
    struct Again;

    impl<T> tower::retry::Policy<Call, T, Failure> for Again {
        type Future = std::future::Ready<()>;

        fn retry(&mut self, _: &mut Call, result: &mut Result<T, Failure>) -> Option<Self::Future> {
            result.is_err().then(|| std::future::ready(()))
        }

        fn clone_request(&mut self, call: &Call) -> Option<Call> {
            Some(call.clone())
        }
    }
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let handler = Handler::from_fn("work", async || match CALLS.fetch_add(1, SeqCst) {
        0 | 1 => Err("not yet"),
        _ => Ok(()),
    });
    let kit = run(app(handler, "").layer(tower::retry::RetryLayer::new(Again)), 1).await;
    let outcomes = Vec::from_iter(kit.deliveries().into_iter().map(|it| it.outcome));
    assert_eq!((outcomes, CALLS.load(SeqCst)), (vec![Outcome::Done], 3));
}
