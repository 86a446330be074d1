//! A job as a plain process of the host, under the shim's own user or an account for jobs.

use std::{
    fs, io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use berth_protocol::{
    attempt::Outcome,
    id::AttemptId,
    runner::{Exit, Launch},
    spec::RunSpec,
};
use berth_runner::processes::{self, Process};
use futures_util::{FutureExt, future::BoxFuture};
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, User, geteuid},
};
use tokio::{process::Child, sync::Mutex};

use super::{Runtime, Start, cgroup, start_failed};
use crate::{
    blocking,
    folder::{Bell, Folder},
    handover,
    journal::{Place, ProcessId},
    launch::{self, ATTEMPT_VARIABLE},
    meters::Source,
    outcome::Remains,
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct HostProcess {
    folder: Arc<Folder>,
    /// Only the shim that started the runner can wait for it.
    child: Mutex<Option<Child>>,
}

impl HostProcess {
    pub fn new(folder: Arc<Folder>) -> Self {
        Self { folder, child: Mutex::new(None) }
    }

    fn place(&self) -> (Option<ProcessId>, Vec<String>) {
        match self.folder.entry().place {
            Place::Host { runner, cgroups } => (runner, cgroups),
            Place::Container { .. } => Default::default(),
        }
    }

    async fn spawn(&self, start: &Start<'_>, mut launch: Launch) -> io::Result<Bell> {
        let (host_jobs, spec, cgroups) = (&start.shim.runtimes.host_jobs, &start.assignment.spec, self.place().1);
        if !host_jobs.are_allowed {
            return Err(io::Error::other("this host does not allow host jobs"));
        }
        if let Some(folder) = callers_folder(spec).map(String::from) {
            let missing =
                |error| io::Error::other(format!("it was submitted from {folder}, and on this host: {error}"));
            blocking({
                let folder = folder.clone();
                || fs::metadata(folder)
            })
            .await
            .map_err(missing)?;
        }
        let (mut command, to_join) =
            host_jobs.prepare(start.folder, &start.shim.state.runner, &cgroups, &spec.resources)?;
        launch::add_hostfile(&mut launch, start.assignment, start.folder.path(), start.folder.path())?;
        let launch = if host_jobs.is_inside {
            crate::inside::adapt(launch, start.assignment, start.folder)
        } else {
            let account = host_jobs.account.clone();
            let user = blocking(|| account.or_else(|| User::from_uid(geteuid()).ok().flatten())).await;
            Launch { cgroups: to_join, ..adapt(launch, start, &cgroups, user) }
        };
        let (ours, theirs) = UnixStream::pair()?;
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        // It holds the runner's end of the socket, which must close if the runner does not come up.
        drop(command);
        let process = child.id().and_then(|pid| Process::read(pid.cast_signed()));
        let runner = process.map(|process| ProcessId { pid: process.pid, start_time: process.start_time });
        *self.child.lock().await = Some(child);
        self.folder.amend(|entry| entry.place = Place::Host { runner, cgroups })?;
        berth_protocol::pause::point("created");
        ours.set_nonblocking(true)?;
        handover::send(ours.try_into()?, &launch, start.folder).await
    }
}

/// A job whose runner was killed would go on using its GPUs.
pub async fn kill_survivors(attempt: AttemptId, session: Option<i32>, cgroups: &[String]) {
    let mut pause = Duration::from_millis(10);
    loop {
        let (cgroups, mark) = (cgroups.to_vec(), format!("{ATTEMPT_VARIABLE}={attempt}"));
        let survivors = blocking(move || survivors(session, &cgroups, &mark)).await;
        if survivors.is_empty() {
            return;
        }
        for pid in survivors {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        tokio::time::sleep(pause).await;
        pause = Duration::from_secs(5).min(pause * 2);
    }
}

/// Uploads must never land on the files that they were made from.
fn callers_folder(spec: &RunSpec) -> Option<&str> {
    spec.caller.as_ref().filter(|_| spec.uploads.is_empty()).map(|caller| caller.folder.as_str())
}

/// The job gets nothing of the shim's own environment.
fn adapt(mut launch: Launch, start: &Start, cgroups: &[String], user: Option<User>) -> Launch {
    let caller = start.assignment.spec.caller.as_ref();
    let home = user.as_ref().map_or("/".into(), |user| user.dir.to_string_lossy().into_owned());
    let path = caller.and_then(|caller| caller.path.clone()).unwrap_or_else(|| DEFAULT_PATH.into());
    let mut defaults = vec![("PATH".into(), path), ("HOME".into(), home)];
    defaults.extend(user.iter().flat_map(|user| ["USER", "LOGNAME"].map(|name| (name.into(), user.name.clone()))));
    // Open MPI warns of an account's shell that it does not know, unless it has this.
    defaults.extend(user.filter(|user| user.shell.ends_with("nologin")).map(|_| ("SHELL".into(), "/bin/sh".into())));
    launch.env.splice(..0, defaults);
    launch::set_outputs(&mut launch, start.folder.outputs().to_string_lossy().into_owned());
    launch.env.push(("CUDA_VISIBLE_DEVICES".into(), String::new()));
    launch.env.extend(start.shim.gpus.passage(&start.assignment.allocation.gpus).host_env);
    let fresh = || start.folder.workspace().to_string_lossy().into_owned();
    launch.folders.insert(0, callers_folder(&start.assignment.spec).map_or_else(fresh, Into::into));
    launch.peers.iter_mut().for_each(|peers| peers.folder = start.folder.ssh().to_string_lossy().into_owned());
    launch.oom_counters = cgroup::files(cgroups, &["memory.events", "memory.oom_control"]);
    launch
}

fn survivors(session: Option<i32>, cgroups: &[String], mark: &str) -> Vec<i32> {
    let is_marked = |pid: i32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|variable| variable == mark.as_bytes())
    };
    let (mut table, members) = (processes::all(), cgroup::members(cgroups));
    table.retain(|process| !process.defunct && process.pid != std::process::id().cast_signed());
    let is_ours = |process: &&Process| {
        Some(process.session) == session || members.contains(&process.pid) || is_marked(process.pid)
    };
    let mut found: Vec<i32> = table.iter().filter(is_ours).map(|process| process.pid).collect();
    found.extend(processes::descendants(&table, &found).iter().map(|process| process.pid));
    found
}

