//! One run on disk: its journal, a line of JSON for each record, and its backups.

use std::io::ErrorKind;
use std::path::PathBuf;

use super::damage::{Damage, DamagedRun};
use super::end_marker::EndMarker;
use super::lines;
use crate::cause;
use crate::host::{Error, files, reserve};
use crate::ports::Env;
use crate::ports::fs::Open;
use crate::protocol::run::event::{Event, FORMAT, Record, Start, Step};
use crate::protocol::run::policy::Policy;
use crate::protocol::run::state::{Outcome, Phase, State};

pub(super) const JOURNAL: &str = "journal.jsonl";

#[derive(Debug)]
pub struct Run {
    pub env: Env,
    pub directory: PathBuf,
    pub start: Start,
    pub records: Vec<Record>,
    pub state: State,
    /// Whether 0.2.0 wrote the last line. It wrote no end marker, so such a journal that reads as
    /// open may only have been truncated.
    pub predates_end_markers: bool,
    pub(super) has_end_marker: bool,
    /// Where the last whole line ends.
    pub(super) length: u64,
}

impl Run {
    /// Leaves nothing behind unless the journal has room for the whole run.
    pub fn create(env: Env, directory: PathBuf, start: Start) -> Result<Self, Error> {
        let path = directory.join(JOURNAL);
        let line = lines::encode(&start).map_err(Error::content(&path))?;
        let run = Self { length: line.len() as u64, ..Self::empty(env, directory, start) };
        files::create_directory(env.fs, &run.directory, 0o700)?;
        files::create(env.fs, &path, &line, 0o600)
            .and_then(|()| run.reserve_journal())
            .inspect_err(|_| drop(env.fs.remove_dir_all(&run.directory)))?;
        Ok(run)
    }

    pub(super) fn empty(env: Env, directory: PathBuf, start: Start) -> Self {
        let (state, records) = (State::new(&start), Vec::new());
        Self {
            env,
            directory,
            start,
            records,
            state,
            predates_end_markers: false,
            has_end_marker: false,
            length: 0,
        }
    }

    /// `None` for a directory whose run was killed before it had a journal.
    pub fn load(env: Env, directory: PathBuf) -> Result<Option<Self>, Error> {
        Self::read(env, directory).map_err(|damaged| (&*damaged).into())
    }

    /// As `load`, with what is still known of a damaged run.
    pub(super) fn read(env: Env, directory: PathBuf) -> Result<Option<Self>, Box<DamagedRun>> {
        // Read the end marker first. A journal only grows, so a race cannot make it look truncated.
        let note = EndMarker::read(env.fs, &directory);
        let (bytes, parsed) = match env.fs.read(&directory.join(JOURNAL)) {
            Err(error) if error.kind() == ErrorKind::NotFound && note.is_none() => return Ok(None),
            Err(_) if !env.fs.is_dir(&directory) => return Ok(None),
            Err(error) => (Vec::new(), Err(Damage::Unreadable(cause::chain(&error)))),
            Ok(bytes) => {
                let parsed = Self::parse(env, directory.clone(), &bytes);
                (bytes, parsed)
            }
        };
        let checked = parsed.and_then(|run| run.checked_against(note.as_ref(), &bytes));
        checked.map(Some).map_err(|damage| salvage(directory, damage, note, &bytes).into())
    }

    fn parse(env: Env, directory: PathBuf, bytes: &[u8]) -> Result<Self, Damage> {
        let mut lines: Vec<&[u8]> = lines::split(bytes).collect();
        // A power cut can leave part of the last line, or zeros in its place. What that line
        // announced had not begun, so it can be dropped.
        lines.pop_if(|last| !last.ends_with(b"\n") || last.contains(&0));

        let first = lines.first().copied().unwrap_or_default();
        let format = lines::decode::<Versioned>(first).map(|start| start.format);
        if let Some(format) = format.filter(|format| *format > FORMAT.into()) {
            return Err(Damage::Newer(format));
        }
        let mut run = Self::empty(env, directory, lines::decode(first).ok_or(Damage::Line(1))?);
        run.apply_line(first, None);
        for (number, line) in (2..).zip(&lines[1..]) {
            match lines::decode(line) {
                Some(record) => run.apply_line(line, Some(record)),
                // The damaged last line can be ignored, since releasing the lock again does no
                // harm.
                None if number == lines.len() && run.state.phase == Phase::At(Step::Release) => {}
                None => return Err(Damage::Line(number)),
            }
        }
        Ok(run)
    }

    fn apply_line(&mut self, line: &[u8], record: Option<Record>) {
        self.length += line.len() as u64;
        self.predates_end_markers = !lines::has_checksum(line);
        record.iter().for_each(|record| self.state.apply(record));
        self.records.extend(record);
    }

    fn checked_against(mut self, note: Option<&EndMarker>, bytes: &[u8]) -> Result<Self, Damage> {
        let Some(note) = note else { return Ok(self) };
        if note.outcome() == Some(Outcome::Superseded) {
            self.state.phase = Phase::Ended(Outcome::Superseded);
        }
        if note.contradicts(bytes) || self.state.is_open() {
            return Err(Damage::Altered);
        }
        Ok(Self { has_end_marker: note.is_readable(), ..self })
    }

