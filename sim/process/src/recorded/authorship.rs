//! Remembers which cases this user's own runs have saved, since replaying a case runs its command.
//!
//! The command can run any file of the image, so what is remembered is a hash of the whole image.

use std::path::PathBuf;

use crashlab_harness::Error;
use crashlab_harness::report::stored::write_file;
use sha2::{Digest, Sha256};

use super::Image;

/// The file whose presence says that the image is the user's own.
fn mark(image: &Image) -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state =
        variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))?;
    let hash = Sha256::digest(serde_json::to_vec(image).ok()?);
    Some(state.join(format!("crashlab/own-cases/{hash:x}")))
}

impl Image {
    pub(super) fn mark_as_own(&self) -> Result<(), Error> {
        write_file(&mark(self).ok_or_else(|| Error::Usage("HOME is not set".to_owned()))?, "")
    }

    /// Whether a run of this user's, on this machine, has saved it.
    pub fn is_own(&self) -> bool {
        mark(self).is_some_and(|mark| mark.exists())
    }
}
