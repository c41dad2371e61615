//! okaywal as it is published, on `std::fs`. Version 0.3.1 cannot open a log whose process was killed
//! just after it had created a segment. The test knows nothing of that until its last lines.

use crashlab_sim::exec::Exec;
use crashlab_sim::explorer::ExploreError;
use okaywal::{LogVoid, WriteAheadLog};

#[test]
fn a_log_does_not_open_after_every_crash() {
    let exec = Exec::new(
        "okaywal",
        |dir, acks| {
            let log = WriteAheadLog::recover(dir, LogVoid)?;
            let mut entry = log.begin_entry()?;
            entry.write_chunk(b"an entry")?;
            Ok(acks.send(entry.commit()?.0)?)
        },
        |dir, acks| {
            let has_files = dir.read_dir()?.next().is_some();
            assert!(has_files || acks.is_empty(), "the log is gone");
            Ok(WriteAheadLog::recover(dir, LogVoid)?.shutdown()?)
        },
    );
    let Err(ExploreError::Failed(finding)) = exec.run() else { panic!("it found nothing") };
    let text = finding.to_string();
    println!("{text}");
    assert!(text.contains("killing the process is enough") && text.contains("okaywal-0.3.1/src/"));
}
