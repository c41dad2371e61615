//! What failures have in common before anyone has looked for their causes.

use crate::run::Outcome;

const WORDS_MAX: usize = 8;

/// The symptom of a run that failed.
pub fn symptom_of(outcome: &Outcome) -> Option<String> {
    let violation = outcome.violation.as_ref()?;
    Some(symptom(violation.invariant.name(), &violation.message))
}

/// The invariant, and the start of the message without the names, numbers and times that differ
/// from seed to seed.
pub fn symptom(invariant: &str, message: &str) -> String {
    let line = message.lines().next().unwrap_or_default();
    let hypothetical =
        line.split_once(": ").filter(|(clause, _)| clause.contains(" loses power at "));
    let claim = hypothetical.map_or(line, |(_, claim)| claim);
    let words = claim.split([';', '[', '{', '"']).next().unwrap_or_default().split_whitespace();
    let words = words
        .map(|word| word.trim_end_matches([',', '.', ':']).trim_end_matches('s'))
        .filter(|word| word.len() > 1 && word.chars().all(|c| c.is_ascii_alphabetic()));
    format!("{invariant}: {}", words.take(WORDS_MAX).collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::symptom;

    #[test]
    fn particulars_do_not_count_and_claims_do() {
        let first = symptom("a", "region 2 lost 1 row at 850 µs; it ends at 4");
        let hypothetical = "if n loses power at 3 ms, losing all: region 31 lost 5 rows at 1.20 s";
        assert_eq!(first, symptom("a", hypothetical));
        assert_ne!(first, symptom("a", "region 2 gained 1 row at 850 µs"));
        assert_ne!(first, symptom("b", hypothetical));
    }
}
