//! Fetches a repo with the user's own git, so that their credentials work and stay on their machine.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use berth_config::git::{TOKEN_HELPER, check_out};
use berth_protocol::spec::Dialect;
use tempfile::TempDir;

use crate::{
    failure::{Failure, Result},
    terminal,
};

#[derive(Clone, clap::Args, Default)]
#[command(next_help_heading = "Private repos, where your own git has no access")]
pub struct Login {
    /// A token for an HTTPS URL
    #[arg(short, long, env = "BERTH_GIT_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A private key for an SSH URL
    #[arg(long, value_name = "FILE")]
    git_identity: Option<PathBuf>,
}

impl Login {
    /// SkyPilot takes these from the environment.
    pub fn or_that_of(&self, dialect: Dialect) -> Self {
        let variable = |name| crate::session::variable(name).filter(|_| dialect == Dialect::Skypilot);
        Self {
            token: self.token.clone().or_else(|| variable("GIT_TOKEN")),
            git_identity: self.git_identity.clone().or_else(|| variable("GIT_SSH_KEY_PATH").map(Into::into)),
        }
    }
}

fn git(folder: &Path) -> Command {
    let mut command = Command::new("git");
    // Set when `berth` runs in a hook, and would point at the user's own repo.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        command.env_remove(name);
    }
    command.arg("-C").arg(folder).stdin(Stdio::null());
    command
}

/// Nothing, for a folder that is not in a repo.
pub fn tracked(folder: &Path) -> Vec<PathBuf> {
    let listed = git(folder)
        .args(["ls-files", "-z", "--recurse-submodules"])
        .output()
        .map(|output| output.stdout)
        .unwrap_or_default();
    listed.split(|byte| *byte == 0).filter(|path| !path.is_empty()).map(|path| OsStr::from_bytes(path).into()).collect()
}

/// Without a password that it may hold.
fn shown(url: &OsStr) -> String {
    let url = url.to_string_lossy();
    url.split_once("://")
        .and_then(|(scheme, rest)| Some(format!("{scheme}://{}", rest.rsplit_once('@')?.1)))
        .unwrap_or_else(|| url.into())
}

/// `revision` is a branch, a tag or a commit. Submodules come too.
pub fn fetch(url: &OsStr, revision: Option<&String>, login: &Login) -> Result<TempDir> {
    let (folder, revision) = (tempfile::tempdir()?, revision.map_or("HEAD", String::as_str));
    let failed = |cause: &str| {
        Failure::usage(format!(
            "cannot fetch {revision} of {}: {}",
            shown(url),
            cause.trim().replace(&*url.to_string_lossy(), &shown(url))
        ))
        .advise("check that `git clone` works for it here; for a private repo, pass --token or --git-identity")
    };
    let run = |arguments: &[&OsStr]| {
        let mut command = git(folder.path());
        if let Some(token) = &login.token {
            command
                .args(["-c", "credential.helper=", "-c", &format!("credential.helper={TOKEN_HELPER}")])
                .env("BERTH_GIT_TOKEN", token);
        }
        if let Some(key) = &login.git_identity {
            command
                .env("BERTH_GIT_KEY", std::path::absolute(key).map_err(|error| error.to_string())?)
                .env("GIT_SSH_COMMAND", r#"ssh -o IdentitiesOnly=yes -i "$BERTH_GIT_KEY""#);
        }
        command.envs((!terminal::can_ask()).then_some(("GIT_TERMINAL_PROMPT", "0"))).args(arguments);
        let output = command.output().map_err(|error| format!("cannot run git: {error}"))?;
        if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
    };
    terminal::say(format_args!("fetching {revision} of {}", shown(url)));
    check_out(url, revision, run).map_err(|cause| failed(&cause))?;
    Ok(folder)
}
