use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::mpsc::channel;

use super::{Subject, eventually};
use crate::ports::Fs;
use crate::ports::fs::{Access, Event, Kind, Lock, Open};

fn create(fs: &dyn Fs, path: &Path, text: &str) {
    fs.open(path, Open::CreateNew).unwrap().write_all(text.as_bytes()).unwrap();
}

pub async fn a_file_is_private_and_keeps_what_is_written(Subject { env, scratch }: Subject<'_>) {
    let (fs, path) = (env.fs, scratch.join("file"));
    create(fs, &path, "abcdef");
    let found = fs.metadata(&path).unwrap();
    assert_eq!((found.kind, found.len, found.mode, found.links), (Kind::File, 6, 0o600, 1));
    assert_eq!(found.uid, fs.own_uid());

    let mut file = fs.open(&path, Open::WriteOrCreate).unwrap();
    file.seek(SeekFrom::Start(2)).unwrap();
    file.write_all(b"X").unwrap();
    file.allocate(6, 1 << 16).unwrap();
    file.sync().unwrap();
    file.write_at(b"Y", 5).unwrap();
    file.sync_data().unwrap();
    assert_eq!(fs.read(&path).unwrap(), b"abXdeY");
    file.set_len(3).unwrap();
    assert_eq!(fs.read(&path).unwrap(), b"abX");

    assert!(fs.access(&path, Access::Execute).is_err());
    file.set_mode(0o750).unwrap();
    fs.access(&path, Access::Execute).unwrap();
    assert_eq!(file.metadata().unwrap().mode, 0o750);
    assert!(fs.space(scratch).is_ok_and(|space| space.free <= space.size));
}

pub async fn a_rename_replaces_the_target_and_open_files_keep_the_old_one(
    Subject { env, scratch }: Subject<'_>,
) {
    let (fs, [old, new]) = (env.fs, ["old", "new"].map(|name| scratch.join(name)));
    create(fs, &old, "old");
    create(fs, &new, "new");
    let (mut open, mut text) = (fs.open(&old, Open::Read).unwrap(), String::new());
    fs.rename(&new, &old).unwrap();
    fs.open(scratch, Open::Read).unwrap().sync().unwrap();
    open.read_to_string(&mut text).unwrap();
    assert_eq!((&*text, &*fs.read(&old).unwrap()), ("old", &b"new"[..]));
    assert_eq!(fs.read_dir(scratch).unwrap(), [old]);
}

pub async fn each_mistake_has_its_own_kind_of_error(Subject { env, scratch }: Subject<'_>) {
    let [directory, file, missing] = ["d", "d/f", "missing"].map(|name| scratch.join(name));
    let fs = env.fs;
    fs.create_dir(&directory, 0o700).unwrap();
    create(fs, &file, "");
    let cases = [
        (fs.open(&missing, Open::Read).map(drop), ErrorKind::NotFound),
        (fs.open(&missing, Open::Write).map(drop), ErrorKind::NotFound),
        (fs.open(&missing.join("f"), Open::CreateNew).map(drop), ErrorKind::NotFound),
        (fs.rename(&missing, &file), ErrorKind::NotFound),
        (fs.remove_file(&missing), ErrorKind::NotFound),
        (fs.canonicalize(&missing).map(drop), ErrorKind::NotFound),
        (fs.open(&file, Open::CreateNew).map(drop), ErrorKind::AlreadyExists),
        (fs.create_dir(&directory, 0o700), ErrorKind::AlreadyExists),
        (fs.read(&directory).map(drop), ErrorKind::IsADirectory),
        (fs.remove_file(&directory), ErrorKind::IsADirectory),
        (fs.read_dir(&file).map(drop), ErrorKind::NotADirectory),
        (fs.metadata(&file.join("below")).map(drop), ErrorKind::NotADirectory),
        (fs.remove_dir(&directory), ErrorKind::DirectoryNotEmpty),
    ];
    for (index, (result, kind)) in cases.into_iter().enumerate() {
        assert_eq!(result.map_err(|error| error.kind()), Err(kind), "case {index}");
    }
    fs.remove_dir_all(&directory).unwrap();
    assert!(!fs.exists(&file));
}

pub async fn a_lock_excludes_other_open_files_until_it_is_closed(
    Subject { env, scratch }: Subject<'_>,
) {
    let [first, second, third] =
        [(); 3].map(|()| env.fs.open(&scratch.join("lock"), Open::WriteOrCreate).unwrap());
    assert!(first.lock(Lock::Exclusive).unwrap());
    assert!(!second.lock(Lock::Exclusive).unwrap() && !second.lock(Lock::Shared).unwrap());
    drop(first);
    // A child that another test is starting has a copy of the file for a moment.
    eventually("the lock to be free", async || second.lock(Lock::Shared).unwrap()).await;
    assert!(!third.lock(Lock::Exclusive).unwrap() && third.lock(Lock::Shared).unwrap());
}

pub async fn a_watch_reports_a_new_entry(Subject { env, scratch }: Subject<'_>) {
    let ((sender, events), path) = (channel(), scratch.join("new"));
    let watched = [scratch.join("missing"), scratch.into()];
    let _watch = env.fs.watch(&watched, Box::new(move |event| _ = sender.send(event)));
    create(env.fs, &path, "text");
    eventually("the event", async || {
        events.try_iter().any(|it| it == Event::Changed(path.clone()))
    })
    .await;
}
