//! Fetches a Git repo for a run. dstack's client sends only where it is and how it differs from the user's copy.
//!
//! Git runs with the user's login and nothing of the coordinator's own, and reaches only hosts that are allowed.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use axum::http::Uri;
use berth_protocol::{
    daemon::write_private_file,
    disk::{self, Writer},
    secret::Secret,
    settings::is_listed,
    units::{MIB, show_bytes},
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde::Deserialize;
use tempfile::{TempDir, TempPath};
use tokio::sync::Semaphore;

use crate::error::{Error, Result};

const TIME_LIMIT: Duration = Duration::from_mins(10);
const MAX_TREE_BYTES: u64 = 2048 * MIB;
const FETCHES_AT_ONCE: usize = 4;
/// What git may have of the coordinator's environment: the way out of its network, and whom it trusts.
const INHERITED: [&str; 9] = [
    "PATH",
    "https_proxy",
    "HTTPS_PROXY",
    "no_proxy",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
];
const SSH: &str = r#"ssh -F /dev/null -i "$HOME/key" -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes -o ConnectTimeout=30 -o StrictHostKeyChecking=accept-new -o "UserKnownHostsFile=\"$BERTH_KNOWN_HOSTS\"""#;

#[derive(Deserialize)]
pub struct Repo {
    pub repo_id: String,
    pub repo_info: serde_json::Value,
    pub repo_creds: Option<Login>,
}

#[derive(Clone, Deserialize)]
pub struct Login {
    clone_url: String,
    private_key: Option<Secret>,
    oauth_token: Option<Secret>,
}

pub struct Order {
    pub login: Login,
    /// A commit or a branch.
    pub revision: Option<String>,
    pub diff: Option<Arc<TempPath>>,
}

pub struct Fetcher {
    known_hosts: PathBuf,
    hosts: Vec<String>,
    turns: Arc<Semaphore>,
}

impl Login {
    /// Such as `https://example.com:8443`, and the host alone.
    fn origin(&self) -> Result<(String, String)> {
        let uri = self.clone_url.parse::<Uri>().unwrap_or_default();
        let is_plain = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:@[]".contains(c))
                && text.matches('@').count() <= 1
        };
        match (uri.scheme_str(), uri.authority()) {
            (Some(scheme @ ("https" | "ssh")), Some(place)) if is_plain(place.as_str()) && is_plain(place.host()) => {
                Ok((format!("{scheme}://{place}"), place.host().into()))
            }
            _ => Err(Error::new("a repo's URL must be a plain https:// or ssh:// one")),
        }
    }
}

impl Fetcher {
    pub fn new(known_hosts: PathBuf, hosts: Vec<String>) -> Self {
        Self { known_hosts, hosts, turns: Arc::new(Semaphore::new(FETCHES_AT_ONCE)) }
    }

    /// The coordinator would otherwise fetch from any address of its own network for whoever can submit.
    pub fn check(&self, login: &Login, is_admin: bool) -> Result<()> {
        match login.origin()? {
            (_, host) if is_admin || is_listed(&host, &self.hosts) => Ok(()),
            (_, host) => Err(Error::new(format!(
                "the coordinator may not fetch a repo from {host}\nhint: an admin can add that to `git_hosts` in server.yml; `berth apply` fetches it on your own machine"
            ))),
        }
    }

    /// Git takes the longest `insteadOf` that fits, so a submodule's URL that is not allowed gets a scheme that nothing serves.
    fn settings(&self, login: &Login) -> Result<Vec<String>> {
        let (origin, host) = login.origin()?;
        let listed = self.hosts.iter().filter(|name| !name.contains('*') && **name != host);
        let mut settings = vec!["credential.helper=".into(), "url.not-in-git-hosts://.insteadOf=".to_owned()];
        settings.extend(listed.map(|name| format!("url.https://{name}/.insteadOf=https://{name}/")));
        let spellings =
            [format!("{origin}/"), format!("https://{host}/"), format!("ssh://git@{host}/"), format!("git@{host}:")];
        settings.extend(spellings.map(|start| format!("url.{origin}/.insteadOf={start}")));
        settings.extend(
            login
                .oauth_token
                .as_ref()
                .map(|_| format!("credential.{origin}.helper={}", berth_config::git::TOKEN_HELPER)),
        );
        Ok(settings)
    }

    /// Gives its files as a tar archive, with the diff applied. `home` is for the work.
    pub async fn fetch(&self, order: Order, home: TempDir) -> Result<File> {
        let (deadline, turn) = (Instant::now() + TIME_LIMIT, self.turns.clone().acquire_owned());
        let busy = |_| Error::new("the coordinator is busy with other repos; try again, or use `berth apply`");
        let turn = tokio::time::timeout(TIME_LIMIT / 2, turn).await.map_err(busy)?;
        let git = Git {
            settings: self.settings(&order.login)?,
            known_hosts: self.known_hosts.clone(),
            deadline,
            home,
            order,
        };
        crate::routes::blocking(move || (git.pack(), turn).0).await
    }
}

