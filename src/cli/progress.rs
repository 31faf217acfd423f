//! Steps as they happen: a spinner with the elapsed time on a terminal, and plain lines elsewhere.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::output::{BAD, FAINT, GOOD, WARY, is_live, paint, tell};
use crate::run::report::Reporter;

#[derive(Default)]
pub struct Progress(RefCell<Option<Current>>);

struct Current {
    label: String,
    began: Instant,
    spinner: Option<ProgressBar>,
}

impl Current {
    fn line(&self, mark: String, text: &str) -> String {
        let elapsed = paint(FAINT, format_args!("{:6.1}s", self.began.elapsed().as_secs_f64()));
        format!("{mark} {elapsed}  {}\n", text.replace('\n', "\n                "))
    }

    fn print(&self, line: &str) {
        match &self.spinner {
            Some(spinner) => spinner.suspend(|| tell(line)),
            None => tell(line),
        }
    }
}

impl Reporter for Progress {
    fn begin(&self, label: &str) {
        let live = is_live();
        let spinner = live.then(|| {
            let style = ProgressStyle::with_template(
                "{spinner:>4} {elapsed:>7}  {prefix}  {wide_msg:.dim}",
            );
            let spinner = ProgressBar::new_spinner().with_prefix(label.to_owned());
            spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(120));
            spinner
        });
        if !live {
            tell(&format!("  ->          {label}\n"));
        }
        self.0.replace(Some(Current { label: label.into(), began: Instant::now(), spinner }));
    }

    fn detail(&self, text: &str) {
        match &*self.0.borrow() {
            Some(Current { spinner: Some(spinner), .. }) => {
                spinner.set_message(text.replace('\n', "; "))
            }
            Some(current) => tell(&current.line("    ".into(), &format!("  {text}"))),
            None => {}
        }
    }

    fn note(&self, text: &str) {
        match &*self.0.borrow() {
            Some(current) => {
                current.print(&current.line(paint(WARY, "note"), &format!("  {text}")))
            }
            None => tell(&format!("{}            {text}\n", paint(WARY, "note"))),
        }
    }

    fn end(&self, failure: Option<&str>) {
        let Some(current) = self.0.take() else { return };
        if let Some(spinner) = &current.spinner {
            spinner.finish_and_clear();
        }
        tell(&match failure.and_then(|reason| reason.lines().next()) {
            Some(reason) => {
                current.line(paint(BAD, "FAIL"), &format!("{}\n{reason}", current.label))
            }
            None => current.line(paint(GOOD, "  ok"), &current.label),
        });
    }
}
