use super::{BrokerCondition, Condition, Mismatch};

fn judge(text: &str) -> Result<bool, Mismatch> {
    let properties = [("region", "eu"), ("total", "150"), ("price", "9.5"), ("who", "o'neil")];
    let find = |name: &str| properties.iter().find(|(it, _)| *it == name).map(|(_, value)| *value);
    Condition::parse(text).unwrap().matches(find)
}

#[test]
fn selects_by_each_kind_of_test() {
    for text in [
        "region = 'eu' AND total > 100",
        "region in ('us', 'eu') and total not between -5 and 149",
        "price < total OR missing = 1",
        "missing IS NULL AND region IS NOT NULL",
        "who = 'o''neil' and who startswith 'o' and not (who endswith 'o')",
        "9.0 <= price",
    ] {
        assert_eq!(judge(text), Ok(true), "{text}");
    }
}

#[test]
fn a_missing_property_is_unknown_even_when_negated() {
    for text in ["missing = 'a'", "missing <> 'a'", "NOT (missing > 1)", "missing NOT IN ('a')"] {
        assert_eq!(judge(text), Ok(false), "{text}");
    }
}

#[test]
fn what_is_not_a_number_is_unknown_and_is_reported_if_the_message_is_not_selected() {
    assert_eq!(judge("who > 1 OR region = 'eu'"), Ok(true));
    assert_eq!(judge("who > 1"), Err(Mismatch));
    assert_eq!(judge("NOT (who > 1)"), Err(Mismatch));
}

#[test]
fn numbers_are_compared_by_value() {
    for (text, value, selected) in [
        ("a > 100", "100.5", true),
        ("a > 100", "99999999999", true),
        ("a = 100", "1e2", true),
        ("a = 0", "-0.0", true),
        ("a BETWEEN 0.0 AND 1", "0.5", true),
        ("a = 9007199254740993", "9007199254740992", false),
        ("a > 9007199254740992", "9007199254740993.00", true),
        ("a > 9223372036854775807", "9223372036854775808", true),
    ] {
        let condition = Condition::parse(text).unwrap();
        assert_eq!(condition.matches(|_| Some(value)), Ok(selected), "{text} with {value}");
    }
}

#[test]
fn a_broker_is_sent_floats_or_nothing() {
    for (text, sent) in [
        ("a  in ('x') and b > 1.5", Some("a  in ('x') and b > 1.5")),
        ("a > 100", Some("a > 100.0")),
        ("a > 0", Some("a >= 5e-324")),
        ("a NOT BETWEEN -1 AND 3000000000", Some("a < -1.0 OR a > 3000000000.0")),
        ("a > 1 OR b <> 'it''s'", Some("NOT (b = 'it''s') OR a > 1.0")),
        ("a > 1 OR b > 1", None),
        ("NOT (a > 1 AND b > 1)", None),
        ("a = 9007199254740992", None),
        ("a > b", None),
        ("a CONTAINS 'x'", None),
    ] {
        assert_eq!(Condition::parse(text).unwrap().for_broker().as_deref(), sent, "{text}");
    }
}

#[test]
fn a_broker_reads_a_property_as_the_type_of_the_number() {
    let selects = |text| BrokerCondition::parse(text).unwrap().matches(|_| Some("150.5"));
    assert!(selects("a > 100.0") && selects("TRUE OR a > 100"));
    assert!(!selects("a > 100") && !selects("a > 100 OR TRUE"));
    assert!(BrokerCondition::parse("a > 0.0").is_err());
}

#[test]
fn what_a_broker_would_misread_is_refused_with_the_fix() {
    let deep = format!("{}a = 1{}", "(".repeat(65), ")".repeat(65));
    for (text, fix) in [
        ("", "ends too soon"),
        ("a = 1 b = 2", "AND, OR or the end"),
        ("NOT a = 1", "parentheses"),
        ("a", "expected a comparison"),
        ("a == 1", "write `=`"),
        ("a = \"eu\"", "single quotes"),
        ("a = 'eu", "never closed"),
        ("a > '5'", "without quotes"),
        ("a = NULL", "IS NULL"),
        ("a LIKE 'x%'", "CONTAINS"),
        ("WHERE a > 1", "without WHERE"),
        ("sql:(a > 1)", "remove `sql:`"),
        ("${shop.sql}", "placeholder"),
        ("a = '#{shop.region}'", "placeholder"),
        ("a = 007", "leading zero"),
        ("a BETWEEN 5 AND 1", "lower bound first"),
        ("user.id = 1", "ASCII"),
        ("订单 = 1", "ASCII"),
        (&deep, "64 deep"),
        (&"a = 1 OR ".repeat(5000), "shorten"),
    ] {
        let error = Condition::parse(text).unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
}

#[test]
fn a_tag_without_its_quotes_is_refused() {
    let error = Condition::parse("n > 1 AND TAGS = paid").unwrap_err().0;
    assert!(error.contains("TAGS = 'paid'"), "{error}");
}
