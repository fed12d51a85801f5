use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use serde::Deserialize;

use super::Input;
use crate::config::RetryPlan;
use crate::outcome::{Verdict, Verdicts};
use crate::{
    Batch, Bytes, FromMessage, Handler, Json, Message, Outcome, Rejection, State, States, consumer,
    handlers,
};

const DONE: Verdict = Verdict::Returned(Outcome::Done);
const RETRY: Verdict = Verdict::Returned(Outcome::Retry);

#[derive(Deserialize)]
struct Order {
    id: u32,
}

/// The ids that each call of a batch handler was given.
type Calls = Arc<Mutex<Vec<Vec<u32>>>>;

fn messages(bodies: &[&str]) -> Vec<Message> {
    bodies.iter().map(|body| message(body.as_bytes())).collect()
}

fn message(body: &[u8]) -> Message {
    Message::builder("orders").body(body).build()
}

fn call(handlers: Vec<Handler>, messages: &[Message], states: &States) -> Verdicts {
    let input = Input::new(messages, states, false);
    let call = AssertUnwindSafe(async { handlers[0].call(&input).await });
    let answer = call.catch_unwind().now_or_never().unwrap();
    answer.map_or_else(|panic| Verdicts::All(Verdict::from_panic(&*panic)), |it| it.into_parts().0)
}

fn verdict(handlers: Vec<Handler>, body: impl AsRef<[u8]>) -> Verdict {
    match call(handlers, &[message(body.as_ref())], &States::default()) {
        Verdicts::All(verdict) => verdict,
        each => panic!("{each:?} for a single message"),
    }
}

fn undecodable(verdict: Verdict) -> String {
    match verdict {
        Verdict::Undecodable(reason) => reason,
        other => panic!("{other:?} is not undecodable"),
    }
}

fn dead_letter(reason: &str) -> Verdict {
    Verdict::Returned(Outcome::dead_letter(reason))
}

/// A number. The other bodies fail in each way that an extractor can.
struct Moody(u32);

impl FromMessage for Moody {
    fn from_message(message: &Message, states: &States) -> Result<Self, Rejection> {
        match String::from_message(message, states)?.as_str() {
            "panic" => panic!("the decoder broke"),
            "later" => Err(Rejection::retry("no schema yet")),
            text => text.parse().map(Self).map_err(|_| Rejection::undecodable("not a number")),
        }
    }
}

fn moody_verdict(body: &str) -> Verdict {
    match body {
        "panic" => Verdict::Panicked("the decoder broke".into()),
        "later" => Verdict::Failed("cannot extract Moody: no schema yet".into()),
        _ => Verdict::Undecodable("cannot extract Moody: not a number".into()),
    }
}

#[consumer(topic = "orders")]
async fn echo_id(Json(order): Json<Order>) -> Outcome {
    Outcome::dead_letter(order.id.to_string())
}

#[consumer(topic = "orders")]
async fn retry_odd(numbers: Batch<Moody>, State(calls): State<Calls>) -> Vec<Outcome> {
    calls.lock().push(numbers.iter().map(|number| number.0).collect());
    numbers.iter().map(|n| if n.0 % 2 == 1 { Outcome::Retry } else { Outcome::Done }).collect()
}

#[test]
fn the_attribute_is_declared_as_written() {
    #[consumer(
        topic = "clicks",
        tag = "a||b",
        timeout = "1500ms",
        retry(attempts = 5, backoff = "1s", max_backoff = "1m"),
        batch(size = 500, bytes = "4KiB", wait = "200ms")
    )]
    async fn r#loop(_: Batch<Message>) {}

    let listed = handlers![r#loop];
    let declared = listed[0].declared();
    let [short, timeout, second, minute] =
        [200, 1500, 1000, 60_000].map(|millis| Some(Duration::from_millis(millis)));
    assert_eq!((&*declared.name, &*declared.topics), ("loop", &["clicks".to_owned()][..]));
    assert_eq!(declared.tag.as_deref(), Some("a || b"));
    assert_eq!(declared.timeout, timeout);
    assert_eq!(
        declared.retry,
        RetryPlan { attempts: Some(5), backoff: second, max_backoff: minute }
    );
    assert_eq!((declared.batch_size, declared.batch_bytes), (Some(500), Some(4096)));
    assert_eq!(declared.batch_wait, short);
}

#[test]
fn keys_left_out_stay_unset_and_the_argument_decides_the_kind() {
    let listed = handlers![echo_id, retry_odd];
    let (single, batch) = (listed[0].declared(), listed[1].declared());
    assert_eq!((&single.tag, single.timeout, single.retry), (&None, None, RetryPlan::default()));
    assert_eq!((single.takes_batch, batch.takes_batch, batch.batch_size), (false, true, None));
}

