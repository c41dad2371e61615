use std::io::{ErrorKind, Result, SeekFrom};
use std::time::Duration;

use super::tokio::fs::{self, File, OpenOptions};
use super::tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use super::tokio::{self, time};

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

cases! {
    async fn reads_writes_and_seeks_share_one_position(folder) {
        let mut file = File::create_new(folder.join("f")).await.unwrap();
        file.write_all(b"abcdef").await.unwrap();
        assert_eq!(file.seek(SeekFrom::End(-4)).await.unwrap(), 2);
        assert_eq!(file.read_u8().await.unwrap(), b'c');
        file.write_all(b"D").await.unwrap();
        assert_eq!(file.try_clone().await.unwrap().stream_position().await.unwrap(), 4);
        file.set_len(5).await.unwrap();
        assert_eq!(kind(file.seek(SeekFrom::Current(-9)).await), Some(ErrorKind::InvalidInput));
        assert_eq!(file.metadata().await.unwrap().len(), 5);
        assert_eq!(fs::read_to_string(folder.join("f")).await.unwrap(), "abcDe");
    }

    async fn appends_go_to_the_end_whatever_the_position(folder) {
        let open = async || OpenOptions::new().append(true).create(true).open(folder.join("f")).await.unwrap();
        let (mut one, mut other) = (open().await, open().await);
        one.write_all(b"aa").await.unwrap();
        other.write_all(b"bb").await.unwrap();
        tokio::try_join!(one.flush(), other.flush()).unwrap();
        let text = fs::read_to_string(folder.join("f")).await.unwrap();
        assert!(text == "aabb" || text == "bbaa", "{text}");
    }

    async fn a_write_goes_on_after_its_file_is_dropped(folder) {
        File::create(folder.join("f")).await.unwrap().write_all(b"late").await.unwrap();
        while fs::read(folder.join("f")).await.unwrap() != b"late" {
            time::sleep(Duration::from_millis(1)).await;
        }
    }

    async fn a_cancelled_call_still_takes_effect(folder) {
        tokio::select! {
            biased;
            written = fs::write(folder.join("f"), "late") => written.unwrap(),
            () = async {} => {}
        }
        while fs::read(folder.join("f")).await.unwrap_or_default() != b"late" {
            time::sleep(Duration::from_millis(1)).await;
        }
    }

    async fn the_error_of_a_write_comes_from_the_flush_and_not_from_the_sync(folder) {
        fs::write(folder.join("f"), "").await.unwrap();
        let mut read_only = File::open(folder.join("f")).await.unwrap();
        read_only.write_all(b"refused").await.unwrap();
        read_only.sync_all().await.unwrap();
        assert!(read_only.flush().await.is_err());
        read_only.flush().await.unwrap();
    }

    async fn directories_are_made_listed_synced_and_removed(folder) {
        let deep = folder.join("a/b");
        fs::create_dir_all(&deep).await.unwrap();
        fs::create_dir_all(&deep).await.unwrap();
        fs::write(deep.join("f"), "data").await.unwrap();
        assert_eq!(fs::copy(deep.join("f"), deep.join("g")).await.unwrap(), 4);
        fs::rename(deep.join("g"), folder.join("a/h")).await.unwrap();
        File::open(&deep).await.unwrap().sync_all().await.unwrap();
        let (mut listing, mut found) = (fs::read_dir(folder.join("a")).await.unwrap(), Vec::new());
        while let Some(entry) = listing.next_entry().await.unwrap() {
            assert_eq!(entry.metadata().await.unwrap().is_file(), entry.file_type().await.unwrap().is_file());
            found.push((entry.path(), entry.file_type().await.unwrap().is_dir()));
        }
        found.sort();
        assert_eq!(found, [(deep, true), (folder.join("a/h"), false)]);
        fs::remove_dir_all(folder.join("a")).await.unwrap();
        assert!(!fs::try_exists(folder.join("a")).await.unwrap());
    }

    async fn calls_fail_with_the_usual_kinds(folder) {
        let (dir, file) = (folder.join("d"), folder.join("d/f"));
        assert_eq!(kind(File::open(&file).await), Some(ErrorKind::NotFound));
        assert_eq!(kind(File::create(&file).await), Some(ErrorKind::NotFound));
        fs::create_dir(&dir).await.unwrap();
        fs::write(&file, [0xff]).await.unwrap();
        assert_eq!(kind(File::create_new(&file).await), Some(ErrorKind::AlreadyExists));
        assert_eq!(kind(fs::create_dir_all(&file).await), Some(ErrorKind::AlreadyExists));
        assert_eq!(kind(fs::remove_dir(&dir).await), Some(ErrorKind::DirectoryNotEmpty));
        assert_eq!(kind(fs::read(&dir).await), Some(ErrorKind::IsADirectory));
        assert_eq!(kind(fs::read_dir(&file).await), Some(ErrorKind::NotADirectory));
        assert_eq!(kind(fs::read_to_string(&file).await), Some(ErrorKind::InvalidData));
        assert_eq!(kind(OpenOptions::new().read(true).create(true).truncate(false).open(&file).await), Some(ErrorKind::InvalidInput));
        OpenOptions::new().write(true).truncate(true).open(&file).await.unwrap();
        assert_eq!(fs::metadata(&file).await.unwrap().len(), 0);
    }
}
