//! A tree as JSON. `docs/formats.md` has the layout.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::deflate::compress_to_vec;
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::real::{BYTES_MAX, read_file, runs};
use super::{Node, Tree};
use crate::data::{Data, pieces};
use crate::{FILE_SIZE_MAX, Profile};

/// A name need not be UTF-8, so its other bytes are written as `%XX`.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const COMPRESSION_LEVEL: u8 = 3;

/// The most bytes of a file that are compressed into the JSON, and the most text that all files may take there.
const INLINE_FILE_MAX: usize = 16 << 20;
const INLINE_TEXT_MAX: usize = 24 << 20;

/// A tree as a case holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub struct SavedTree(BTreeMap<String, SavedNode>);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
enum SavedNode {
    Dir {
        mode: u16,
    },
    /// Each run is an offset, and bytes that are deflated and then in Base64. The rest is zeros.
    File {
        mode: u16,
        len: u64,
        runs: Vec<(u64, String)>,
        /// Since the Unix epoch.
        #[serde(skip_serializing_if = "Option::is_none")]
        modified_ns: Option<u64>,
        /// In place of runs, the name of a file in the [`DataFolder`].
        #[serde(skip_serializing_if = "Option::is_none")]
        sha256: Option<String>,
    },
    Symlink(String),
    HardLink(String),
}

/// The folder beside a case that holds the files which are too large for it.
#[doc(hidden)]
pub struct DataFolder {
    path: PathBuf,
    text_used: usize,
}

impl DataFolder {
    pub fn beside_case(case_folder: &Path) -> Self {
        Self { path: case_folder.join("data"), text_used: 0 }
    }

    /// The file's runs as text, if there is room for them in the case.
    fn inline(&mut self, data: &Data) -> Option<Vec<(u64, String)>> {
        let size: usize = data.blocks().map(|(_, block)| block.len()).sum();
        let pack = |(offset, bytes): (u64, Vec<u8>)| {
            (offset, BASE64_STANDARD.encode(compress_to_vec(&bytes, COMPRESSION_LEVEL)))
        };
        let may_fit = size == 0 || size <= INLINE_FILE_MAX && self.text_used < INLINE_TEXT_MAX;
        let packed = may_fit.then(|| Vec::from_iter(runs(data).map(pack)))?;
        let text: usize = packed.iter().map(|(_, text)| text.len()).sum();
        let fits = text == 0 || self.text_used + text <= INLINE_TEXT_MAX;
        // Once one file does not fit, no time goes into compressing the others.
        self.text_used = INLINE_TEXT_MAX.min(self.text_used + text);
        fits.then_some(packed)
    }

    /// Gives the name of the copy.
    fn store(&self, data: &Data) -> io::Result<String> {
        let name = sha256(data);
        fs::create_dir_all(&self.path)?;
        let file = File::create(self.path.join(&name))?;
        file.set_len(data.len())?;
        runs(data).try_for_each(|(offset, bytes)| file.write_all_at(&bytes, offset))?;
        file.sync_all()?;
        File::open(&self.path)?.sync_all()?;
        Ok(name)
    }

    fn load(&self, name: &str, room: &mut u64) -> Result<Data, String> {
        if !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(format!("{name:?} is not a hash"));
        }
        let path = self.path.join(name);
        match File::open(&path).and_then(|file| read_file(file, room)) {
            Ok(data) if sha256(&data) == name => Ok(data),
            Ok(_) => Err(format!("{} has changed since the case was saved", path.display())),
            Err(error) => {
                Err(format!("{} belongs to the case, and cannot be read: {error}", path.display()))
            }
        }
    }
}

/// The hash of the file's bytes, in hexadecimal.
fn sha256(data: &Data) -> String {
    let mut hasher = Sha256::new();
    pieces(0..data.len(), 1 << 20).for_each(|(_, piece)| hasher.update(data.read(piece)));
    format!("{:x}", hasher.finalize())
}