#[test]
fn the_function_stays_callable() {
    assert_eq!(echo_id(Json(Order { id: 7 })).now_or_never(), Some(Outcome::dead_letter("7")));
    let outcomes = retry_odd(Batch::from([Moody(1), Moody(2)]), State(Calls::default()));
    assert_eq!(outcomes.now_or_never(), Some(vec![Outcome::Retry, Outcome::Done]));
}

#[test]
fn a_handler_is_found_by_path_or_import_and_keeps_its_own_name() {
    mod nested {
        #[crate::consumer(topic = "orders")]
        pub async fn states() {}
    }
    use nested::states as renamed;

    let listed = handlers![nested::states, renamed, self::echo_id,];
    let names: Vec<_> = listed.iter().map(Handler::name).collect();
    assert_eq!(names, ["states", "states", "echo_id"]);
    assert!(handlers![].is_empty());
}

#[test]
fn a_declarative_macro_can_write_a_handler() {
    macro_rules! count {
        ($name:ident, $topic:expr, $batch:ty) => {
            #[consumer(topic = $topic)]
            async fn $name(batch: $batch) -> Outcome {
                Outcome::dead_letter(batch.len().to_string())
            }
        };
    }
    count!(count_clicks, "clicks", crate::Batch<String>);

    let verdicts = call(handlers![count_clicks], &messages(&["a", "b"]), &States::default());
    assert_eq!(verdicts, Verdicts::All(dead_letter("2")));
}

#[test]
fn every_argument_sees_the_same_message() {
    #[consumer(topic = "orders")]
    async fn all(m: Message, text: String, bytes: Bytes, n: Json<u8>, s: State<char>) -> Outcome {
        Outcome::dead_letter(format!("{} {text} {bytes:?} {} {}", m.topic(), *n, *s))
    }
    let verdicts = call(handlers![all], &messages(&["42"]), &States::default().with('s'));
    assert_eq!(verdicts, Verdicts::All(dead_letter("orders 42 b\"42\" 42 s")));
}

