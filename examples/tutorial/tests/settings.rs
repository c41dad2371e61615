use std::io::{self, Write};

use crashlab_sim::disk::{Mount, OpenMode};
use crashlab_sim::explorer::Explorer;

fn save(disk: &Mount, text: &str) -> io::Result<()> {
    let mut file = disk.open("settings.new", OpenMode::Truncate)?;
    file.write_all(text.as_bytes())?;
    file.sync()?;
    disk.rename("settings.new", "settings")?;
    disk.sync_dir("/")?;
    Ok(())
}

#[test]
fn a_saved_setting_survives() {
    Explorer::new(
        "settings",
        ["volume=3", "volume=11", "mute"],
        |disk, ops| ops.perform(|text| Ok(save(disk, text)?)),
        |disk, history| {
            let found = String::from_utf8_lossy(&disk.read("settings")?).into_owned();
            let saved = history.acknowledged.last().unwrap_or(&"defaults");
            assert!(found == *saved || history.unknown.contains(&&*found), "found {found:?}");
            Ok(())
        },
    )
    .setup(|disk| Ok(save(disk, "defaults")?))
    .fail_calls(true)
    .run()
    .unwrap();
}
