//! What became of each unsynced change at a power loss or a failed sync.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

#[doc(hidden)]
pub type Site = &'static Location<'static>;

/// A source line as `file:line`.
#[doc(hidden)]
pub fn site_text(site: Site) -> String {
    format!("{}:{}", site.file(), site.line())
}

/// Numbers a disk's changes in program order.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct ChangeId(pub(crate) u64);

impl ChangeId {
    pub(crate) const MAX: Self = Self(u64::MAX);
}

/// One change that was not yet durable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Its place in program order.
    pub id: ChangeId,
    /// The file under its latest name, or the name that was changed.
    pub path: String,
    /// What was done.
    pub kind: ChangeKind,
    /// The source line that did it.
    pub site: &'static Location<'static>,
    /// What became of it.
    pub fate: Fate,
    /// Whether the file grew without this change's data, and shows garbage in its place.
    pub shows_garbage: bool,
}

/// What a [`Change`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// Wrote these bytes.
    Write(Range<u64>),
    /// Set the file's length.
    Resize {
        /// The length before.
        from: u64,
        /// The length after.
        to: u64,
    },
    /// Created the name.
    Create,
    /// Moved a file or directory to the name, from this one.
    Rename(String),
    /// Swapped what the name and this one stand for.
    Exchange(String),
    /// Removed the name.
    Remove,
}

/// What became of a [`Change`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// All of it reached the disk.
    Survived,
    /// Part of it did: these ranges of a write, or the new name of a rename whose old one stays.
    Torn(Vec<Range<u64>>),
    /// None of it did.
    Lost,
}

impl Fate {
    /// The fate of a write to `range` of which the ascending ranges `kept` reached the disk.
    pub(crate) fn of_write(range: &Range<u64>, kept: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut merged: Vec<Range<u64>> = Vec::new();
        for piece in kept.into_iter().filter(|piece| !piece.is_empty()) {
            match merged.last_mut() {
                Some(last) if last.end == piece.start => last.end = piece.end,
                _ => merged.push(piece),
            }
        }
        match merged.as_slice() {
            [] => Self::Lost,
            [whole] if whole == range => Self::Survived,
            _ => Self::Torn(merged),
        }
    }

    pub(crate) fn all_or_nothing(survived: bool) -> Self {
        if survived { Self::Survived } else { Self::Lost }
    }
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Survived => "survived",
            Self::Torn(_) => "torn",
            Self::Lost => "lost",
        })
    }
}

impl Change {
    /// Whether it changed a directory, and so needed that directory synced.
    pub fn is_name(&self) -> bool {
        !matches!(self.kind, ChangeKind::Write(_) | ChangeKind::Resize { .. })
    }

    /// Its path without the numbers and hashes that programs put in names, so that files which are
    /// written in the same way have the same pattern.
    #[doc(hidden)]
    pub fn path_pattern(&self) -> String {
        path_pattern(&self.path)
    }
}

/// The path without the numbers and hashes in which the files of one kind differ.
#[doc(hidden)]
pub fn path_pattern(path: &str) -> String {
    let is_serial = |word: &str| {
        word.contains(|c: char| c.is_ascii_digit())
            || word.len() == 2 && word != "db" && word.chars().all(|c| c.is_ascii_hexdigit())
    };
    let words = path.split_inclusive(|c: char| !c.is_alphanumeric());
    let masked = words.map(|word| match word.trim_end_matches(|c: char| !c.is_alphanumeric()) {
        bare if is_serial(bare) => ["#", &word[bare.len()..]].concat(),
        _ => word.to_owned(),
    });
    masked.collect()
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.path;
        match &self.kind {
            ChangeKind::Write(range) => write!(f, "the write of bytes {range:?} of {path}"),
            ChangeKind::Resize { from, to } => {
                write!(f, "the change of the length of {path} from {from} to {to}")
            }
            ChangeKind::Create => write!(f, "the name {path}"),
            ChangeKind::Rename(from) => write!(f, "the rename of {from} to {path}"),
            ChangeKind::Exchange(other) => write!(f, "the exchange of {other} and {path}"),
            ChangeKind::Remove => write!(f, "the removal of {path}"),
        }
    }
}

/// What a power loss did to a disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CrashReport {
    /// Every change that was not durable, in program order.
    pub changes: Vec<Change>,
    /// Every file that had a name before or has one after, sorted by path.
    pub files: Vec<FileAtCrash>,
}

impl ChangeKind {
    /// The verb in "the file was written".
    #[doc(hidden)]
    pub fn past_participle(&self) -> &'static str {
        match self {
            Self::Write(_) => "written",
            Self::Resize { .. } => "resized",
            Self::Create => "created",
            Self::Rename(_) => "renamed",
            Self::Exchange(_) => "exchanged",
            Self::Remove => "removed",
        }
    }
}

impl CrashReport {
    /// The report of a failed sync, which loses changes while every file stays as reads see it.
    #[doc(hidden)]
    pub fn of_changes(changes: Vec<Change>) -> Self {
        Self { changes, files: Vec::new() }
    }
}

/// One file name across a power loss.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct FileAtCrash {
    /// The name.
    pub path: String,
    /// The length that reads saw before, if the name existed.
    pub cached: Option<u64>,
    /// The length that was already durable.
    pub durable: u64,
    /// The length afterwards, if the name exists.
    pub after: Option<u64>,
}
