//! Sets up the job's user, folders and files, and afterwards opens its outputs to the shim.
//!
//! Where uploads must go to places that the job's user cannot write, the container starts as root.
//! The runner then gives that user all that it makes, and becomes that user before the job starts.

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, BufReader, Read, Seek},
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
};

use berth_protocol::{
    runner::Launch,
    upload::{IfExists, Upload},
};

use nix::sys::stat::{Mode, umask};

use crate::{command::short, user::User};

/// Takes relative uploads in an image whose working folder is the root.
const SPARE_FOLDER: &str = "/workspace";

struct Workspace {
    owner: Option<User>,
    home: PathBuf,
}

/// `archives` holds the uploads' tar files end to end. Adds to the launch the variables that only the runner can know.
pub fn prepare(launch: &mut Launch, archives: &File) -> Result<(), String> {
    umask(Mode::from_bits_truncate(launch.umask & 0o777));
    let find = |wanted: &berth_protocol::runner::JobUser| {
        User::find(&wanted.spec).map(|user| User { groups: [&user.groups[..], &wanted.more_groups].concat(), ..user })
    };
    let owner = launch.user.as_ref().map(find).transpose()?;
    if let Some(owner) = owner.as_ref().filter(|_| launch.user.as_ref().is_some_and(|user| user.sets_home)) {
        launch.env.insert(0, ("HOME".into(), owner.home.clone()));
    }
    let given = launch.env.iter().rfind(|(name, _)| name == "HOME").map(|(_, home)| home.into());
    let workspace =
        Workspace { owner, home: given.or_else(|| env::var_os("HOME")).unwrap_or_else(|| "/".into()).into() };

    let is_relative = |(upload, _): &(Upload, u64)| !upload.path.starts_with(['/', '~']);
    if launch.folders.is_empty()
        && launch.uploads.iter().any(is_relative)
        && env::current_dir().is_ok_and(|folder| folder.parent().is_none())
    {
        launch.folders.push(SPARE_FOLDER.into());
    }
    for folder in &launch.folders {
        let path = workspace.expand(folder);
        let entered = workspace.make_folder(&path).and_then(|()| env::set_current_dir(&path));
        entered.map_err(|error| {
            format!("cannot use `{}` as the working folder: {error}; check `working_dir`", short(folder))
        })?;
    }
    let mut start = 0;
    for (upload, length) in &launch.uploads {
        let unpacked = (&*archives)
            .seek(io::SeekFrom::Start(start))
            .and_then(|_| workspace.unpack(upload, archives.take(*length)));
        unpacked.map_err(|error| {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            format!("cannot put files in `{}`: {}", short(&upload.path), short(&cause.unwrap_or(&error).to_string()))
        })?;
        start += length;
    }
    let _ = archives.set_len(0);
    launch.env.extend(workspace.dstack_variables(&launch.uploads));
    workspace
        .owner
        .map_or(Ok(()), |owner| owner.assume())
        .map_err(|error| format!("cannot become the job's user: {error}"))
}

impl Workspace {
    fn expand(&self, path: &str) -> PathBuf {
        Path::new(path).strip_prefix("~").map_or_else(|_| path.into(), |rest| self.home.join(rest))
    }

    /// Once the working folder is entered. Both paths are absolute.
    fn dstack_variables(&self, uploads: &[(Upload, u64)]) -> Vec<(String, String)> {
        let repo = uploads.iter().find(|(upload, _)| upload.is_repo);
        let repo = repo.and_then(|(upload, _)| fs::canonicalize(self.expand(&upload.path)).ok());
        [("DSTACK_WORKING_DIR", env::current_dir().ok()), ("DSTACK_REPO_DIR", repo)]
            .into_iter()
            .filter_map(|(name, path)| Some((name.into(), path?.to_string_lossy().into_owned())))
            .collect()
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        self.owner.as_ref().map_or(Ok(()), |owner| lchown(path, Some(owner.uid), Some(owner.gid)))
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> =
            path.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists()).collect();
        fs::create_dir_all(path)?;
        missing.into_iter().try_for_each(|folder| self.give(folder))
    }

    fn unpack(&self, upload: &Upload, archive: impl Read) -> io::Result<()> {
        let target = self.expand(&upload.path);
        let is_occupied = fs::read_dir(&target)
            .is_ok_and(|mut entries| entries.any(|entry| entry.is_ok_and(|entry| entry.file_name() != "lost+found")));
        match upload.if_exists {
            IfExists::Skip if is_occupied => return Ok(()),
            IfExists::Error if is_occupied => {
                return Err(io::Error::other("it is not empty; give the repo another `path`, or `if_exists: skip`"));
            }
            _ => {}
        }
        let mut archive = tar::Archive::new(BufReader::with_capacity(256 << 10, archive));
        archive.set_preserve_permissions(true);
        archive.set_preserve_mtime(false);
        if upload.is_file && !target.is_dir() && !upload.path.ends_with('/') {
            self.make_folder(target.parent().unwrap_or(&target))?;
            archive.entries()?.next().ok_or(io::ErrorKind::UnexpectedEof)??.unpack(&target)?;
            return self.give(&target);
        }
        self.make_folder(&target)?;
        // A folder of the image, and never one that is mounted from the host.
        if !upload.is_file && fs::metadata(&target)?.dev() == fs::metadata("/")?.dev() {
            self.give(&target)?;
        }
        let mut folders = Vec::new();
        for entry in archive.entries()? {
            let mut entry = entry?;
            let path = target.join(entry.path()?);
            if !entry.unpack_in(&target)? {
                return Err(io::Error::other("an entry would leave the folder"));
            }
            self.give(&path)?;
            // A read-only folder gets its mode once it has been filled.
            if entry.header().entry_type().is_dir() {
                fs::set_permissions(&path, Permissions::from_mode(0o700))?;
                folders.push((path, entry.header().mode()?));
            }
        }
        folders.into_iter().rev().try_for_each(|(path, mode)| fs::set_permissions(path, Permissions::from_mode(mode)))
    }
}

/// A shim that is not root could otherwise neither read nor remove what a container's user wrote.
pub fn release_outputs(folder: &Path) {
    let Some(shim) = fs::metadata(folder).ok().filter(|folder| folder.uid() != 0) else { return };
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        for (path, metadata) in fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
        {
            let is_the_shims =
                metadata.uid() == shim.uid() || lchown(&path, Some(shim.uid()), Some(shim.gid())).is_ok();
            let needed = (if metadata.is_dir() { 0o7 } else { 0o4 }) << (if is_the_shims { 6 } else { 0 });
            if !metadata.is_symlink() && metadata.mode() & needed != needed {
                let _ = fs::set_permissions(&path, Permissions::from_mode(metadata.mode() & 0o777 | needed));
            }
            folders.extend(metadata.is_dir().then_some(path));
        }
    }
}
