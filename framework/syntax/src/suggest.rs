//! Finding the name that a typo was meant to be.

/// The candidate closest to `typo`, ignoring case, if one is close enough to be worth offering.
/// The first wins a tie.
pub fn suggest<'a>(typo: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typo = typo.to_lowercase();
    let tolerance = typo.chars().count().div_ceil(3);
    candidates
        .into_iter()
        .map(|name| (strsim::osa_distance(&typo, &name.to_lowercase()), name))
        .filter(|&(distance, _)| distance <= tolerance)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_name_is_offered() {
        let keys = ["topic", "tag", "timeout"];
        assert_eq!(suggest("tpoic", keys), Some("topic"));
        assert_eq!(suggest("TAGS", keys), Some("tag"));
        assert_eq!(suggest("group", keys), None);
        assert_eq!(suggest("", keys), None);
    }
}
