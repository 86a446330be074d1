//! Whether this host takes jobs outside containers, as whom they run, and in which cgroups.
//!
//! Under systemd each gets a scope of its own, so that stopping the shim's unit ends none of them.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use anyhow::Context;
use berth_protocol::{id::AttemptId, resources::Resources, runner::RUNNER_NAME};
use nix::unistd::{User, geteuid};
use tokio::process::Command;

use super::cgroup::{self, Cgroups};
use crate::folder::Folder;

/// Others can pass through, and neither list nor read.
const PASSAGE: u32 = 0o711;

#[derive(clap::Args)]
#[command(next_help_heading = "Jobs outside containers")]
pub struct HostJobFlags {
    /// Take them. Without --job-user they run as this shim's user, and can read its credential
    #[arg(long, env = "BERTH_ALLOW_HOST_JOBS", value_parser = clap::builder::BoolishValueParser::new())]
    pub allow_host_jobs: bool,
    /// Run them under this account, which should be in no group; the shim must be root
    #[arg(long, value_name = "NAME", requires = "scopes")]
    job_user: Option<String>,
    /// Start each in a systemd scope beside the shim's own unit
    #[arg(long)]
    pub scopes: bool,
    /// The shim is itself in the job's container.
    #[arg(skip)]
    pub is_inside: bool,
}

pub struct HostJobs {
    pub are_allowed: bool,
    pub is_inside: bool,
    /// With none, they run as the shim does.
    pub account: Option<User>,
    has_scopes: bool,
    cgroups: Cgroups,
}

impl HostJobs {
    pub fn new(flags: &HostJobFlags, state: &Path) -> anyhow::Result<Self> {
        let find = |name: &String| {
            let account = User::from_name(name).ok().flatten().filter(|account| !account.uid.is_root());
            account.with_context(|| {
                format!(
                    "host jobs need the account {name}, which must not be root; make it with `useradd --system {name}`"
                )
            })
        };
        let account = flags.job_user.as_ref().filter(|_| flags.allow_host_jobs).map(find).transpose()?;
        if account.is_some() {
            // A scope's process keeps the shim's other groups, and systemd gives root the group root.
            nix::unistd::setgroups(&[]).context("--job-user needs a shim that is root")?;
        }
        if account.is_some() || flags.is_inside {
            [state, &state.join("attempts")]
                .iter()
                .try_for_each(|folder| fs::set_permissions(folder, Permissions::from_mode(PASSAGE)))?;
        }
        let cgroups = if flags.scopes { Cgroups::of_own_slice() } else { Cgroups::find() };
        Ok(Self {
            are_allowed: flags.allow_host_jobs,
            is_inside: flags.is_inside,
            account,
            has_scopes: flags.scopes,
            cgroups,
        })
    }

    pub fn have_limits(&self) -> bool {
        self.cgroups.are_usable()
    }

    pub fn needs_cgroups(&self, resources: &Resources) -> bool {
        self.has_scopes || resources.has_limits()
    }

    pub fn cgroups(&self, attempt: AttemptId) -> Vec<String> {
        self.cgroups.paths(&if self.has_scopes { scope_name(attempt) } else { format!("berth-{attempt}") })
    }

    /// Gives the command that becomes the runner, and the `cgroup.procs` files that the job must join by itself.
    pub fn prepare(
        &self,
        folder: &Folder,
        runner: &Path,
        cgroups: &[String],
        resources: &Resources,
    ) -> io::Result<(Command, Vec<String>)> {
        if self.is_inside {
            fs::set_permissions(folder.path(), Permissions::from_mode(PASSAGE))?;
            return Ok((crate::inside::command(runner), Vec::new()));
        }
        if !self.has_scopes {
            cgroup::create(cgroups, resources)?;
            let mut command = Command::new(runner);
            command.arg0("berth-runner").env_clear().current_dir("/");
            return Ok((command, cgroup::files(cgroups, &["cgroup.procs"])));
        }
        let mut command = Command::new("systemd-run");
        command.args((!geteuid().is_root()).then_some("--user")).args([
            "--scope",
            "--quiet",
            "--collect",
            "--no-ask-password",
        ]);
        // With Delegate, systemd leaves the scope alone when the kernel kills one of its processes for memory.
        command
            .arg(format!("--unit={}", scope_name(folder.id)))
            .args(["--property=Delegate=yes", "--property=TasksMax=infinity"]);
        if let Some(mib) = resources.memory_limit_mib() {
            command.args([&format!("--property=MemoryMax={mib}M"), "--property=MemorySwapMax=0"]);
        }
        command
            .args(resources.cpu_limit_millis().map(|millis| format!("--property=CPUQuota={}%", millis.div_ceil(10))));
        if let Some(User { uid, gid, .. }) = &self.account {
            command.args([format!("--uid={uid}"), format!("--gid={gid}")]);
            for own in [folder.workspace(), folder.outputs(), folder.ssh()] {
                fs::create_dir_all(&own)?;
                fs::set_permissions(&own, Permissions::from_mode(0o700))?;
                chown(own, Some(uid.as_raw()), Some(gid.as_raw()))?;
            }
            fs::set_permissions(folder.path(), Permissions::from_mode(PASSAGE))?;
        }
        let link = folder.path().join(RUNNER_NAME);
        if !link.exists() {
            fs::hard_link(runner, &link)?;
        }
        // systemd-run needs its bus, and the job must get neither that nor the shim's token.
        let bus = std::env::vars_os().filter(|(name, _)| {
            ["PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"].iter().any(|kept| name == kept)
        });
        command.current_dir("/").env_clear().envs(bus).args(["--", "env", "-i"]).arg(link);
        Ok((command, Vec::new()))
    }
}

fn scope_name(attempt: AttemptId) -> String {
    format!("berth-job-{attempt}.scope")
}
