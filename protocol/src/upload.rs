//! Users' files on their way to a job, addressed by content.
//!
//! Each file is a blob named by its SHA-256. A [`Manifest`], which is a blob too, lists a tree of
//! them. A host gets that tree as a tar archive.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Component, Path},
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const MAX_ENTRIES: usize = 200_000;
pub const MAX_MANIFEST_BYTES: u64 = 64 << 20;
/// How many hashes one request may ask about.
pub const MAX_QUESTION: usize = 10_000;
/// In a request that sends blobs, each follows its hash and its big-endian 64-bit length.
pub const BLOB_HEADER_BYTES: usize = 40;

/// SHA-256, written in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[schema(value_type = String)]
pub struct Hash(#[serde(with = "hex")] pub [u8; 32]);

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// A tree or a file that a job gets before it starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub manifest: Hash,
    /// Where it goes. A relative path starts from the working folder, and `~` is the job's home.
    pub path: String,
    /// The manifest holds one file, and `path` is that file's.
    #[serde(default)]
    pub is_file: bool,
    /// The place of the first of these is the job's `DSTACK_REPO_DIR`.
    #[serde(default)]
    pub is_repo: bool,
    #[serde(default)]
    pub if_exists: IfExists,
}

/// What to do with a `path` that has something in it already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum IfExists {
    #[default]
    Merge,
    Skip,
    Error,
}

/// A path, which on Unix need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl Name {
    pub fn of(path: &Path) -> Self {
        path.to_str().map_or_else(|| Self::Bytes(path.as_os_str().as_bytes().into()), |text| Self::Text(text.into()))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => OsStr::from_bytes(bytes).as_ref(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub path: Name,
    pub mode: u32,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Folder,
    File(Hash),
    Link(Name),
}

/// Each entry comes after the folder that holds it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub entries: Vec<Entry>,
}

impl Manifest {
    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.entries.iter().filter_map(|entry| if let Content::File(hash) = entry.content { Some(hash) } else { None })
    }

    /// Nothing may leave the tree, by its own path or by way of a link.
    pub fn check(&self) -> Result<(), String> {
        if self.entries.len() > MAX_ENTRIES {
            return Err(format!("it has more than {MAX_ENTRIES} entries"));
        }
        let (mut folders, mut seen) = (BTreeSet::from([Path::new("")]), BTreeSet::new());
        for entry in &self.entries {
            let path = entry.path.path();
            let is_plain =
                path.components().all(|part| matches!(part, Component::Normal(name) if !name.as_bytes().contains(&0)));
            if !is_plain || !path.parent().is_some_and(|parent| folders.contains(parent)) || !seen.insert(path) {
                return Err(format!("its entry {path:?} is listed twice, or is not inside one of its folders"));
            }
            match &entry.content {
                Content::Folder => drop(folders.insert(path)),
                Content::Link(target)
                    if target.path().as_os_str().is_empty() || target.path().as_os_str().as_bytes().contains(&0) =>
                {
                    return Err(format!("its link {path:?} has no valid target"));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_may_leave_its_tree() {
        let entry = |path: &str, content| Entry { path: Name::Text(path.into()), mode: 0o755, content };
        let is_valid = |path| {
            let base = [entry("d", Content::Folder), entry("link", Content::Link(Name::Text("/etc".into())))];
            Manifest { entries: [&base[..], &[entry(path, Content::File(Hash([0; 32])))]].concat() }.check().is_ok()
        };
        assert!(is_valid("d/file"));
        for path in ["../x", "/x", "d/../../x", "link/passwd", "link", "missing/x", "", "a\0"] {
            assert!(!is_valid(path), "{path}");
        }
    }
}
