//! Durations as people type them, in files and on the command line.

use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error, Visitor};

/// Longer durations could overflow a deadline, and nobody needs them.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

pub fn parse(text: &str) -> Result<Duration, String> {
    let refuse =
        |advice: &str| format!("`{}` is not a valid duration; {advice}", text.escape_debug());
    // `humantime` reads `M` as months.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        let [minutes, months] = ["m", "months"].map(|unit| text.replace('M', unit));
        return Err(refuse(&format!("write {minutes} for minutes, or {months}")));
    }
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(refuse("write at most 100 years")),
        Err(_) => Err(refuse("write numbers with units, such as 90s, 10m, 1h30m or 7d")),
    }
}

/// A duration in a file.
#[derive(Debug, Clone, Copy)]
pub struct HumanDuration(Duration);

impl<'de> Deserialize<'de> for HumanDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(HumanDuration(Duration::ZERO))
    }
}

/// An error raised inside a visitor gets the value's line and column.
impl Visitor<'_> for HumanDuration {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a duration")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        parse(text).map(Self).map_err(E::custom)
    }
}

/// For `deserialize_with`.
pub fn required<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    HumanDuration::deserialize(deserializer).map(|typed| typed.0)
}

/// For `deserialize_with`.
pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    Ok(Option::<HumanDuration>::deserialize(deserializer)?.map(|typed| typed.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capital_m_is_never_read_as_months() {
        for (typed, minutes) in [("10M", "10m"), ("1h30M", "1h30m"), ("5 M 3s", "5 m 3s")] {
            assert!(parse(typed).unwrap_err().contains(&format!("write {minutes} for minutes")));
        }
        assert_eq!(parse("10m"), Ok(Duration::from_secs(600)));
        assert!(parse("10months").unwrap() > Duration::from_secs(300 * 24 * 3600));
    }

    #[test]
    fn an_invalid_duration_is_refused_with_examples() {
        for typed in ["30", "", "-5s", "1h30", "00:10:00", "10 minuten"] {
            assert!(parse(typed).unwrap_err().contains("such as 90s"), "{typed}");
        }
        assert!(parse("18000000000000000000s").unwrap_err().contains("at most"));
    }
}
