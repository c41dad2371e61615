//! Numbers, times and names as people read them.

use std::fmt::Display;
use std::time::Duration;

/// A simulated time to three figures or so: `850 µs`, `12.4 ms`, `3.21 s`.
pub(crate) fn time(duration: Duration) -> String {
    match duration.as_micros() {
        micros @ 0..1_000 => format!("{micros} µs"),
        1_000..1_000_000 => format!("{:.1} ms", duration.as_secs_f64() * 1e3),
        1_000_000..600_000_000 => format!("{:.2} s", duration.as_secs_f64()),
        600_000_000..7_200_000_000 => format!("{:.1} min", duration.as_secs_f64() / 60.0),
        _ => format!("{:.1} h", duration.as_secs_f64() / 3600.0),
    }
}

pub(crate) fn ordinal(n: u32) -> String {
    let suffix = match (n % 10, n % 100) {
        (_, 11..=13) => "th",
        (1, _) => "st",
        (2, _) => "nd",
        (3, _) => "rd",
        _ => "th",
    };
    format!("{n}{suffix}")
}

/// `1 seed`, `2 seeds`.
pub(crate) fn count<N: Display + PartialEq + From<u8>>(n: N, noun: &str) -> String {
    format!("{n} {noun}{}", if n == N::from(1) { "" } else { "s" })
}

/// `shard 1`, `shards 1, 3`; cut short if it is long.
pub(crate) fn listing(noun: &str, items: &[impl Display]) -> String {
    const SHOWN: usize = 50;
    let mut names: Vec<String> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        names.push(format!("and {} more", items.len() - SHOWN));
    }
    format!("{noun}{} {}", if items.len() == 1 { "" } else { "s" }, names.join(", "))
}

/// `text` on one line, cut short after this many characters.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    text.char_indices().nth(most).map(|(cut, _)| format!("{}…", &text[..cut])).unwrap_or(text)
}

/// One word of a shell command that stands for `text` whatever it holds.
pub(crate) fn quoted(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "+,-./:=_@".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Finds `wanted` among `known`, ignoring letter case and `_` for `-`, or names the nearest.
pub(crate) fn lookup<T>(
    what: &'static str,
    wanted: &str,
    known: impl IntoIterator<Item = T>,
    name: impl Fn(&T) -> &str,
) -> Result<T, crate::Error> {
    let fold = |text: &str| {
        text.trim().chars().take(100).collect::<String>().to_lowercase().replace('_', "-")
    };
    let folded = fold(wanted);
    let mut nearest: Option<(f64, String)> = None;
    for item in known {
        let candidate = fold(name(&item));
        if candidate == folded {
            return Ok(item);
        }
        let likeness = strsim::normalized_damerau_levenshtein(&candidate, &folded);
        if nearest.as_ref().is_none_or(|(best, _)| likeness > *best) {
            nearest = Some((likeness, name(&item).to_owned()));
        }
    }
    let name = wanted.chars().take(100).collect();
    Err(crate::Error::Unknown { what, name, nearest: nearest.map(|(_, name)| name) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_shell_unchanged() {
        for text in ["wal:1+bug", "", "a b", "it's $(x) `y` \"z\"\n*"] {
            let script = format!("printf %s {}", quoted(text));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, text.as_bytes());
        }
    }

    #[test]
    fn ordinals() {
        assert_eq!(
            [1, 2, 3, 4, 11, 112, 121].map(ordinal).join(" "),
            "1st 2nd 3rd 4th 11th 112th 121st"
        );
    }
}
