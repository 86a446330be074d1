//! The coordinator and the shim that `berth` keeps running on this machine.
//!
//! Whoever starts or stops them holds the home's start lock, so commands that race end up with one
//! of each, and none goes on before they are ready.

mod coordinator;
mod daemon;
mod home;

use std::time::Duration;

use berth_protocol::api::{HostView, LOCAL_FLEET, Revision, RevisionQuery};

pub use self::{coordinator::serve, daemon::Daemon, home::Home};
use crate::{
    client::Call,
    failure::{Failure, Result},
};

/// After it the command goes on, and its run waits in the queue.
const LINK_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    /// A new command, which also replaces daemons of an older build.
    Command,
    /// A command that is under way, which respects `berth server stop`.
    Revival,
}

/// Starts whichever daemon is not running. Gives the shim's failure, if it alone has failed.
pub async fn ensure(home: &Home, intent: Intent) -> Result<Option<Failure>> {
    if intent == Intent::Revival && home.is_stopped() {
        return Ok(None);
    }
    let _starting = home.start_lock().await?;
    if intent == Intent::Revival && home.is_stopped() {
        return Ok(None);
    }
    home.set_stopped(false);
    if intent == Intent::Command {
        for daemon in [Daemon::Shim, Daemon::Coordinator] {
            daemon.stop_if_outdated(home).await?;
        }
    }
    let needs_coordinator = Daemon::Coordinator.pid(home)?.is_none();
    if needs_coordinator {
        Daemon::Coordinator.start(home, &home.settings()?).await?;
    }
    Ok(ensure_shim(home, needs_coordinator).await.err())
}

/// The caller holds the start lock.
async fn ensure_shim(home: &Home, is_coordinator_new: bool) -> Result<()> {
    if Daemon::Shim.pid(home)?.is_none() {
        let settings = home.settings()?;
        if !settings.local_host || !cfg!(target_os = "linux") {
            return Ok(());
        }
        Daemon::Shim.start(home, &settings).await?;
    } else if !is_coordinator_new {
        return Ok(());
    }
    let _ = tokio::time::timeout(LINK_LIMIT, until_linked(home)).await;
    Ok(())
}

async fn until_linked(home: &Home) -> Result<()> {
    let (client, mut query) = (home.client()?, RevisionQuery::default());
    loop {
        query.seen = Some(client.call::<Revision>(&Call::query("/revision", &query)).await?.revision);
        let hosts: Vec<HostView> = client.call(&Call::get("/hosts")).await?;
        if hosts.iter().any(|host| host.fleet == LOCAL_FLEET && host.status.is_linked()) {
            return Ok(());
        }
    }
}

fn is_the_packaged_unit(pid: i32) -> bool {
    let groups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    groups.lines().any(|group| group.ends_with("/berth-server.service"))
}

/// Jobs go on. Gives how many daemons were running.
pub async fn stop(home: &Home) -> Result<usize> {
    // systemd would start it again at once, with the token or the database that its owner is about to replace.
    if Daemon::Coordinator.pid(home).ok().flatten().is_some_and(is_the_packaged_unit) {
        return Err(Failure::usage("systemd runs this coordinator").advise("use `systemctl stop berth-server`"));
    }
    let _starting = home.start_lock().await?;
    home.set_stopped(true);
    // The coordinator goes first, or it would record every run as unreachable.
    Ok(usize::from(Daemon::Coordinator.stop(home).await?) + usize::from(Daemon::Shim.stop(home).await?))
}
