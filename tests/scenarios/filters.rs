//! SQL conditions, on the broker and here, and filters in code.

use harness::{
    BROKER_A, Call, Draft, Fixture, Frame, Journal, Recorder, bodies, code, eventually, numbers,
    start, stop, until_status,
};
use rocketmq_actors::pull::Filter;
use rocketmq_actors::{App, Config, Message, Outcome, State, consumer, handlers};

const SQL_OFF: &str = "The broker does not support consumer to filter message by SQL92";

fn order(body: &str, tag: &str, total: &str) -> Draft {
    Draft::from(body).tag(tag).property("total", total)
}

fn handled_by(seen: &Recorder, handler: &str) -> String {
    bodies(&seen.done.matching(|delivery| delivery.handler == handler)).join(" ")
}

#[consumer(topic = "unset", tag = "cancelled", sql = "region = 'eu' AND total > 100")]
async fn refund(body: String, State(seen): State<Journal<String>>) {
    seen.push(body);
}

#[tokio::test]
async fn the_broker_sends_only_what_the_tag_and_the_condition_select() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    let seen = Journal::<String>::default();
    let app = App::new(fixture.config("group.handlers = ['refund']")).state(seen.clone());
    let app = start(app.handlers(handlers![refund])).await;
    let eu = |body, tag, total| order(body, tag, total).property("region", "eu");
    let wanted = eu("wanted", "cancelled", "101");
    let others = [
        eu("small", "cancelled", "100"),
        eu("paid", "paid", "500"),
        order("us", "cancelled", "500"),
    ];
    fixture.publish(others.into_iter().chain([wanted])).await;
    fixture.until_committed(4).await;
    stop(app).await;

    assert_eq!(seen.all(), ["wanted"]);
    let pulled: String = relay.replies.all().iter().map(|(_, reply)| reply.text()).collect();
    assert!(pulled.contains("wanted") && !pulled.contains("small"));
    fixture
        .logs()
        .find("who filters", |log| log.field("message").contains("the broker evaluates"))
        .await;
}

