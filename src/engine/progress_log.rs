//! Reports a run's progress to the operator and to the systemd journal.

use std::cell::{Cell, RefCell};

/// Something that shows progress. It must never fail or block: the terminal may be gone.
pub trait Reporter {
    fn begin(&self, label: &str);
    /// What the step is waiting for.
    fn detail(&self, text: &str);
    fn note(&self, text: &str);
    fn end(&self, failure: Option<&str>);
}

pub struct ProgressLog<'a> {
    reporter: &'a dyn Reporter,
    /// The run and the step.
    current_step: RefCell<(String, String)>,
    is_step_shown: Cell<bool>,
    last_detail: RefCell<String>,
}

impl<'a> ProgressLog<'a> {
    pub fn new(reporter: &'a dyn Reporter) -> Self {
        Self {
            reporter,
            current_step: RefCell::default(),
            is_step_shown: Cell::new(false),
            last_detail: RefCell::default(),
        }
    }

    pub fn begin(&self, run: &str, step: &str, label: Option<String>) {
        self.current_step.replace((run.into(), step.into()));
        self.last_detail.take();
        self.is_step_shown.set(label.is_some());
        if let Some(label) = label {
            tracing::info!(run, step, "{label}");
            self.reporter.begin(&label);
        }
    }

    pub fn detail(&self, text: &str) {
        if self.last_detail.replace(text.into()) != text {
            let (run, step) = &*self.current_step.borrow();
            tracing::debug!(run, step, "{text}");
            // A step with nothing to show on this host may still have to wait for the lock.
            if self.is_step_shown.get() {
                self.reporter.detail(text)
            } else {
                self.reporter.note(text)
            }
        }
    }

    pub fn note(&self, text: &str) {
        let (run, step) = &*self.current_step.borrow();
        tracing::warn!(run, step, "{text}");
        self.reporter.note(text);
    }

    pub fn end(&self, failure: Option<&str>) {
        let (run, step) = &*self.current_step.borrow();
        match failure {
            Some(reason) => tracing::error!(run, step, "{step} failed: {reason}"),
            None if self.is_step_shown.get() => tracing::info!(run, step, "{step} done"),
            None => return,
        }
        if !self.is_step_shown.get() {
            self.reporter.begin(step);
        }
        self.reporter.end(failure);
    }
}

pub struct Silent;

impl Reporter for Silent {
    fn begin(&self, _: &str) {}
    fn detail(&self, _: &str) {}
    fn note(&self, _: &str) {}
    fn end(&self, _: Option<&str>) {}
}
