//! SQL conditions, on the broker and here, and filters in code.

use harness::{Call, Draft, Fixture, Journal, Recorder, bodies, code, numbers, start, stop};
use rocketmq_actors::{App, Message, Outcome, State, consumer, handlers};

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
async fn what_the_broker_selects_and_no_handler_claims_is_dead_lettered() {
    let (fixture, relay) = Fixture::new(1).await.relayed().await;
    relay.intercept(async |mut call: Call| {
        if call.frame.code == code::PULL && call.frame.field("expressionType") == "SQL92" {
            call.frame = call.frame.with("subscription", "total > 0");
        }
        call.forward().await
    });
    let app = fixture.start(&Recorder::default(), "handlers.record.sql = 'total > 100'").await;
    fixture.publish([order("small", "a", "1")]).await;
    assert!(
        fixture.dead_letters(1).await[0].property("DEAD_LETTER_REASON").contains("SQL selected")
    );
    stop(app).await;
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
    let error = rocketmq_actors::Config::from_toml(text).unwrap_err().to_string();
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