#[tokio::test]
async fn one_handlers_type_error_hides_nothing_from_another() {
    // With other tags the broker filters, and with the same ones it must not.
    for (first, second) in [("a", "it's"), ("it's", "it's"), ("*", "it's")] {
        let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
        let settings = format!(
            "group.handlers = ['record', 'record_other', 'record_batch']
             handlers.record = {{ tag = {first:?}, sql = 'total > 100' }}
             handlers.record_other = {{ tag = {second:?}, sql = \"total IN ('abc', '500')\" }}
             handlers.record_batch.tag = 'plain'"
        );
        let app = fixture.start(&seen, &settings).await;
        let untagged = Draft::from("untagged").property("total", "abc");
        let tagged = [
            order("text", "it's", "abc"),
            order("both", "it's", "500"),
            order("plain", "plain", "abc"),
        ];
        fixture.publish([untagged].into_iter().chain(tagged)).await;
        fixture.until_committed(4).await;
        stop(app).await;

        let (first_gets, second_gets) =
            if first == "a" { ("", "both text") } else { ("both", "text") };
        assert_eq!(handled_by(&seen, "record"), first_gets);
        assert_eq!(handled_by(&seen, "record_other"), second_gets);
        assert_eq!(handled_by(&seen, "record_batch"), "plain");
    }
}

#[tokio::test]
async fn a_broker_that_turns_its_filters_off_gets_the_tags() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    relay.intercept(async |call: Call| match call.frame.field("expressionType") {
        "SQL92" => call.answer(1, SQL_OFF),
        _ => call.forward().await,
    });
    let seen = Recorder::default();
    let app = fixture.start(&seen, "handlers.record.sql = 'total > 100'").await;
    fixture.publish([order("small", "a", "1"), order("large", "a", "101")]).await;
    fixture.until_committed(2).await;
    stop(app).await;
    assert_eq!(handled_by(&seen, "record"), "large");
    fixture.logs().find("who filters", |log| log.field("message").contains("evaluated here")).await;
}

#[tokio::test]
async fn numbers_are_compared_by_value_wherever_the_condition_is_evaluated() {
    const LARGE: &str = "9007199254740993";
    let totals = ["-0.5", "0.0", "0.5", "100.0", "150.5", "9007199254740992", LARGE, "abc"];
    let cases = [
        ("total > 100", "150.5 9007199254740992 9007199254740993"),
        ("total = 100", "100.0"),
        ("total BETWEEN 0 AND 100", "0.0 0.5 100.0"),
        ("total < 0.0", "-0.5"),
        ("total = 9007199254740993", LARGE),
        ("total > credit", LARGE),
        ("total < 0 OR total = 'abc'", "-0.5 abc"),
    ];
    let fixture = Fixture::new(1).await;
    let orders = totals.map(|it| order(it, "a", it).property("credit", "9007199254740992"));
    fixture.publish(orders).await;
    let run = async |sql: &str, wanted: &str, is_off: bool| {
        let ((fixture, relay), seen) = (fixture.other_group().relayed().await, Recorder::default());
        relay.intercept(async move |call: Call| match call.frame.code {
            code::CHECK_FILTER if is_off => call.answer(1, SQL_OFF),
            _ => call.forward().await,
        });
        let settings = format!("group.start_from = 'first'\nhandlers.record.sql = {sql:?}");
        let app = fixture.start(&seen, &settings).await;
        fixture.until_committed(totals.len() as u64).await;
        stop(app).await;
        assert_eq!(handled_by(&seen, "record"), wanted, "{sql}");
    };
    let runs = cases.iter().flat_map(|case| [(case, false), (case, true)]);
    let runs = runs.map(|((sql, wanted), is_off)| Box::pin(run(sql, wanted, is_off)));
    futures::future::join_all(runs).await;
}

#[tokio::test]
async fn what_a_compaction_topic_sends_and_no_condition_selects_is_skipped() {
    // A 4.9 broker ignores the attribute, and filters as usual.
    let mut fixture = Fixture::new(1).await;
    fixture.topic = harness::unique("compacted");
    let create = (Frame::new(code::CREATE_TOPIC).with("topic", &fixture.topic))
        .with("defaultTopic", "TBW102")
        .with("readQueueNums", 1)
        .with("writeQueueNums", 1)
        .with("perm", 6)
        .with("topicFilterType", "SINGLE_TAG")
        .with("order", false)
        .with("attributes", "+cleanup.policy=COMPACTION");
    fixture.referee.demand(BROKER_A, create).await;
    let routed = async || fixture.referee.queues(&fixture.topic).await;
    fixture.queues = eventually("the topic's route", routed, |all| !all.is_empty()).await;

    let seen = Recorder::default();
    let app = fixture.start(&seen, "handlers.record.sql = 'total > 100'").await;
    for (body, total) in [("small", "1"), ("large", "101")] {
        let draft = order(body, "a", total).property("KEYS", body);
        fixture.referee.send(&fixture.queues[0], draft).await;
    }
    fixture.until_committed(2).await;
    stop(app).await;
    assert_eq!(handled_by(&seen, "record"), "large");
    assert!(fixture.referee.read(&format!("%DLQ%{}", fixture.group)).await.is_empty());
}

#[tokio::test]
async fn a_filter_pasted_from_elsewhere_is_refused_with_the_fix() {
    let fixture = Fixture::new(1).await;
    for (key, text, fix) in [
        ("tag", "sql:(n > 1)", "give it as `sql`"),
        ("tag", "region = 'eu'", "give it as `sql`"),
        ("tag", "${shop.tag}", "placeholder"),
        ("tag", "#{shop.tag}", "placeholder"),
        ("sql", "sql:(n > 1)", "remove `sql:`"),
        ("sql", "region = '${shop.region}'", "placeholder"),
        ("topic", "${shop.topic}", "placeholder"),
    ] {
        let settings = fixture.settings(&format!("handlers.record.{key} = {text:?}"));
        let error = Config::from_toml(settings.to_string()).expect_err(text).to_string();
        assert!(error.contains(&format!("handlers.record.{key}: ")), "{error}");
        assert!(error.contains(fix), "{error}");
        let in_code = match key {
            "tag" => Filter::tags(text),
            "sql" => Filter::sql(text),
            _ => continue,
        };
        assert!(in_code.unwrap_err().to_string().contains(fix));
    }
}

#[tokio::test]
async fn a_tag_that_looks_like_a_list_is_warned_of_until_a_message_has_it() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let app = fixture.start(&seen, "handlers.record.tag = 'a,b'").await;
    assert!(app.status().await.groups[0].warnings.iter().any(|it| it.contains("with `||`")));
    fixture.logs().find("the warning", |log| log.warns_of("with `||`")).await;
    fixture.publish([Draft::from(0).tag("a,b")]).await;
    until_status(&app, |status| status.groups[0].warnings.is_empty()).await;
    stop(app).await;
}

