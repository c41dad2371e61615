//! Flags, names and IDs, good and bad.

use crate::Shell;

#[test]
fn bad_input_exits_2_with_the_cause() {
    let shell = Shell::new();
    std::fs::write(shell.dir().join("file"), "").unwrap();
    for (arguments, cause) in [
        ("run --sedes 3", "'--seeds'"),
        ("run --seeds 0", "at least 1"),
        ("run --seeds many", "whole number"),
        ("run --jobs 0", "at least 1"),
        ("run --jobs 99999", "limit is 1024"),
        ("run --time soon", "--time"),
        ("run --start 18446744073709551616", "above"),
        ("run wla", "unknown scenario \"wla\"; the nearest is `wal`"),
        ("run wal:3", "use `replay wal:3`"),
        ("run --bug wal-barier-skipped", "nearest is `wal-barrier-skipped`"),
        ("run --faults kill,powerloss", "nearest is `power-loss`"),
        ("run wal --faults store-hang", "the fault `store-hang` does not apply to scenario wal"),
        ("run wal sink --set captures=2", "`captures` does not apply to scenarios wal, sink"),
        ("run --shard 0/2 --start random", "all shards must have the same start"),
        ("run --set profile", "KEY=VALUE"),
        ("run --set profil=ext4", "nearest is `profile`"),
        ("run --set profile=ntfs", "expected one of `posix`"),
        ("run wal --set regions=0", "regions must be from 1 to 16"),
        ("run --set segment_size=-1", "--set segment_size"),
        ("run --out file/below", "not a directory"),
        ("replay", "<ID|FILE>"),
        ("replay wal", "it has no `:`"),
        ("replay wal:x", "whole number"),
        ("replay wal:1+nothing", "unknown bug"),
        ("replay wal:1 --trace disk=loud", "trace filter"),
        ("replay wal:1 --until 99999999", "the run has only"),
        ("replay gone.json", "cannot read gone.json"),
        ("corpus check", "cannot read the corpus"),
    ] {
        shell.refuses(arguments, cause);
    }
}

#[test]
fn a_pasted_id_means_the_same() {
    let shell = Shell::new();
    let plain = shell.json(0, "show wal:4217+wal-no-checksum");
    for pasted in ["' WAL:4_217+Wal-No-Checksum. '", "'`wal:0x1079+wal-no-checksum`,'"] {
        assert_eq!(shell.json(0, &format!("show {pasted}")), plain);
    }
}

#[test]
fn seeds_wrap_round_at_the_end_of_their_range() {
    assert_eq!(Shell::new().json(0, "run wal --start 0xffff_ffff_ffff_fffe --seeds 5")["seeds"], 5);
}