    /// Returns once the event would survive a power cut.
    pub fn record(&mut self, event: Event) -> Result<(), Error> {
        let path = self.directory.join(JOURNAL);
        let record = Record { at: self.env.now(), event };
        let line = lines::encode(&record).map_err(Error::content(&path))?;
        let append = || {
            let file = self.env.fs.open(&path, Open::Write)?;
            let torn = file.metadata()?.len.saturating_sub(self.length);
            let write = |bytes: &[u8]| {
                file.write_at(bytes, self.length)?;
                file.sync_data()
            };
            // A torn line is zeroed, since truncating would free the reserved space.
            if torn > 0 {
                write(&vec![0; torn as usize])?;
            }
            write(line.as_bytes())
        };
        append().map_err(Error::io("write", &path))?;
        self.apply_line(line.as_bytes(), Some(record));
        // The run has ended even without its end marker. If this fails,
        // `RunStore::write_missing_end_markers` writes it later.
        if let Err(error) = self.write_end_marker() {
            tracing::warn!("{}", cause::chain(&error));
        }
        Ok(())
    }

    /// Trims the journal and writes the end marker. Does nothing while the run is open.
    pub fn write_end_marker(&mut self) -> Result<(), Error> {
        let Phase::Ended(outcome) = self.state.phase else { return Ok(()) };
        let path = self.directory.join(JOURNAL);
        let trimmed = reserve::open(self.env.fs, &path).and_then(|file| file.set_len(self.length));
        let bytes =
            trimmed.and_then(|()| self.env.fs.read(&path)).map_err(Error::io("read", &path))?;
        EndMarker::write(
            self.env.fs,
            &self.directory,
            Some(&self.start),
            Some(outcome),
            Some(&bytes),
        )?;
        self.has_end_marker = true;
        Ok(())
    }

    pub fn policy(&self) -> Policy {
        Policy::of_run(&self.start, &self.state)
    }

    pub fn name(&self) -> &str {
        self.start.goal.name()
    }

    pub fn is_part_of(&self, rollout: &str) -> bool {
        self.start.rollout_position.as_ref().is_some_and(|part| part.rollout == rollout)
    }

    /// A run outside a rollout is its change's only pass.
    pub fn pass(&self) -> usize {
        self.start.rollout_position.as_ref().map_or(0, |part| part.pass)
    }

    /// This run, and those that it took over from.
    pub fn lineage(&self) -> Vec<String> {
        [std::slice::from_ref(&self.start.run), &self.start.inherits].concat()
    }
}

#[derive(serde::Deserialize)]
struct Versioned {
    format: u64,
}

fn salvage(
    directory: PathBuf,
    damage: Damage,
    note: Option<EndMarker>,
    bytes: &[u8],
) -> DamagedRun {
    let released = Event::Done { step: Step::Release };
    let mut records = lines::split(bytes).filter_map(lines::decode::<Record>);
    let first = || lines::decode(lines::split(bytes).next()?);
    DamagedRun {
        id: directory.file_name().unwrap_or_default().to_string_lossy().into(),
        directory,
        damage,
        start: note.as_ref().and_then(EndMarker::start).or_else(first),
        outcome: note.as_ref().and_then(EndMarker::outcome),
        ended: note.is_some() || records.any(|record| record.event == released),
    }
}

impl DamagedRun {
    /// For a journal that reads as open, although its run is known to have ended.
    pub fn truncated(run: Run) -> Self {
        Self {
            id: run.start.run.clone(),
            directory: run.directory,
            damage: Damage::Altered,
            start: Some(run.start),
            outcome: None,
            ended: true,
        }
    }

    /// The run with none of its records.
    pub(super) fn without_records(&self, env: Env) -> Option<Run> {
        let mut run = Run::empty(env, self.directory.clone(), self.start.clone()?);
        if self.ended {
            run.state.phase = Phase::Ended(self.outcome.unwrap_or(Outcome::Error));
        }
        Some(run)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;
    use crate::adapters::ENV;

    /// Written by a real run in the lab. Every later release must open it.
    const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/run-format-1");

    fn stored_journal() -> String {
        fs::read_to_string(Path::new(STORED).join(JOURNAL)).unwrap()
    }

    fn parse(bytes: &[u8]) -> Result<(Vec<Record>, u64), Damage> {
        Run::parse(ENV, PathBuf::new(), bytes).map(|run| (run.records, run.length))
    }

    #[test]
    fn a_run_of_format_1_loads_with_all_its_records() {
        let run = Run::load(ENV, STORED.into()).unwrap().unwrap();
        assert_eq!(run.state.phase, Phase::Ended(Outcome::RolledBack));
        assert_eq!(run.records.len() + 1, stored_journal().lines().count());
        assert_ne!(run.files().unwrap()[0].before, run.files().unwrap()[0].after);
    }

    #[test]
    fn a_torn_last_line_is_dropped() {
        let whole = parse(stored_journal().as_bytes()).unwrap();
        for tail in ["{\"at\":", "\0\0\0\0\n"] {
            assert_eq!(parse((stored_journal() + tail).as_bytes()).unwrap(), whole);
        }
    }

    #[test]
    fn damage_before_the_end_and_a_newer_format_are_errors() {
        let damaged = stored_journal().replacen("\"began\"", "", 1);
        assert!(matches!(parse(damaged.as_bytes()), Err(Damage::Line(2))));
        let newer = stored_journal().replacen("\"format\":1", "\"format\":2", 1);
        assert!(matches!(parse(newer.as_bytes()), Err(Damage::Newer(2))));
    }

    #[test]
    fn an_altered_backup_is_never_restored() {
        let mut run = Run::load(ENV, STORED.into()).unwrap().unwrap();
        run.state.planned.as_mut().unwrap().files[0].before = "0".repeat(64);
        assert!(crate::cause::chain(&run.files().unwrap_err()).contains("digest"));
    }
}
