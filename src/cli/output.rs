//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde_json::{Value, json};
use tabwriter::TabWriter;

use super::args::Format;
use crate::checks::{Check, Verdict};
use crate::ports::Terminal;

pub(super) use crate::word;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

/// A command's result, as text and as JSON.
pub struct Report {
    kind: &'static str,
    json: Value,
    text: String,
    /// The text is a file or a patch, and must be written byte for byte.
    verbatim: bool,
    exit: Exit,
    error: Option<String>,
    /// Overrides the error prefix that the exit code implies.
    error_prefix: Option<&'static str>,
}

impl Report {
    pub fn new(kind: &'static str, json: Value, text: String) -> Self {
        Self {
            kind,
            json,
            text,
            verbatim: false,
            exit: Exit::Done,
            error: None,
            error_prefix: None,
        }
    }

    pub fn with_appended_text(self, text: &str) -> Self {
        Self { text: self.text + text, ..self }
    }

    pub fn with_field(mut self, key: &str, value: Value) -> Self {
        self.json[key] = value;
        self
    }

    pub fn is_success(&self) -> bool {
        self.exit == Exit::Done
    }

    /// Whether it reports a rollout that has changed every master.
    pub fn is_done(&self) -> bool {
        self.json["state"] == "done"
    }

    pub fn verbatim(self) -> Self {
        Self { verbatim: true, ..self }
    }

    pub fn with_exit(self, exit: Exit) -> Self {
        Self { exit, ..self }
    }

    pub fn with_error(self, exit: Exit, message: String) -> Self {
        Self { exit, error: Some(message), ..self }
    }

    pub fn with_error_prefix(self, word: &'static str) -> Self {
        Self { error_prefix: Some(word), ..self }
    }

    fn document(&self) -> Value {
        let mut document = json!({"apiVersion": "quorate/v1", "kind": self.kind});
        let ending = json!({"exitCode": self.exit as u8, "error": self.error});
        for (key, value) in [&self.json, &ending].into_iter().filter_map(Value::as_object).flatten()
        {
            document[key] = value.clone();
        }
        document
    }

    #[cfg(test)]
    pub fn into_parts(self) -> (u8, Value, String) {
        (self.exit as u8, self.document(), self.text + &self.error.unwrap_or_default())
    }

    pub fn print(self, terminal: &dyn Terminal, format: Format) -> Exit {
        let written = match format {
            Format::Text if self.verbatim => io::stdout().write_all(self.text.as_bytes()),
            Format::Text => anstream::stdout().write_all(self.text.as_bytes()),
            Format::Json => writeln!(io::stdout(), "{:#}", self.document()),
        };
        if let Some(message) = &self.error {
            terminal.tell(&format_error(
                self.error_prefix.unwrap_or(self.exit.error_prefix()),
                message,
            ));
        }
        match written.and_then(|()| io::stdout().flush()) {
            // Truncated output must not look like success. A terminal that has gone changes nothing.
            Err(error)
                if self.verbatim && error.kind() != io::ErrorKind::BrokenPipe
                    || self.exit == Exit::Done && error.kind() == io::ErrorKind::StorageFull =>
            {
                terminal.tell(&format_error(
                    Exit::Error.error_prefix(),
                    &format!("cannot write the result: {error}"),
                ));
                Exit::Error
            }
            _ => self.exit,
        }
    }
}

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn stdout_has_colour() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never
}

pub fn paint_diff(diff: &str) -> String {
    let header = diff.lines().take_while(|line| !line.starts_with("@@")).count();
    let paint_line = |(index, line): (usize, &str)| {
        let style = match line.as_bytes().first() {
            _ if index < header => BOLD,
            Some(b'+') => GOOD,
            Some(b'-') => AnsiColor::Red.on_default(),
            Some(b'@') => AnsiColor::Cyan.on_default(),
            _ => return line.to_owned(),
        };
        let text = line.trim_end_matches(['\r', '\n']);
        paint(style, text) + &line[text.len()..]
    };
    diff.split_inclusive('\n').enumerate().map(paint_line).collect()
}

/// Aligned columns under a dimmed heading.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    let heading = heading.map(|title| paint(DIM, title));
    columns(&[&heading].into_iter().chain(rows).map(|row| row.to_vec()).collect::<Vec<_>>())
}

/// Aligns the rows, making each column as wide as its widest cell.
pub fn columns(rows: &[Vec<String>]) -> String {
    let line = |row: &Vec<String>| {
        Vec::from_iter(row.iter().map(|cell| cell.replace(['\t', '\n'], " "))).join("\t") + "\n"
    };
    let mut aligned = TabWriter::new(Vec::new()).minwidth(0).ansi(true);
    // Writing to a vector cannot fail.
    let _ = aligned.write_all(rows.iter().map(line).collect::<String>().as_bytes());
    let text = String::from_utf8(aligned.into_inner().unwrap_or_default()).unwrap_or_default();
    text.lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}

pub fn verdict_word(verdict: Verdict) -> String {
    let style = match verdict {
        Verdict::Pass => GOOD,
        Verdict::Warn | Verdict::Unknown => WARNING,
        Verdict::Fail => BAD,
    };
    paint(style, word(verdict))
}

pub fn check_lines(check: &Check) -> String {
    named_check_lines(&check.id.to_string(), check)
}

pub fn named_check_lines(name: &str, check: &Check) -> String {
    let (verdict, gap) = (verdict_word(check.verdict), 8 - word(check.verdict).len());
    let details = check
        .evidence
        .iter()
        .chain(&check.next)
        .map(|line| format!("{:12}{}\n", "", paint(DIM, line)));
    format!("  {verdict}{:gap$}{}: {}\n{}", "", name, check.summary, details.collect::<String>())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Error = 1,
    Usage = 2,
    Refused = 3,
    LockBusy = 4,
    RolledBack = 5,
    NeedsPerson = 6,
    OutcomeNotSeen = 7,
    Pending = 10,
}

impl Exit {
    /// The prefix of an error message with this exit code.
    pub fn error_prefix(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::LockBusy => "locked",
            Self::RolledBack => "rolled back",
            Self::NeedsPerson => "needs a person",
            Self::OutcomeNotSeen => "not seen",
            Self::Done | Self::Error | Self::Usage | Self::Pending => "error",
        }
    }
}

/// Formats an error as `word: first line`, with the other lines indented under it.
pub fn format_error(word: &str, message: &str) -> String {
    format!("{} {}\n", paint(BAD, format_args!("{word}:")), message.replace('\n', "\n  "))
}