fn escaped(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

fn unescaped(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

impl SavedNode {
    fn pack(node: &Node, folder: &mut DataFolder) -> io::Result<Self> {
        Ok(match node {
            Node::Dir { mode } => Self::Dir { mode: *mode },
            Node::File { mode, data, modified } => {
                let runs = folder.inline(data);
                let sha256 = runs.is_none().then(|| folder.store(data)).transpose()?;
                let age = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
                let modified_ns = age.and_then(|age| age.as_nanos().try_into().ok());
                Self::File {
                    mode: *mode,
                    len: data.len(),
                    runs: runs.unwrap_or_default(),
                    modified_ns,
                    sha256,
                }
            }
            Node::Symlink(target) => Self::Symlink(escaped(target)),
            Node::HardLink(first) => Self::HardLink(escaped(first)),
        })
    }

    /// `room` is how many bytes may still be unpacked.
    fn unpack(&self, folder: &DataFolder, room: &mut u64) -> Result<Node, String> {
        Ok(match self {
            Self::Dir { mode } => Node::Dir { mode: *mode },
            Self::Symlink(target) => Node::Symlink(unescaped(target)),
            Self::HardLink(first) => Node::HardLink(unescaped(first)),
            Self::File { len, .. } if *len > FILE_SIZE_MAX => {
                return Err("it is too long".to_owned());
            }
            Self::File { mode, len, runs, modified_ns, sha256 } => {
                let stored = sha256.as_ref().map(|name| folder.load(name, room));
                let mut data = stored.transpose()?.unwrap_or_default();
                for (offset, text) in runs {
                    let packed = BASE64_STANDARD.decode(text).map_err(|error| error.to_string())?;
                    let limit = (*room).min(len.saturating_sub(*offset));
                    let bytes = decompress_to_vec_with_limit(&packed, limit as usize)
                        .map_err(|error| error.to_string())?;
                    *room -= bytes.len() as u64;
                    data.write(*offset, &bytes);
                }
                data.resize(*len);
                let modified = modified_ns.map(|age| UNIX_EPOCH + Duration::from_nanos(age));
                Node::File { mode: *mode, data, modified }
            }
        })
    }
}

impl SavedTree {
    pub fn pack(tree: &Tree, folder: &mut DataFolder) -> io::Result<Self> {
        let nodes =
            tree.0.iter().map(|(path, node)| Ok((escaped(path), SavedNode::pack(node, folder)?)));
        nodes.collect::<io::Result<_>>().map(Self)
    }

    /// An error is a reason in words.
    pub fn unpack(&self, folder: &DataFolder) -> Result<Tree, String> {
        let mut tree = Tree::default();
        let mut room = BYTES_MAX;
        for (path, node) in &self.0 {
            let node = node
                .unpack(folder, &mut room)
                .map_err(|why| format!("the file {path:?}: {why}"))?;
            tree.0.insert(unescaped(path), node);
        }
        let disk = tree.to_disk(Profile::Posix);
        disk.map(|disk| disk.tree()).map_err(|why| format!("its names do not form a tree: {why}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{Disk, OpenMode};

    #[test]
    fn a_name_cannot_lead_out_of_the_tree() {
        let file = json!({ "file": { "mode": 420, "len": 0, "runs": [] } });
        for tree in [
            json!({ "../a": file }),
            json!({ "/a": file }),
            json!({ "link": { "symlink": ".." }, "link/a": file }),
            json!({ "a": { "hard-link": "../b" } }),
        ] {
            let saved = serde_json::from_value::<SavedTree>(tree).unwrap();
            let refusal = saved.unpack(&DataFolder::beside_case("".as_ref())).unwrap_err();
            assert!(refusal.contains("do not form a tree"), "{refusal}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_tree_is_read_as_it_was_saved(
            name in prop::collection::vec(48..=255_u8, 1..9),
            writes in prop::collection::vec((0..20_000_u64, prop::collection::vec(0..3_u8, 0..6_000)), 0..4),
            has_room in prop::bool::weighted(0.9),
        ) {
            let disk = Disk::new(Profile::Posix);
            let name = PathBuf::from(OsString::from_vec(name));
            let file = disk.mount().open(&name, OpenMode::Create)?;
            writes.iter().try_for_each(|(offset, bytes)| file.write_all_at(*offset, bytes))?;
            disk.mount().hard_link(&name, "%41")?;
            disk.mount().symlink(&name, "\n")?;
            let beside = tempfile::tempdir()?;
            let text_used = if has_room { 0 } else { INLINE_TEXT_MAX };
            let mut folder = DataFolder { text_used, ..DataFolder::beside_case(beside.path()) };
            let text = serde_json::to_string(&SavedTree::pack(&disk.tree(), &mut folder)?)?;
            let read = serde_json::from_str::<SavedTree>(&text)?.unpack(&folder).unwrap();
            prop_assert_eq!(read.difference(&disk.tree()).map(Path::to_owned), None);
            prop_assert_eq!(read.to_disk(Profile::Posix)?.mount().read(&name)?, disk.mount().read(&name)?);
        }
    }
}
