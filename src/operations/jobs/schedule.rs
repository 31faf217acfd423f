//! Cron and Quartz expressions, with `R` for a random field.

use std::ops::RangeInclusive;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::protocol::job_record::FiringHistory;

/// Missed firings are counted one at a time, and a clock can be wrong by decades.
const MAX_COUNTED_FIRINGS: usize = 100_000;

#[derive(Debug, Clone)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

fn is_quartz(expression: &str) -> bool {
    expression.split_whitespace().count() > 5
}

pub fn is_random(expression: &str) -> bool {
    expression.split_whitespace().any(|field| field.eq_ignore_ascii_case("R"))
}

/// Replaces each `R` with what `pick` chooses. Days go up to 28, so that every month has them.
pub fn resolve(expression: &str, mut pick: impl FnMut(RangeInclusive<u32>) -> u32) -> String {
    let ranges: &[_] = match is_quartz(expression) {
        true => &[0..=59, 0..=59, 0..=23, 1..=28, 1..=12, 1..=7],
        false => &[0..=59, 0..=23, 1..=28, 1..=12, 0..=6],
    };
    let fields =
        expression.split_whitespace().enumerate().map(|(index, field)| match ranges.get(index) {
            Some(range) if is_random(field) => pick(range.clone()).to_string(),
            _ => field.into(),
        });
    fields.collect::<Vec<_>>().join(" ")
}

fn parse(resolved: &str) -> Option<Cron> {
    let quartz = is_quartz(resolved);
    // Quartz writes `0/15`, and counts weekdays from 1 on Sunday.
    let parser = CronParser::builder().sloppy_ranges(quartz).alternative_weekdays(quartz);
    parser.fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(resolved).ok()
}

/// The parser does not say which field it objects to, so each is tried by itself.
fn describe_error(resolved: &str) -> String {
    const DATE: [&str; 4] = [
        "the minute is 0 to 59",
        "the hour is 0 to 23",
        "the day is 1 to 31",
        "the month is 1 to 12 or JAN to DEC",
    ];
    let fields: Vec<_> = resolved.split_whitespace().collect();
    let rules = match fields.len() {
        5 => [&DATE[..], &["the weekday is 0 to 7 or SUN to SAT"]].concat(),
        6 | 7 => {
            let last = ["the weekday is 1 to 7 or SUN to SAT", "the year is like 2030"];
            [&["the second is 0 to 59"], &DATE[..], &last].concat()
        }
        _ => Vec::new(),
    };
    let wrong = fields.iter().zip(rules).enumerate().find(|(index, (field, _))| {
        let mut alone = vec!["*"; fields.len()];
        alone[*index] = field;
        parse(&alone.join(" ")).is_none()
    });
    match wrong {
        Some((_, (field, rule))) if field.contains('/') => {
            format!("{rule}, and a step is written like */5 or 1-11/2, not `{field}`")
        }
        Some((_, (field, rule))) => format!("{rule}, not `{field}`"),
        None => "write five fields (minute, hour, day, month and weekday), Quartz's six or seven, \
                 or a name such as @daily"
            .into(),
    }
}

impl Schedule {
    /// `resolved` has no `R` left in it.
    pub fn new(resolved: &str, zone: TimeZone) -> Result<Self, String> {
        Ok(Self { cron: parse(resolved).ok_or_else(|| describe_error(resolved))?, zone })
    }

    pub fn next(&self, after: Timestamp) -> Option<Timestamp> {
        // A fraction of a second would be carried over into the answer.
        let after = Timestamp::from_second(after.as_second()).ok()?;
        let next =
            self.cron.find_next_occurrence(&after.to_zoned_datetime(self.zone.clone()), false);
        Some(next.ok()?.timestamp()).filter(|next| *next > after)
    }

    pub fn firings(&self, after: Timestamp) -> impl Iterator<Item = Timestamp> {
        std::iter::successors(self.next(after), |firing| self.next(*firing))
    }

    /// The last firing that is later than `after` and not later than `now`.
    pub fn latest(&self, after: Timestamp, now: Timestamp) -> Option<Timestamp> {
        self.next(after).filter(|first| *first <= now)?;
        (0..40).find_map(|doublings| {
            let from = now.checked_sub(SignedDuration::from_secs(1 << doublings)).unwrap_or(after);
            self.firings(from.max(after)).take_while(|firing| *firing <= now).last()
        })
    }

    /// Advances the tally to `firing`. Earlier firings count as missed, and so does this one unless
    /// `runs` is set.
    pub fn advance_tally(&self, tally: &mut FiringHistory, firing: Timestamp, runs: bool) {
        let passed = self.firings(tally.cursor.unwrap_or(firing)).take_while(|at| *at <= firing);
        let missed = passed
            .take(MAX_COUNTED_FIRINGS)
            .filter(|at| !(tally.is_handled(*at) || runs && *at == firing));
        tally.missed += missed.count() as u64;
        tally.cursor = Some(firing);
        if runs {
            tally.mark_handled(firing);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firings<const N: usize>(expression: &str, zone: &str, after: &str) -> [String; N] {
        let schedule = Schedule::new(expression, TimeZone::get(zone).unwrap()).unwrap();
        let mut firings = schedule.firings(after.parse().unwrap());
        std::array::from_fn(|_| firings.next().unwrap().strftime("%m-%d %H:%M:%S%.f").to_string())
    }

    #[test]
    fn cron_and_quartz_each_count_weekdays_their_own_way() {
        let next = |expression| firings::<1>(expression, "UTC", "2026-12-25T10:07:30.5Z");
        assert_eq!(next("0 0/15 * ? * *"), ["12-25 10:15:00"]);
        assert_eq!(next("0 3 * * 1"), ["12-28 03:00:00"]);
        assert_eq!(next("0 0 3 ? * 1"), ["12-27 03:00:00"]);
        assert_eq!(next("0 0 3 ? MAR FRI 2027"), ["03-05 03:00:00"]);
        assert_eq!(next("@daily"), ["12-26 00:00:00"]);
    }

    #[test]
    fn a_fixed_time_fires_once_on_the_days_when_the_clocks_change() {
        let berlin = |expression, after| firings::<2>(expression, "Europe/Berlin", after);
        assert_eq!(
            berlin("30 2 * * *", "2027-03-27T12:00:00Z"),
            ["03-28 01:00:00", "03-29 00:30:00"]
        );
        assert_eq!(
            berlin("30 2 * * *", "2027-10-30T12:00:00Z"),
            ["10-31 00:30:00", "11-01 01:30:00"]
        );
        assert_eq!(
            berlin("30 2,14 * * *", "2027-10-31T00:00:00Z"),
            ["10-31 00:30:00", "10-31 13:30:00"]
        );
        // From within the repeated hour, as after a restart.
        assert_eq!(berlin("30 2 * * *", "2027-10-31T01:10:00Z")[0], "11-01 01:30:00");
        assert_eq!(
            berlin("30 * * * *", "2027-10-31T00:00:00Z"),
            ["10-31 00:30:00", "10-31 01:30:00"]
        );
    }

    #[test]
    fn only_a_whole_field_is_random_and_a_random_day_is_in_every_month() {
        let highest = |expression| resolve(expression, |range| *range.end());
        assert_eq!(highest("R R R R R"), "59 23 28 12 6");
        assert_eq!(highest("R  R R ? R r"), "59 59 23 ? 12 7");
        assert_eq!(highest("0 R * MAR,APR FRI"), "0 23 * MAR,APR FRI");
        assert!(!is_random("0 0 * MAR FRI"));
    }
}
