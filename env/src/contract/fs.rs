use std::io::{self, ErrorKind};
use std::path::Path;

use bytes::Bytes;

use crate::{File, Fs, OpenMode};

pub(super) async fn check<F: Fs>(fs: &F, dir: &Path) {
    contents(fs, &dir.join("contents")).await;
    open_modes(fs, &dir.join("modes")).await;
    names(fs, &dir.join("names")).await;
    locks(fs, &dir.join("lock")).await;
}

fn kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

async fn create<F: Fs>(fs: &F, path: &Path, text: &'static str) -> F::File {
    let file = fs.open(path, OpenMode::CreateNew).await.unwrap();
    file.write_and_sync(0, Bytes::from(text)).await.unwrap();
    file
}

async fn contents<F: Fs>(fs: &F, path: &Path) {
    let file = create(fs, path, "hello").await;
    assert_eq!(file.write_at(7, Bytes::from("x")).await.unwrap(), 1);
    assert_eq!(file.read_at(0, 100).await.unwrap(), "hello\0\0x");
    assert_eq!(file.read_at(1, 2).await.unwrap(), "el");
    assert_eq!(file.read_at(4, usize::MAX).await.unwrap(), "o\0\0x");
    assert_eq!(file.read_at(50, 1).await.unwrap(), "");

    file.write_all_at(100, Bytes::new()).await.unwrap();
    assert_eq!(file.size().await.unwrap(), 8, "an empty write extends nothing");
    file.set_len(2).await.unwrap();
    file.set_len(4).await.unwrap();
    file.allocate(3).await.unwrap();
    file.allocate(6).await.unwrap();
    file.sync().await.unwrap();
    assert_eq!(file.read_at(0, 100).await.unwrap(), "he\0\0\0\0");
}

async fn open_modes<F: Fs>(fs: &F, path: &Path) {
    for mode in [OpenMode::Read, OpenMode::Write] {
        assert_eq!(kind(fs.open(path, mode).await), Some(ErrorKind::NotFound));
    }
    create(fs, path, "kept").await;
    assert_eq!(kind(fs.open(path, OpenMode::CreateNew).await), Some(ErrorKind::AlreadyExists));
    assert_eq!(fs.open(path, OpenMode::Create).await.unwrap().size().await.unwrap(), 4);
    let reader = fs.open(path, OpenMode::Read).await.unwrap();
    assert!(reader.write_at(0, Bytes::from("x")).await.is_err());
    assert!(reader.set_len(0).await.is_err());
    fs.open(path, OpenMode::Truncate).await.unwrap();
    assert_eq!(reader.size().await.unwrap(), 0);
}

async fn names<F: Fs>(fs: &F, dir: &Path) {
    let (a, b, sub) = (dir.join("a"), dir.join("b"), dir.join("sub"));
    assert_eq!(kind(fs.create_dir(&sub).await), Some(ErrorKind::NotFound));
    fs.create_dir(dir).await.unwrap();
    fs.create_dir(&sub).await.unwrap();
    assert_eq!(kind(fs.create_dir(&sub).await), Some(ErrorKind::AlreadyExists));
    assert_eq!(kind(fs.open(&sub, OpenMode::Read).await), Some(ErrorKind::IsADirectory));

    let replaced = create(fs, &b, "old").await;
    create(fs, &a, "new").await;
    let listing = fs.list(dir).await.unwrap();
    let listing: Vec<_> = listing.iter().map(|e| (e.name.to_str().unwrap(), e.is_dir)).collect();
    assert_eq!(listing, [("a", false), ("b", false), ("sub", true)]);

    fs.rename(&a, &b).await.unwrap();
    fs.sync_dir(dir).await.unwrap();
    assert_eq!(kind(fs.sync_dir(&b).await), Some(ErrorKind::NotADirectory));
    let moved = fs.open(&b, OpenMode::Read).await.unwrap();
    assert_eq!(kind(fs.remove_dir(dir).await), Some(ErrorKind::DirectoryNotEmpty));
    fs.remove_file(&b).await.unwrap();
    assert_eq!(kind(fs.remove_file(&a).await), Some(ErrorKind::NotFound));
    assert_eq!(replaced.read_at(0, 9).await.unwrap(), "old", "a handle outlives its name");
    assert_eq!(moved.read_at(0, 9).await.unwrap(), "new");

    fs.remove_dir(&sub).await.unwrap();
    assert_eq!(fs.list(dir).await.unwrap(), []);
}

async fn locks<F: Fs>(fs: &F, path: &Path) {
    let held = fs.lock(path).await.unwrap();
    assert_eq!(kind(fs.lock(path).await), Some(ErrorKind::WouldBlock));
    drop(held);
    fs.lock(path).await.unwrap();
}
