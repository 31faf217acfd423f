//! `cis`: the CIS benchmark's controls on every master, and the change that fixes them.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::change::as_yaml;
use super::failure::Failure;
use super::output::{BAD, BOLD, DIM, Exit, GOOD, Report, WARNING, paint, word};
use super::request::unused_name;
use crate::observe::master::Master;
use crate::operations::cis::{self, Control, Fix, Reports, Status};
use crate::{group_by_text, list};

/// One control, with the name of each host and what was found there.
struct Row<'a> {
    found: Vec<(&'a String, &'a Control)>,
    /// As in `Fix::left_out`.
    left_out: Option<&'a Option<String>>,
}

pub async fn cis(master: &Master, only_fix: bool) -> Result<Report, Failure> {
    let reports = cis::collect(master).await?;
    let fix = Fix::new(&reports);
    let in_force = master.desired(Some(&master.record().await?))?.changes;
    let change = fix.change(unused_name("cis", &in_force)).map_err(Failure::input)?;
    let silent = Vec::from_iter(
        reports.iter().filter_map(|(node, it)| Some(format!("{node}: {}", it.as_ref().err()?))),
    );
    // A fix that is made without one master's settings could replace stricter ones there.
    let change = change.filter(|_| silent.is_empty()).map(|change| change.as_document());
    let members = master.members_without_agent(&master.cluster_state().await?.agents).await?;
    let members =
        members.iter().map(|member| format!("etcd's member {member}: it has no live agent"));
    let unchecked = Vec::from_iter(silent.iter().cloned().chain(members));

    let rows = rows(&reports, &fix);
    let failing = Vec::from_iter(rows.iter().filter(|row| row.status() == Status::Fail));
    let (fixable, left_out): (Vec<&Row>, Vec<_>) = failing.iter().partition(|row| row.is_fixable());
    let unknown = rows.iter().filter(|row| row.status() == Status::Unknown).count();
    let sections = match only_fix {
        true => vec![("In the fix", fixable.clone()), ("Left out", left_out)],
        false => vec![(
            "Controls",
            rows.iter().filter(|row| row.status() != Status::NotApplicable).collect(),
        )],
    };
    let mut text = String::new();
    for (title, rows) in sections.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        text += &format!(
            "{}\n{}\n",
            paint(BOLD, title),
            String::from_iter(rows.iter().map(|row| row.lines()))
        );
    }
    if !unchecked.is_empty() {
        text += &format!("{}\n  {}\n\n", paint(BOLD, "Not checked"), unchecked.join("\n  "));
    }
    text += &format!(
        "{} of {} controls fail, and `quorate cis --fix` fixes {} of them.\n",
        failing.len(),
        rows.len(),
        fixable.len()
    );

    let json = json!({
        "benchmark": cis::BENCHMARK,
        "controls": Vec::from_iter(rows.iter().map(Row::json)),
        "unchecked": unchecked,
        "fix": change,
    });
    let report = if only_fix {
        master.env.terminal.tell(&text);
        Report::new("Cis", json, as_yaml(change.as_slice())?).verbatim()
    } else {
        Report::new("Cis", json, text)
    };
    let incomplete = |report: Report, what: String| {
        report.with_error(Exit::Refused, what).with_error_prefix("incomplete")
    };
    Ok(match (failing.len(), unknown + unchecked.len()) {
        _ if !silent.is_empty() => {
            incomplete(report, format!("a master was not checked\n{}", silent.join("\n")))
        }
        _ if only_fix => report,
        (0, 0) => report,
        (0, _) => incomplete(report, "not every control could be checked".into()),
        _ => report.with_exit(Exit::Refused),
    })
}

/// In the benchmark's order.
fn rows<'a>(reports: &'a Reports, fix: &'a Fix) -> Vec<Row<'a>> {
    let mut rows = IndexMap::<&str, Row>::new();
    for (node, control) in
        reports.iter().flat_map(|(node, all)| all.iter().flatten().map(move |it| (node, it)))
    {
        let fresh = || Row { found: Vec::new(), left_out: fix.left_out.get(&control.id) };
        rows.entry(&control.id).or_insert_with(fresh).found.push((node, control));
    }
    rows.sort_by_cached_key(|id, _| {
        Vec::from_iter(id.split('.').map(|part| part.parse::<u32>().ok()))
    });
    rows.into_values().collect()
}

impl Row<'_> {
    fn status(&self) -> Status {
        self.found.iter().map(|(_, control)| control.status).max().unwrap_or(Status::NotApplicable)
    }

    fn is_fixable(&self) -> bool {
        self.left_out == Some(&None)
    }

    fn lines(&self) -> String {
        let (Control { id, title, .. }, status) = (self.found[0].1, self.status());
        let style = match status {
            Status::Fail => BAD,
            Status::Unknown => WARNING,
            Status::Pass | Status::NotApplicable => GOOD,
        };
        let details = group_by_text(
            self.found.iter().filter_map(|(node, it)| Some((node, it.detail.as_ref()?))),
        );
        let details =
            details.into_iter().map(|(detail, nodes)| format!("{}: {detail}", list(nodes)));
        let left_out =
            self.left_out.into_iter().flatten().map(|why| format!("Not in the fix: {why}."));
        let notes = String::from_iter(
            details.chain(left_out).map(|line| format!("{:18}{}\n", "", paint(DIM, line))),
        );
        format!("  {}{id:8}{title}\n{notes}", paint(style, format_args!("{:8}", word(status))))
    }

    fn json(&self) -> Value {
        let Control { id, title, component, .. } = self.found[0].1;
        let host = |(node, it): &(&String, &Control)| json!({"node": node, "status": it.status, "detail": it.detail});
        json!({
            "id": id,
            "title": title,
            "component": component,
            "status": self.status(),
            "inFix": self.is_fixable(),
            "leftOut": self.left_out,
            "hosts": Vec::from_iter(self.found.iter().map(host)),
        })
    }
}
