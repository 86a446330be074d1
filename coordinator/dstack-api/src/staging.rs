//! What a client sends ahead of its run, and with no project: archives, diffs and the logins of repos.
//!
//! Each is kept for its user alone, for an hour. A restart forgets them, and applying again sends them again.

use std::{
    collections::HashMap,
    fs, io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use berth_protocol::{daemon::make_private_folder, units::MIB};
use tempfile::{NamedTempFile, TempDir, TempPath};
use tokio::sync::Semaphore;

use crate::{ids::Uuid, repo::Repo};

pub const MAX_UPLOAD_BYTES: u64 = 256 * MIB;
const MAX_USER_BYTES: u64 = 4 * MAX_UPLOAD_BYTES;
const MAX_USER_ITEMS: usize = 1000;
const UPLOADS_AT_ONCE: usize = 64;
const KEPT_FOR: Duration = Duration::from_hours(1);

#[derive(Clone)]
pub enum Item {
    File { path: Arc<TempPath>, size: u64 },
    Repo(Arc<Repo>),
}

/// Oldest first.
type Shelf = Vec<(Uuid, Instant, Item)>;

pub struct Staging {
    folder: PathBuf,
    shelves: Mutex<HashMap<String, Shelf>>,
    pub uploads: Semaphore,
}

impl Staging {
    pub fn open(folder: PathBuf) -> Arc<Self> {
        let _ = fs::remove_dir_all(&folder);
        let staging = Arc::new(Self { folder, shelves: Mutex::default(), uploads: Semaphore::new(UPLOADS_AT_ONCE) });
        tokio::spawn(keep_sweeping(Arc::downgrade(&staging)));
        staging
    }

    pub fn new_file(&self) -> io::Result<NamedTempFile> {
        make_private_folder(&self.folder).and_then(|()| NamedTempFile::new_in(&self.folder))
    }

    pub fn new_folder(&self) -> io::Result<TempDir> {
        make_private_folder(&self.folder).and_then(|()| TempDir::new_in(&self.folder))
    }

    fn shelves(&self) -> MutexGuard<'_, HashMap<String, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The user's oldest make room for it.
    pub fn put(&self, user: &str, id: Uuid, item: Item) {
        let size = |(.., item): &(_, _, Item)| if let Item::File { size, .. } = item { *size } else { 0 };
        let mut shelves = self.shelves();
        let shelf = shelves.entry(user.into()).or_default();
        shelf.retain(|(old, ..)| *old != id);
        shelf.push((id, Instant::now(), item));
        while shelf.len() > MAX_USER_ITEMS || shelf.iter().map(size).sum::<u64>() > MAX_USER_BYTES {
            shelf.remove(0);
        }
    }

    fn get(&self, user: &str, id: Uuid) -> Option<Item> {
        self.shelves().get(user)?.iter().find(|(own, ..)| *own == id).map(|(.., item)| item.clone())
    }

    pub fn file(&self, user: &str, id: Uuid) -> Option<Arc<TempPath>> {
        if let Item::File { path, .. } = self.get(user, id)? { Some(path) } else { None }
    }

    pub fn repo(&self, user: &str, id: Uuid) -> Option<Arc<Repo>> {
        if let Item::Repo(repo) = self.get(user, id)? { Some(repo) } else { None }
    }

    fn sweep(&self, now: Instant) {
        self.shelves().retain(|_, shelf| {
            shelf.retain(|(_, since, _)| now < *since + KEPT_FOR);
            !shelf.is_empty()
        });
    }
}

async fn keep_sweeping(staging: Weak<Staging>) {
    loop {
        tokio::time::sleep(KEPT_FOR / 60).await;
        let Some(staging) = staging.upgrade() else { return };
        staging.sweep(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_user_has_only_their_own_and_only_so_much_for_so_long() {
        let folder = tempfile::tempdir().unwrap();
        let (staging, files) =
            (Staging::open(folder.path().join("s")), || fs::read_dir(folder.path().join("s")).unwrap().count());
        for (user, number) in [("bob", 0), ("ann", 1), ("ann", 2), ("ann", 3), ("ann", 4), ("ann", 5)] {
            let path = staging.new_file().unwrap().into_temp_path().into();
            staging.put(user, Uuid::new(number), Item::File { path, size: MAX_UPLOAD_BYTES });
        }
        let has = |user, number| staging.file(user, Uuid::new(number)).is_some();
        assert_eq!([has("bob", 0), has("ann", 0), has("ann", 1), has("ann", 2)], [true, false, false, true]);
        assert_eq!(files(), 5);
        staging.sweep(Instant::now() + KEPT_FOR);
        assert_eq!(files(), 0);
    }
}
