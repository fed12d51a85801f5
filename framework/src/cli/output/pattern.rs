//! What texts have in common that differ only in numbers and ids.

/// A number after one of these words tells causes apart, as in `status 503`.
const CODE_WORDS: [&str; 6] = ["code", "errno", "error", "http", "sqlstate", "status"];
const LONGEST_CODE: usize = 5;

/// The text with `#` for each word that has a digit, and for each run of such words.
pub fn pattern(text: &str) -> String {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let (mut pattern, mut rest, mut previous) = (String::new(), text, "");
    while let Some(start) = rest.find(|c: char| c.is_ascii_alphanumeric()) {
        let (gap, tail) = rest.split_at(start);
        let (word, tail) = tail.split_at(tail.find(|c| !is_in_word(c)).unwrap_or(tail.len()));
        let is_code = word.len() <= LONGEST_CODE
            && CODE_WORDS.iter().any(|it| it.eq_ignore_ascii_case(previous));
        if is_code || !word.contains(|c: char| c.is_ascii_digit()) {
            pattern.extend([gap, word]);
        } else if !(pattern.ends_with('#') && matches!(gap, " " | "." | ":")) {
            pattern.extend([gap, "#"]);
        }
        (rest, previous) = (tail, word);
    }
    pattern + rest
}

#[cfg(test)]
mod tests {
    use super::pattern;

    #[test]
    fn numbers_ids_times_and_addresses_give_way_but_a_code_stays() {
        for (text, expected) in [
            ("order 17 of acct-9f has 3.50 EUR", "order # of # has # EUR"),
            ("no 550e8400-dead-beef-a716-446655440000!", "no #!"),
            ("10.0.0.7:5432 is down (for 1m 3s)", "# is down (for #)"),
            ("HTTP 503, status: 404, error 1234567", "HTTP 503, status: 404, error #"),
            ("订单42不存在", "订单#不存在"),
            ("", ""),
        ] {
            assert_eq!(pattern(text), expected);
        }
    }
}
