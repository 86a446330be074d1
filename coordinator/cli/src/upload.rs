//! Gets a task's `files` and `repos` to the coordinator, sending only what it does not have.

mod git;
mod scan;
mod send;

use std::path::{Path, PathBuf};

use berth_config::Task;
use berth_protocol::{
    spec::Dialect,
    upload::{IfExists, Upload},
};
use tempfile::TempDir;

pub use self::git::Login;
use self::scan::{Blobs, Rules};
use crate::{
    failure::{Failure, Result},
    session::Session,
    terminal::Meter,
};

/// A task's files, hashed and ready to send.
#[derive(Default)]
pub struct Parcel {
    blobs: Blobs,
    /// What was fetched from Git URLs.
    _checkouts: Vec<TempDir>,
}

/// `~` is the user's home, and a relative path starts from `base`.
pub fn local(path: &str, base: &Path) -> PathBuf {
    let in_home = Path::new(path).strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| base.join(path))
}

impl Parcel {
    /// Adds the uploads to the task's spec: repos first, so that `files` can go on top of them.
    pub fn pack(task: &mut Task, base: &Path, login: &Login) -> Result<Self> {
        let (mut blobs, mut checkouts, mut meter) = (Blobs::default(), Vec::new(), Meter::new("reading files"));
        let login = &login.or_that_of(task.spec.dialect);
        let rules = if task.spec.dialect == Dialect::Skypilot { Rules::Skypilot } else { Rules::Dstack };
        let mut add = |source: &Path, rules, path: &str, if_exists| {
            let (manifest, is_file) = blobs.add_tree(source, rules, &mut meter).map_err(|error| {
                Failure::usage(format!("cannot upload {}: {error}", source.display()))
                    .advise("check the path, or leave it out with a .berthignore")
            })?;
            let is_repo = rules == Rules::Repo;
            task.spec.uploads.push(Upload { manifest, path: path.into(), is_file, is_repo, if_exists });
            Ok::<_, Failure>(())
        };
        for repo in &task.repos {
            let folder = repo.local_path.as_ref().map(|path| local(path, base));
            match (folder, repo.hash.as_ref().or(repo.branch.as_ref())) {
                (Some(folder), None) => add(&folder, Rules::Repo, &repo.path, repo.if_exists)?,
                (folder, revision) => {
                    let source = folder.map(std::path::absolute).transpose()?.map(PathBuf::into_os_string);
                    let checkout = git::fetch(
                        &source.unwrap_or_else(|| repo.url.clone().unwrap_or_default().into()),
                        revision,
                        login,
                    )?;
                    add(checkout.path(), Rules::Repo, &repo.path, repo.if_exists)?;
                    checkouts.push(checkout);
                }
            }
        }
        for (source, path) in &task.files {
            add(&local(source, base), rules, path, IfExists::Merge)?;
        }
        task.spec.validate().map_err(Failure::usage)?;
        Ok(Self { blobs, _checkouts: checkouts })
    }

    /// After a break it asks again what is missing, so little is sent twice.
    pub async fn send(self, session: &mut Session) -> Result<()> {
        while let Err(failure) = send::missing_blobs(session, &self.blobs).await {
            session.recover(failure).await?;
        }
        Ok(())
    }
}