impl Runtime for HostProcess {
    fn start<'a>(&'a self, start: Start<'a>, launch: Launch) -> BoxFuture<'a, Result<Bell, Outcome>> {
        async move {
            loop {
                match self.spawn(&start, start.clearance(launch.clone()).await?).await {
                    Err(error) if error.kind() == io::ErrorKind::StorageFull => start.await_room(&error).await?,
                    spawned => return spawned.map_err(|error| start_failed(format!("cannot start the job: {error}"))),
                }
            }
        }
        .boxed()
    }

    fn locate(&self) -> BoxFuture<'_, Option<Source>> {
        let (runner, cgroups) = self.place();
        async move { Some(Source { runner: runner?.pid, cgroups: cgroups.into_iter().map(Into::into).collect() }) }
            .boxed()
    }

    fn kill(&self) -> BoxFuture<'_, ()> {
        let is_alive =
            |runner: &ProcessId| Process::read(runner.pid).is_some_and(|now| now.start_time == runner.start_time);
        if let Some(runner) = self.place().0.filter(is_alive) {
            let _ = kill(Pid::from_raw(runner.pid), Signal::SIGKILL);
        }
        async {}.boxed()
    }

    fn await_end<'a>(&'a self, exit: Option<&'a Exit>, was_watched: bool) -> BoxFuture<'a, Remains> {
        async move {
            if exit.is_some_and(|exit| exit.all_gone) {
                return Remains::default();
            }
            let (runner, cgroups) = self.place();
            // Some time after a session has emptied, its number can be a stranger's.
            kill_survivors(self.folder.id, runner.filter(|_| was_watched).map(|runner| runner.pid), &cgroups).await;
            let Some(mut child) = self.child.lock().await.take() else { return Remains::default() };
            Remains { exit_code: child.wait().await.ok().and_then(|status| status.code()), ..Remains::default() }
        }
        .boxed()
    }

    fn clean_up(&self) -> BoxFuture<'_, ()> {
        async {
            if let Some(mut child) = self.child.lock().await.take() {
                let _ = child.wait().await;
            }
            cgroup::remove(&self.place().1);
        }
        .boxed()
    }
}
