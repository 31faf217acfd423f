//! Shows a run's steps: a spinner with the elapsed time on a terminal, and plain lines elsewhere.

use std::cell::RefCell;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::Instant;

use super::output::{BAD, DIM, GOOD, WARNING, paint};
use crate::engine::progress_log::Reporter;
use crate::ports::Env;

pub struct Progress {
    env: Env,
    current: RefCell<Option<CurrentStep>>,
}

impl Progress {
    pub fn new(env: Env) -> Self {
        Self { env, current: RefCell::default() }
    }
}

struct CurrentStep {
    env: Env,
    label: String,
    began: Instant,
    spinner: Option<ProgressBar>,
}

impl CurrentStep {
    fn line(&self, mark: String, text: &str) -> String {
        let elapsed = paint(DIM, format_args!("{:6.1}s", self.began.elapsed().as_secs_f64()));
        format!("{mark} {elapsed}  {}\n", text.replace('\n', "\n                "))
    }

    fn print(&self, line: &str) {
        match &self.spinner {
            Some(spinner) => spinner.suspend(|| self.env.terminal.tell(line)),
            None => self.env.terminal.tell(line),
        }
    }
}

impl Reporter for Progress {
    fn begin(&self, label: &str) {
        let can_redraw = self.env.terminal.can_redraw();
        let spinner = can_redraw.then(|| {
            let style = ProgressStyle::with_template(
                "{spinner:>4} {elapsed:>7}  {prefix}  {wide_msg:.dim}",
            );
            let spinner = ProgressBar::new_spinner().with_prefix(label.to_owned());
            spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(120));
            spinner
        });
        if !can_redraw {
            self.env.terminal.tell(&format!("  ->          {label}\n"));
        }
        self.current.replace(Some(CurrentStep {
            env: self.env,
            label: label.into(),
            began: Instant::now(),
            spinner,
        }));
    }

    fn detail(&self, text: &str) {
        match &*self.current.borrow() {
            Some(CurrentStep { spinner: Some(spinner), .. }) => {
                spinner.set_message(text.replace('\n', "; "))
            }
            Some(current) => {
                self.env.terminal.tell(&current.line("    ".into(), &format!("  {text}")))
            }
            None => {}
        }
    }

    fn note(&self, text: &str) {
        match &*self.current.borrow() {
            Some(current) => {
                current.print(&current.line(paint(WARNING, "note"), &format!("  {text}")))
            }
            None => {
                self.env.terminal.tell(&format!("{}            {text}\n", paint(WARNING, "note")))
            }
        }
    }

    fn end(&self, failure: Option<&str>) {
        let Some(current) = self.current.take() else { return };
        if let Some(spinner) = &current.spinner {
            spinner.finish_and_clear();
        }
        self.env.terminal.tell(&match failure.and_then(|reason| reason.lines().next()) {
            Some(reason) => {
                current.line(paint(BAD, "FAIL"), &format!("{}\n{reason}", current.label))
            }
            None => current.line(paint(GOOD, "  ok"), &current.label),
        });
    }
}
