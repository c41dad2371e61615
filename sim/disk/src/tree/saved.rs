//! A tree as JSON. `docs/formats.md` has the layout.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::deflate::compress_to_vec;
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::real::{BYTES_MAX, runs};
use super::{Node, Tree};
use crate::data::Data;
use crate::{FILE_SIZE_MAX, Profile};

/// A name need not be UTF-8, so its other bytes are written as `%XX`.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const COMPRESSION_LEVEL: u8 = 3;

#[derive(Serialize, Deserialize)]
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
    },
    Symlink(String),
    HardLink(String),
}

fn escaped(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

fn unescaped(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

impl From<&Node> for SavedNode {
    fn from(node: &Node) -> Self {
        let pack = |(offset, bytes): (u64, Vec<u8>)| {
            (offset, BASE64_STANDARD.encode(compress_to_vec(&bytes, COMPRESSION_LEVEL)))
        };
        match node {
            Node::Dir { mode } => Self::Dir { mode: *mode },
            Node::File { mode, data } => {
                Self::File { mode: *mode, len: data.len(), runs: runs(data).map(pack).collect() }
            }
            Node::Symlink(target) => Self::Symlink(escaped(target)),
            Node::HardLink(first) => Self::HardLink(escaped(first)),
        }
    }
}

impl SavedNode {
    /// `room` is how many bytes may still be unpacked.
    fn unpack(self, room: &mut usize) -> Result<Node, String> {
        Ok(match self {
            Self::Dir { mode } => Node::Dir { mode },
            Self::Symlink(target) => Node::Symlink(unescaped(&target)),
            Self::HardLink(first) => Node::HardLink(unescaped(&first)),
            Self::File { len, .. } if len > FILE_SIZE_MAX => {
                return Err("it is too long".to_owned());
            }
            Self::File { mode, len, runs } => {
                let mut data = Data::default();
                for (offset, text) in runs {
                    let packed = BASE64_STANDARD.decode(text).map_err(|error| error.to_string())?;
                    let limit = (*room).min(len.saturating_sub(offset) as usize);
                    let bytes = decompress_to_vec_with_limit(&packed, limit)
                        .map_err(|error| error.to_string())?;
                    *room -= bytes.len();
                    data.write(offset, &bytes);
                }
                data.resize(len);
                Node::File { mode, data }
            }
        })
    }
}

impl Serialize for Tree {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_map(self.0.iter().map(|(path, node)| (escaped(path), SavedNode::from(node))))
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut tree = Self::default();
        let mut room = BYTES_MAX as usize;
        for (path, node) in BTreeMap::<String, SavedNode>::deserialize(deserializer)? {
            let node = node
                .unpack(&mut room)
                .map_err(|why| D::Error::custom(format!("the file {path:?}: {why}")))?;
            tree.0.insert(unescaped(&path), node);
        }
        let disk = tree.to_disk(Profile::Posix);
        disk.map(|disk| disk.tree())
            .map_err(|why| D::Error::custom(format!("its names do not form a tree: {why}")))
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
            let refusal = serde_json::from_value::<Tree>(tree).unwrap_err().to_string();
            assert!(refusal.contains("do not form a tree"), "{refusal}");
        }
    }

    proptest! {
            #![proptest_config(crate::seeded_cases())]

            #[test]
            fn a_tree_is_read_as_it_was_saved(
                name in prop::collection::vec(48..=255_u8, 1..9),
                writes in prop::collection::vec((0..20_000_u64, prop::collection::vec(0..3_u8, 0..6_000)), 0..4),
            ) {
    let disk = Disk::new(Profile::Posix);
    let name = PathBuf::from(OsString::from_vec(name));
                let file = disk.mount().open(&name, OpenMode::Create)?;
                writes.iter().try_for_each(|(offset, bytes)| file.write_all_at(*offset, bytes))?;
                disk.mount().hard_link(&name, "%41")?;
                disk.mount().symlink(&name, "\n")?;
                let read: Tree = serde_json::from_str(&serde_json::to_string(&disk.tree())?)?;
                prop_assert_eq!(read.difference(&disk.tree()).map(Path::to_owned), None);
                prop_assert_eq!(read.to_disk(Profile::Posix)?.mount().read(&name)?, disk.mount().read(&name)?);
            }
        }
}
