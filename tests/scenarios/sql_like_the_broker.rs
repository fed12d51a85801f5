//! The local evaluator against a broker's, on generated conditions and properties.

use fastrand::Rng;
use harness::{BROKER_A, Draft, Fixture, Frame, Stored, code};
use rocketmq_actors::Message;
use rocketmq_actors_syntax::{BrokerCondition, Condition};
use serde_json::json;

const NAMES: [&str; 3] = ["a", "B_2", "$c"];
const VALUES: [&str; 27] = [
    "0.5",
    "9007199254740992",
    "9007199254740993",
    "0",
    "5",
    "+5",
    "-5",
    "007",
    "100",
    "150.5",
    "1e2",
    "5.",
    " 5",
    "5d",
    "-0.0",
    "NaN",
    "Infinity",
    "inf",
    "2147483648",
    "-2147483648",
    "99999999999999999999",
    "abc",
    "it's",
    "订单",
    "true",
    "TRUE",
    "no",
];
const NUMBERS: [&str; 13] = [
    "0",
    "5",
    "-5",
    "+5",
    "100",
    "100L",
    "100.0",
    ".5",
    "1e2",
    "2147483648",
    "-2147483648",
    "9007199254740991",
    "9007199254740993",
];

fn pick(random: &mut Rng, choices: &[&'static str]) -> &'static str {
    choices[random.usize(..choices.len())]
}

fn text(random: &mut Rng) -> String {
    format!("'{}'", pick(random, &VALUES).replace('\'', "''"))
}

fn condition(random: &mut Rng, depth: u32, searches: bool) -> String {
    let (name, not) = (pick(random, &NAMES), pick(random, &["", "not "]));
    let (equality, any) =
        (pick(random, &["=", "<>"]), pick(random, &["=", "<>", "<", "<=", ">", ">="]));
    let inner = |random: &mut Rng| condition(random, depth - 1, searches);
    match random.u32(..if depth == 0 { 10 } else { 22 }) {
        0 | 1 => format!("{name} {any} {}", pick(random, &NUMBERS)),
        2 => format!("{} {any} {name}", pick(random, &NUMBERS)),
        3 => format!("{name}{equality}{}", text(random)),
        4 => format!("{name} {any} {}", pick(random, &NAMES)),
        5 => format!("{name} IS {not}NULL"),
        6 => format!("{name} {not}in ({}, {})", text(random), text(random)),
        7 => format!(
            "{name} {not}BETWEEN {} AND {}",
            pick(random, &["-5", "0", ".5"]),
            pick(random, &["5", "1e2"])
        ),
        8 if searches => {
            let search = pick(random, &["CONTAINS", "startswith", "ENDSWITH"]);
            format!("{name} {not}{search} {}", pick(random, &["'5'", "''", "'a'", "'单'"]))
        }
        8 => format!("{} {equality} {name}", text(random)),
        9 => format!("{name} {equality} {}", pick(random, &["TRUE", "false"])),
        10..13 => format!("{not}({})", inner(random)),
        13..17 => format!("{} AND\n{}", inner(random), inner(random)),
        _ => format!("{} or {}", inner(random), inner(random)),
    }
}

#[tokio::test]
async fn a_broker_selects_what_its_model_does_and_all_that_a_handler_takes() {
    let (fixture, mut random) = (Fixture::new(1).await, Rng::with_seed(92));
    let mut messages = Vec::new();
    for number in 0..96 {
        let (mut draft, mut message) = (Draft::from(number), Message::builder("t"));
        for name in NAMES {
            if random.u32(..5) > 0 {
                let value = pick(&mut random, &VALUES);
                (draft, message) = (draft.property(name, value), message.property(name, value));
            }
        }
        fixture.publish([draft]).await;
        messages.push(message.build());
    }
    let searches = !harness::is_version_4();
    let choice = |selects: &dyn Fn(&Message) -> bool| -> Vec<u64> {
        (0..).zip(&messages).filter(|(_, it)| selects(it)).map(|it| it.0).collect()
    };
    let (end, mut selected, mut rewritten) = (messages.len() as u64, 0, 0);
    for _ in 0..300 {
        let sql = condition(&mut random, 2, searches);
        let model = BrokerCondition::parse(&sql).unwrap();
        let modelled = choice(&|it| model.matches(|name| it.property(name)));
        assert_eq!(modelled, brokers_choice(&fixture, &sql, end).await, "{sql}");
        selected += modelled.len();

        let condition = Condition::parse(&sql).unwrap();
        let Some(sent) = condition.for_broker() else { continue };
        let taken = choice(&|it| condition.matches(|name| it.property(name)) == Ok(true));
        let mut delivered = brokers_choice(&fixture, &sent, end).await;
        // Only a broker takes `NaN` for a number.
        let has_nan = choice(&|it| NAMES.iter().any(|name| it.property(name) == Some("NaN")));
        delivered.retain(|offset| taken.contains(offset) || !has_nan.contains(offset));
        assert_eq!(taken, delivered, "{sql} was sent as {sent}");
        rewritten += usize::from(sent != sql);
    }
    assert!((3000..20_000).contains(&selected), "the conditions tell little apart: {selected}");
    assert!(rewritten > 50, "only {rewritten} conditions were rewritten");
}

async fn brokers_choice(fixture: &Fixture, sql: &str, end: u64) -> Vec<u64> {
    let Fixture { topic, group, referee, .. } = fixture;
    let subscription = json!({ "topic": topic, "subString": sql, "expressionType": "SQL92" });
    let check = json!({ "clientId": "referee", "group": group, "subscriptionData": subscription });
    let verdict =
        referee.ask(BROKER_A, Frame::new(code::CHECK_FILTER).with_body(check.to_string())).await;
    assert_eq!(verdict.code, 0, "{sql}: {verdict:?}");
    let (mut offset, mut chosen) = (0, Vec::new());
    while offset < end {
        let pull = (Frame::new(code::PULL)
            .with("topic", topic)
            .with("queueId", 0)
            .with("consumerGroup", group))
        .with("queueOffset", offset)
        .with("maxMsgNums", 32)
        .with("sysFlag", 4)
        .with("subscription", sql)
        .with("expressionType", "SQL92")
        .with("subVersion", 0)
        .with("commitOffset", 0)
        .with("suspendTimeoutMillis", 0);
        let reply = referee.ask(BROKER_A, pull).await;
        offset = reply.number("nextBeginOffset");
        chosen.extend(Stored::parse_all(reply.body).iter().map(|message| message.offset));
    }
    chosen
}
