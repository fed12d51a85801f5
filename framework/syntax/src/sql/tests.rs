use super::{Condition, Mismatch};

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
fn a_mismatch_fails_the_whole_condition_unless_it_is_decided_before() {
    assert_eq!(judge("price > 1 OR region = 'eu'"), Err(Mismatch));
    assert_eq!(judge("region = 'eu' OR price > 1"), Ok(true));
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
        ("a > 0.0", "1e-300"),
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