#[test]
fn bad_json_is_undecodable_with_the_type_and_the_place() {
    assert_eq!(verdict(handlers![echo_id], r#"{"id": 7}"#), dead_letter("7"));
    assert_eq!(
        undecodable(verdict(handlers![echo_id], "{}")),
        "cannot extract Json<Order>: missing field `id` at line 1 column 2"
    );
    for body in ["", r#"{"id": 7} {}"#, &"[".repeat(100_000)] {
        assert!(undecodable(verdict(handlers![echo_id], body)).contains("at line 1"));
    }
}

#[test]
fn a_reason_does_not_quote_a_large_body_whole() {
    let body = format!(r#"{{"id": "{}"}}"#, "订".repeat(100_000));
    let reason = undecodable(verdict(handlers![echo_id], body));
    assert!(reason.len() < 500, "{reason}");
    assert!(reason.contains("invalid type: string") && reason.contains("expected u32"), "{reason}");
}

#[test]
fn only_text_is_a_string_but_anything_is_bytes() {
    #[consumer(topic = "orders")]
    async fn text(_: String) {}
    #[consumer(topic = "orders")]
    async fn raw(_: Bytes) {}

    let reason = undecodable(verdict(handlers![text], b"ab\xff"));
    assert!(
        reason.starts_with("cannot extract String: the body is not UTF-8 at byte 2"),
        "{reason}"
    );
    assert_eq!(verdict(handlers![raw], b"ab\xff"), DONE);
}

#[test]
fn an_extractor_may_refuse_ask_for_a_retry_or_panic() {
    #[consumer(topic = "orders")]
    async fn single(_: Moody) {}

    for body in ["junk", "later", "panic"] {
        assert_eq!(verdict(handlers![single], body), moody_verdict(body));
    }
}

#[test]
fn missing_states_are_named_once_wherever_they_are_asked_for() {
    #[consumer(topic = "orders")]
    async fn needy(_: State<u8>, _: Batch<(State<u16>, State<u8>)>, _: State<u32>) {}

    let handler = &handlers![needy][0];
    assert_eq!(handler.missing_states(&States::default()), ["u8", "u16", "u32"]);
    assert_eq!(handler.missing_states(&States::default().with(1_u8).with(1_u32)), ["u16"]);
}

#[test]
fn a_missing_state_never_dead_letters_at_once() {
    let verdicts = call(handlers![retry_odd], &messages(&["2"]), &States::default());
    assert!(matches!(verdicts, Verdicts::All(Verdict::Failed(why)) if why.contains("App::state")));
}

#[test]
fn each_return_type_gives_its_verdict() {
    #[consumer(topic = "orders")]
    async fn unit() {}
    #[consumer(topic = "orders")]
    async fn unit_result(text: String) -> Result<(), impl std::fmt::Display> {
        text.parse::<u8>().map(drop)
    }
    #[consumer(topic = "orders")]
    async fn outcome_result(text: String) -> Result<Outcome, Box<dyn std::error::Error>> {
        Ok(Outcome::retry_after(Duration::from_secs(text.parse()?)))
    }

    let failed = Verdict::Failed("invalid digit found in string".into());
    let later = Verdict::Returned(Outcome::retry_after(Duration::from_secs(3)));
    assert_eq!(verdict(handlers![unit], ""), DONE);
    assert_eq!(verdict(handlers![unit_result], "1"), DONE);
    assert_eq!(verdict(handlers![unit_result], "x"), failed);
    assert_eq!(verdict(handlers![outcome_result], "3"), later);
    assert_eq!(verdict(handlers![outcome_result], "x"), failed);
}

#[test]
fn messages_left_out_of_a_batch_do_not_shift_the_outcomes_of_the_rest() {
    let calls = Calls::default();
    let bodies = ["junk", "1", "panic", "later", "2", "3", "junk"];
    let states = States::default().with(calls.clone());
    let [junk, panic, later] = ["junk", "panic", "later"].map(moody_verdict);
    assert_eq!(
        call(handlers![retry_odd], &messages(&bodies), &states),
        Verdicts::Each(vec![junk.clone(), RETRY, panic, later, DONE, RETRY, junk])
    );
    assert_eq!(*calls.lock(), [[1, 2, 3]]);
}

#[test]
fn an_ordered_batch_ends_before_a_message_that_may_come_again() {
    for obstacle in ["panic", "later", "junk"] {
        let calls = Calls::default();
        let states = States::default().with(calls.clone());
        let messages = messages(&["2", "4", obstacle, "6"]);
        let input = Input::new(&messages, &states, true);
        let verdicts =
            handlers![retry_odd][0].call(&input).now_or_never().map(|it| it.into_parts().0);
        let expected = vec![DONE, DONE, moody_verdict(obstacle), Verdict::Interrupted];
        assert_eq!(verdicts, Some(Verdicts::Each(expected)));
        assert_eq!(*calls.lock(), [[2, 4]]);
    }
}

#[test]
fn a_batch_with_nothing_left_is_not_passed_on() {
    let calls = Calls::default();
    let states = States::default().with(calls.clone());
    let verdicts = call(handlers![retry_odd], &messages(&["junk", "junk"]), &states);
    assert_eq!(verdicts, Verdicts::Each(vec![moody_verdict("junk"); 2]));
    assert!(calls.lock().is_empty());
}

#[test]
fn an_error_fails_only_the_messages_that_the_batch_held() {
    #[consumer(topic = "orders")]
    async fn broken(_: Batch<Moody>) -> Result<Vec<Outcome>, &'static str> {
        Err("no database")
    }
    let failed = Verdict::Failed("no database".into());
    assert_eq!(
        call(handlers![broken], &messages(&["1", "junk", "2"]), &States::default()),
        Verdicts::Each(vec![failed.clone(), moody_verdict("junk"), failed])
    );
}

#[test]
fn a_wrong_number_of_outcomes_retries_the_whole_batch() {
    #[consumer(topic = "orders")]
    async fn always_two(_: Batch<String>) -> Vec<Outcome> {
        vec![Outcome::Done; 2]
    }
    for size in [1, 3] {
        let verdicts = call(handlers![always_two], &messages(&vec![""; size]), &States::default());
        let cause = format!("2 outcomes for a batch of {size}");
        assert!(matches!(verdicts, Verdicts::All(Verdict::Failed(why)) if why.contains(&cause)));
    }
}

#[test]
fn a_handler_of_single_messages_never_acknowledges_several() {
    let verdicts = call(handlers![echo_id], &messages(&[r#"{"id": 1}"#; 2]), &States::default());
    assert!(matches!(verdicts, Verdicts::All(Verdict::Failed(_))));
}

#[test]
fn long_errors_and_reasons_keep_only_their_ends() {
    #[consumer(topic = "orders")]
    async fn fails(text: String) -> Result<(), String> {
        Err(text)
    }
    #[consumer(topic = "orders")]
    async fn gives_up(text: String) -> Outcome {
        Outcome::dead_letter(text)
    }
    let long = format!("first {} last", "订".repeat(100_000));
    let verdicts = [
        verdict(handlers![fails], &long),
        verdict(handlers![gives_up], &long),
        Verdict::from_panic(&long),
    ];
    for verdict in verdicts {
        let (Verdict::Failed(text)
        | Verdict::Panicked(text)
        | Verdict::Returned(Outcome::DeadLetter(text))) = verdict
        else {
            panic!("{verdict:?} has no text");
        };
        assert!(text.capacity() <= 1024 && text.contains("订[..]订"), "{text}");
        assert!(text.starts_with("first") && text.ends_with("last"), "{text}");
    }
}
