//! A weekly maintenance window, such as `Mon-Fri 22:00-02:00 Europe/Berlin`.

use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// Kept as text, so that a master that lacks the time zone can still read a record with a window.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Window(pub String);

impl Window {
    /// A window that passes midnight belongs to the day on which it opens.
    pub fn is_open(&self, at: Timestamp) -> Result<bool, String> {
        let wrong = || {
            format!(
                "`{}` is not a valid window; write it like \"Mon-Fri 22:00-02:00 Europe/Berlin\"",
                self.0
            )
        };
        let (days, hours, zone) = match self.0.split_whitespace().collect::<Vec<_>>()[..] {
            [hours, zone] => ("mon-sun", hours, zone),
            [days, hours, zone] => (days, hours, zone),
            _ => return Err(wrong()),
        };
        let (days, (opens, closes)) = weekdays(days).zip(times(hours)).ok_or_else(wrong)?;
        let zone = TimeZone::get(zone)
            .map_err(|_| format!("unknown time zone `{zone}` on this machine"))?;
        let now = zone.to_datetime(at);
        let today = now.weekday().to_monday_zero_offset() as usize;
        Ok(if opens < closes {
            days.contains(&today) && (opens..closes).contains(&now.time())
        } else {
            days.contains(&today) && now.time() >= opens
                || days.contains(&((today + 6) % 7)) && now.time() < closes
        })
    }
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let window = Self(text.into());
        window.is_open(Timestamp::UNIX_EPOCH).map(|_| window)
    }
}

fn weekdays(text: &str) -> Option<Vec<usize>> {
    let day = |name: &str| DAYS.iter().position(|day| day.eq_ignore_ascii_case(name));
    let mut days = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        days.extend((0..=(last + 7 - first) % 7).map(|offset| (first + offset) % 7));
    }
    Some(days)
}

fn times(text: &str) -> Option<(Time, Time)> {
    let time = |text: &str| Time::strptime("%H:%M", text.replace("24:00", "00:00")).ok();
    let (opens, closes) = text.split_once('-')?;
    time(opens).zip(time(closes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_its_zone_and_the_day_on_which_it_opens() {
        for (window, at, open) in [
            ("Fri 22:00-02:00 Europe/Berlin", "2026-12-25T20:59:59Z", false),
            ("Fri 22:00-02:00 Europe/Berlin", "2026-12-25T21:00:00Z", true),
            ("Fri 22:00-02:00 Europe/Berlin", "2026-12-26T00:59:00Z", true),
            ("Fri 22:00-02:00 Europe/Berlin", "2026-12-26T01:00:00Z", false),
            ("Fri 22:00-02:00 Europe/Berlin", "2026-12-25T00:30:00Z", false),
            ("Fri 22:00-02:00 Europe/Berlin", "2026-07-03T20:00:00Z", true),
            ("Sat-Mon,wed 00:00-24:00 UTC", "2026-12-28T23:59:00Z", true),
            ("Sat-Mon,wed 00:00-24:00 UTC", "2026-12-29T00:00:00Z", false),
            ("09:00-17:00 UTC", "2026-12-29T09:00:00Z", true),
        ] {
            assert_eq!(
                Window(window.into()).is_open(at.parse().unwrap()),
                Ok(open),
                "{window} at {at}"
            );
        }
    }

    #[test]
    fn a_window_needs_real_days_hours_and_a_zone() {
        for text in [
            "22:00-02:00",
            "Fri 22:00-02:00",
            "Fry 22:00-02:00 UTC",
            "25:00-02:00 UTC",
            "01:00-02:00 Mars/Base",
        ] {
            assert!(text.parse::<Window>().is_err(), "{text}");
        }
    }
}
