//! Reads a tar archive as one of Berth's uploads: a manifest, and blobs that stay where they are in the file.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Component, Path, PathBuf},
};

use berth_protocol::{
    log::CHUNK_BYTES,
    upload::{Content, Entry, Hash, MAX_ENTRIES, Manifest, Name},
};
use sha2::{Digest, Sha256};
use tar::EntryType;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// All is under one entry, which is the file or the folder that was named.
    Rooted,
    Flat,
}

pub struct Tree {
    file: File,
    manifest_json: Vec<u8>,
    pub manifest: Hash,
    pub is_file: bool,
    places: BTreeMap<Hash, Range<u64>>,
}

fn invalid(problem: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("the archive is not valid: {problem}"))
}

fn hash_of(mut source: impl Read, buffer: &mut [u8]) -> io::Result<(Hash, u64)> {
    let (mut digest, mut size) = (Sha256::new(), 0);
    while let length @ 1.. = source.read(buffer)? {
        digest.update(&buffer[..length]);
        size += length as u64;
    }
    Ok((Hash(digest.finalize().into()), size))
}

fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

impl Tree {
    pub fn read(mut file: File, layout: Layout) -> io::Result<Self> {
        let (mut entries, mut places) = (BTreeMap::<PathBuf, (u32, Content)>::new(), BTreeMap::new());
        let mut buffer = vec![0; CHUNK_BYTES];
        file.rewind()?;
        for entry in tar::Archive::new(BufReader::new(&file)).entries()? {
            let mut entry = entry.map_err(invalid)?;
            let (path, target) = (plain(&entry.path()?), entry.link_name()?.unwrap_or_default().into_owned());
            if path.as_os_str().len().max(target.as_os_str().len()) > 4096 {
                return Err(invalid("a path in it is longer than 4096 bytes"));
            }
            let content = match entry.header().entry_type() {
                EntryType::Directory => Content::Folder,
                EntryType::Symlink => Content::Link(Name::of(&target)),
                EntryType::Link => {
                    entries.get(&plain(&target)).ok_or_else(|| invalid("a hard link has no target"))?.1.clone()
                }
                EntryType::Regular => {
                    let (hash, size) = hash_of(&mut entry, &mut buffer)?;
                    places.insert(hash, entry.raw_file_position()..entry.raw_file_position() + size);
                    Content::File(hash)
                }
                EntryType::Fifo | EntryType::Char | EntryType::Block | EntryType::XGlobalHeader => continue,
                other => return Err(invalid(format!("{path:?} is of the kind {other:?}"))),
            };
            for folder in path.ancestors().skip(1) {
                entries.entry(folder.into()).or_insert((0o755, Content::Folder));
            }
            entries.insert(path, (entry.header().mode()? & 0o7777, content));
            if entries.len() > MAX_ENTRIES {
                return Err(invalid(format!("it has more than {MAX_ENTRIES} files and folders")));
            }
        }
        entries.remove(Path::new(""));
        let (manifest, is_file) = manifest_of(&entries, layout)?;
        let manifest_json = serde_json::to_vec(&manifest)?;
        Ok(Self { file, manifest: Hash(Sha256::digest(&manifest_json).into()), manifest_json, is_file, places })
    }

    pub fn hashes(&self) -> Vec<Hash> {
        self.places.keys().copied().chain([self.manifest]).collect()
    }

    /// As the route that stores blobs takes it.
    pub fn write_blob(&self, hash: Hash, sink: &mut dyn Write) -> io::Result<()> {
        let header = |size: u64| [&hash.0[..], &size.to_be_bytes()].concat();
        let Some(Range { start, end }) = self.places.get(&hash) else {
            sink.write_all(&header(self.manifest_json.len() as u64))?;
            return sink.write_all(&self.manifest_json);
        };
        sink.write_all(&header(end - start))?;
        (&self.file).seek(SeekFrom::Start(*start))?;
        io::copy(&mut (&self.file).take(end - start), sink).map(drop)
    }
}

fn manifest_of(entries: &BTreeMap<PathBuf, (u32, Content)>, layout: Layout) -> io::Result<(Manifest, bool)> {
    let top = entries.first_key_value().filter(|_| layout == Layout::Rooted);
    let is_file = top.is_some_and(|(_, (_, content))| matches!(content, Content::File(_)));
    let root = top.filter(|_| !is_file).map_or(Path::new(""), |(path, _)| path);
    let entry = |(path, (mode, content)): (&PathBuf, &(u32, Content))| {
        let path = path.strip_prefix(root).map_err(|_| invalid(format!("{path:?} is outside its folder")))?;
        Ok(Entry { path: Name::of(path), mode: *mode, content: content.clone() })
    };
    let manifest =
        Manifest { entries: entries.iter().filter(|(path, _)| *path != root).map(entry).collect::<io::Result<_>>()? };
    manifest.check().map(|()| (manifest, is_file)).map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A content that starts with `>` is a link, and with `=` a hard link.
    fn read(entries: &[(&str, &str)], layout: Layout) -> io::Result<Tree> {
        let mut builder = tar::Builder::new(tempfile::tempfile()?);
        for (path, content) in entries {
            let (mut header, target) = (tar::Header::new_gnu(), content.strip_prefix(['>', '=']));
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_mode(0o644);
            header.set_size(if target.is_some() { 0 } else { content.len() as u64 });
            if let Some(target) = target {
                header.set_entry_type(if content.starts_with('>') { EntryType::Symlink } else { EntryType::Link });
                header.set_link_name(target)?;
            }
            header.set_cksum();
            builder.append(&header, if target.is_some() { &[][..] } else { content.as_bytes() })?;
        }
        Tree::read(builder.into_inner()?, layout)
    }

    fn paths(tree: &Tree) -> Vec<String> {
        let manifest: Manifest = serde_json::from_slice(&tree.manifest_json).unwrap();
        manifest.entries.iter().map(|entry| entry.path.path().display().to_string()).collect()
    }

    #[test]
    fn the_root_is_taken_off_and_missing_folders_are_made() {
        let entries = [("top/a/b", "text"), ("top/again", "=top/a/b"), ("top/link", ">a/b")];
        let tree = read(&entries, Layout::Rooted).unwrap();
        assert_eq!(paths(&tree), ["a", "a/b", "again", "link"]);
        assert_eq!(paths(&read(&entries[..1], Layout::Flat).unwrap()), ["top", "top/a", "top/a/b"]);
        let mut blob = Vec::new();
        tree.write_blob(tree.hashes()[0], &mut blob).unwrap();
        assert_eq!(blob, [&Sha256::digest("text")[..], &4_u64.to_be_bytes(), b"text"].concat());
        assert!(!tree.is_file && read(&[("one", "text")], Layout::Rooted).unwrap().is_file);
    }

    #[test]
    fn nothing_leaves_the_tree() {
        for entries in
            [&[("../x", "")][..], &[("/x", "")], &[("link", ">/etc"), ("link/x", "")], &[("x", "=/etc/passwd")]]
        {
            assert!(read(entries, Layout::Flat).is_err(), "{entries:?}");
        }
    }
}