struct Git {
    order: Order,
    home: TempDir,
    settings: Vec<String>,
    known_hosts: PathBuf,
    deadline: Instant,
}

impl Git {
    fn tree(&self) -> PathBuf {
        self.home.path().join("tree")
    }

    fn pack(self) -> Result<File> {
        let Order { login, revision, diff } = &self.order;
        fs::create_dir(self.tree())?;
        let key = login.private_key.as_ref().map_or_else(String::new, |key| format!("{}\n", key.0.trim_end()));
        write_private_file(&self.home.path().join("key"), key.as_bytes())?;
        let (url, revision) = (&login.clone_url, revision.as_deref().unwrap_or("HEAD"));
        let failed = |what: &str, cause: String| {
            Error::new(format!(
                "the coordinator cannot {what} {revision:.80} of {url}: {}\nhint: `berth apply` sends the files from your own machine",
                cause.trim()
            ))
        };
        let run =
            |arguments: &[&OsStr]| self.run(arguments).unwrap_or_else(|error| Err(format!("cannot run git: {error}")));
        berth_config::git::check_out(url.as_ref(), revision, run).map_err(|cause| failed("fetch", cause))?;
        if let Some(diff) = diff {
            run(&["apply".as_ref(), "--whitespace=nowarn".as_ref(), diff.as_os_str()])
                .map_err(|cause| failed("apply your changes to", cause))?;
        }
        let mut archive = tar::Builder::new(io::BufWriter::new(tempfile::tempfile_in(self.home.path())?));
        archive.follow_symlinks(false);
        archive.sparse(false);
        add_folder(&mut archive, &self.tree())?;
        Ok(archive.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?)
    }

    fn run(&self, arguments: &[&OsStr]) -> io::Result<std::result::Result<(), String>> {
        let mut errors = tempfile::tempfile_in(self.home.path())?;
        let mut command = Command::new("git");
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.env("HOME", self.home.path()).env("BERTH_KNOWN_HOSTS", &self.known_hosts).env("GIT_SSH_COMMAND", SSH);
        command.envs([("GIT_ALLOW_PROTOCOL", "https:ssh"), ("GIT_TERMINAL_PROMPT", "0"), ("GIT_CONFIG_NOSYSTEM", "1")]);
        command.envs(self.order.login.oauth_token.iter().map(|token| ("BERTH_GIT_TOKEN", &token.0)));
        command.args(self.settings.iter().flat_map(|setting| ["-c", setting])).args(arguments).current_dir(self.tree());
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?).process_group(0).spawn()?;
        let (group, (tell, ended)) = (Pid::from_raw(child.id().cast_signed()), mpsc::channel());
        std::thread::spawn(move || tell.send(child.wait()));
        let status = loop {
            let cause = match ended.recv_timeout(Duration::from_millis(250)) {
                Ok(status) => break status?,
                _ if Instant::now() >= self.deadline => "it took more than 10 minutes",
                _ if !disk::has_room(&errors, Writer::Runner) => "its disk is full",
                _ => continue,
            };
            let _ = killpg(group, Signal::SIGKILL);
            return Ok(Err(cause.into()));
        };
        let mut said = Vec::new();
        errors.rewind().and_then(|()| errors.take(2000).read_to_end(&mut said))?;
        Ok(if status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&said).into()) })
    }
}

/// Without any `.git`.
fn add_folder(archive: &mut tar::Builder<io::BufWriter<File>>, root: &Path) -> io::Result<()> {
    let (mut folders, mut bytes) = (vec![PathBuf::new()], 0);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let entry = entry?;
            let (name, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
            if entry.file_name() == ".git" {
                continue;
            }
            bytes += metadata.len();
            if bytes > MAX_TREE_BYTES {
                return Err(io::Error::other(format!(
                    "the repo is larger than {}; use `berth apply`",
                    show_bytes(MAX_TREE_BYTES)
                )));
            }
            archive.append_path_with_name(entry.path(), &name)?;
            folders.extend(metadata.is_dir().then_some(name));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_urls_of_listed_hosts_are_fetched() {
        let fetcher = Fetcher::new(PathBuf::new(), vec!["git.test".into()]);
        let allows = |url: &str, is_admin| {
            fetcher.check(&Login { clone_url: url.into(), private_key: None, oauth_token: None }, is_admin).is_ok()
        };
        assert!(allows("https://git.test/a", false) && allows("ssh://git@git.test:22/a", false));
        assert!(!allows("https://git.test@other.test/a", false) && allows("https://other.test/a", true));
        for url in [
            "file:///a",
            "/a",
            "http://git.test/a",
            "ext::sh",
            "ssh://-oProxyCommand/a",
            "ssh://git@-o/a",
            "https://a=b/c",
        ] {
            assert!(!allows(url, true), "{url}");
        }
    }
}