#[tokio::test]
async fn a_tag_or_condition_that_matches_none_of_many_messages_is_warned_of() {
    for (filter, named) in [("tag = 'created || piad'", "piad"), ("sql = 'totl > 1'", "totl")] {
        let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
        let app = fixture.start(&seen, &format!("handlers.record.{filter}")).await;
        let tag = |number| if number == 0 { "created" } else { "paid" };
        fixture.publish((0..1500).map(|number| Draft::from(number).tag(tag(number)))).await;
        fixture.until_committed(1500).await;
        let warnings = app.status().await.groups.remove(0).warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(named)), "{warnings:?}");
        fixture.logs().find("the warning", |log| log.warns_of(named)).await;

        fixture.publish([Draft::from(0).tag("piad").property("totl", "2")]).await;
        until_status(&app, |status| status.groups[0].warnings.is_empty()).await;
        stop(app).await;
    }
}

#[tokio::test]
async fn a_retry_returns_to_the_handler_whose_condition_it_meets() {
    let fixture = Fixture::new(1).await;
    let seen =
        Recorder::with(async |it| if it.attempt == 1 { Outcome::Retry } else { Outcome::Done });
    let settings = "group.handlers = ['record', 'record_other']
        handlers.record = { sql = \"total STARTSWITH '1'\", retry.backoff = '1s' }
        handlers.record_other.retry.backoff = '1s'";
    let app = fixture.start(&seen, settings).await;
    fixture.publish([order("one", "a", "10"), order("two", "a", "20")]).await;
    seen.done.count(2).await;
    stop(app).await;
    assert_eq!([handled_by(&seen, "record"), handled_by(&seen, "record_other")], ["one", "two"]);
}

#[tokio::test]
async fn a_bad_or_unreachable_condition_is_an_error_at_start() {
    let fixture = Fixture::new(1).await;
    let text = fixture.settings("handlers.record.sql = 'total >'").to_string();
    let error = Config::from_toml(text).unwrap_err().to_string();
    assert!(error.contains("handlers.record.sql: the SQL condition ends too soon"), "{error}");

    let settings =
        "group.handlers = ['record', 'record_other']\nhandlers.record_other.sql = 'a = 1'";
    let error = fixture.app(&Recorder::default(), settings).start().await.unwrap_err().to_string();
    assert!(error.contains("list the one with the SQL condition first"), "{error}");
}

#[tokio::test]
async fn a_filter_drops_and_counts_but_a_panic_in_it_keeps_the_message() {
    let (fixture, seen) = (Fixture::new(1).await, Recorder::default());
    let number =
        |message: &Message| str::from_utf8(message.body()).unwrap().parse::<u32>().unwrap();
    let app = fixture.app(&seen, "").filter(move |message| number(message) % 2 == 0);
    let app = app
        .filter_for("record", move |message| 8 / number(message) < 3)
        .filter_for("record_other", |_| false);
    let app = start(app).await;
    fixture.publish(0..7).await;
    fixture.until_committed(7).await;
    stop(app).await;
    assert_eq!(numbers(&seen.done.all()), [0, 4, 6]);
    assert_eq!(fixture.metric("messages_total", &[("outcome", "filtered")]), Some(4.0));
    fixture.logs().find("the panic", |log| log.warns_of("a filter panicked")).await;
}
