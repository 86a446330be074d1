//! The two ways to run a job, behind one trait: a Docker container, or a plain process.

mod cgroup;
mod container;
mod container_config;
mod docker;
pub mod eraser;
mod host_jobs;
mod image;
mod image_cache;
mod process;
mod volumes;

use std::{io, path::Path, sync::Arc, time::Duration};

use berth_protocol::{
    attempt::{Assignment, Outcome, Progress, Reason},
    id::{AttemptId, ShimId},
    runner::{Exit, Launch},
    spec,
    time::{Timestamp, uptime_millis},
};
use futures_util::future::BoxFuture;
use tokio::sync::watch;

pub use self::host_jobs::HostJobFlags;
use self::{
    container::Container, docker::Engine, host_jobs::HostJobs, image::Images, image_cache::ImageCache,
    process::HostProcess,
};
use crate::{
    Shim,
    board::Orders,
    buckets::Buckets,
    folder::{Bell, Folder},
    journal::Place,
    meters::Source,
    outcome::Remains,
};

pub struct Start<'a> {
    pub shim: &'a Shim,
    pub folder: &'a Folder,
    pub assignment: &'a Assignment,
    pub orders: watch::Receiver<Orders>,
}

impl Start<'_> {
    fn show(&self, detail: String) {
        self.shim.board.advance(self.folder.id, Progress::Starting { detail: Some(detail) });
    }

    /// The last step before the runner gets the job: waits for the rest of its gang, and for a lease.
    async fn clearance(&self, mut launch: Launch) -> Result<Launch, Outcome> {
        if self.assignment.is_held {
            self.shim.board.advance(self.folder.id, Progress::Prepared);
        }
        let lost_after = self.assignment.spec.lost_after;
        let has_lease =
            |orders: &Orders| lost_after.is_none() || orders.lease_until(lost_after) > Some(uptime_millis());
        match self.orders.clone().wait_for(|orders| orders.stop || orders.released && has_lease(orders)).await {
            Ok(orders) if !orders.stop => launch.lease_until = orders.lease_until(lost_after),
            _ => return Err(crate::attempt::stopped_early()),
        }
        Ok(launch)
    }

    /// The run was accepted, so a disk that has filled since is waited out. Returns when it is time to try again.
    async fn await_room(&self, error: &io::Error) -> Result<(), Outcome> {
        self.show(format!("waiting until {} can be written: {error}", self.shim.state.attempts.display()));
        match tokio::time::timeout(crate::attempt::DISK_RETRY, self.stop_ordered()).await {
            Ok(()) => Err(crate::attempt::stopped_early()),
            Err(_) => Ok(()),
        }
    }

    pub async fn stop_ordered(&self) {
        let _ = self.orders.clone().wait_for(|orders| orders.stop).await;
    }
}

#[derive(clap::Args)]
pub struct ImagePolicy {
    /// Give up a try at a pull after so long with no progress
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    pull_stall_limit: u64,
    /// Remove images that this shim pulled while Docker's disk has less free [default: a tenth, and 50 GB at most]
    #[arg(long, value_name = "MIB")]
    min_free_disk_mib: Option<u64>,
}

/// One attempt in its runtime. All but `start` also work on what an earlier shim started.
pub trait Runtime: Send + Sync {
    /// Returns once a runner has the job. After an error the job has not run, and never will.
    fn start<'a>(&'a self, start: Start<'a>, launch: Launch) -> BoxFuture<'a, Result<Bell, Outcome>>;

    /// Where a running job can be measured.
    fn locate(&self) -> BoxFuture<'_, Option<Source>>;

    /// For a runner that does not end by itself.
    fn kill(&self) -> BoxFuture<'_, ()>;

    /// Called when the runner is gone. Returns once no process of the job can be left, however
    /// long that takes to learn. `was_watched` is false if the runner ended while no shim ran.
    fn await_end<'a>(&'a self, exit: Option<&'a Exit>, was_watched: bool) -> BoxFuture<'a, Remains>;

    /// Removes what the job left. Can be repeated.
    fn clean_up(&self) -> BoxFuture<'_, ()>;
}

pub struct Runtimes {
    pub docker: Arc<Engine>,
    pub images: Arc<Images>,
    pub host_jobs: HostJobs,
    pub buckets: Buckets,
}

impl Runtimes {
    pub fn new(shim: ShimId, state: &Path, policy: &ImagePolicy, host_jobs: &HostJobFlags) -> anyhow::Result<Self> {
        let host = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let docker = Engine::new(host.unwrap_or_else(|| "unix:///var/run/docker.sock".into()), shim);
        let (docker, cache) = (Arc::new(docker), ImageCache::load(state.join("images.json"), policy.min_free_disk_mib));
        let images = Arc::new(Images::new(docker.clone(), cache, Duration::from_secs(policy.pull_stall_limit)));
        Ok(Self {
            docker,
            images,
            buckets: Buckets::new(state, host_jobs.scopes),
            host_jobs: HostJobs::new(host_jobs, state)?,
        })
    }

    pub fn place_for(&self, id: AttemptId, Assignment { spec, volumes, .. }: &Assignment) -> Place {
        match spec.runtime {
            _ if self.host_jobs.is_inside => Place::Host { runner: None, cgroups: Vec::new() },
            spec::Runtime::Container => Place::Container {
                docker_host: self.docker.host.clone(),
                volumes: volumes.iter().filter_map(volumes::docker_name).collect(),
            },
            spec::Runtime::Host => {
                let cgroups =
                    if self.host_jobs.needs_cgroups(&spec.resources) { self.host_jobs.cgroups(id) } else { Vec::new() };
                Place::Host { runner: None, cgroups }
            }
        }
    }

    /// Ends whatever is left of an attempt, in either runtime, by its id alone.
    pub async fn destroy(&self, id: AttemptId) {
        let cgroups = self.host_jobs.cgroups(id);
        process::kill_survivors(id, None, &cgroups).await;
        cgroup::remove(&cgroups);
        let _ = self.docker.remove(&container::name_of(id), true).await;
        let _ = self.buckets.release(id).await;
    }

    pub fn of(&self, folder: &Arc<Folder>) -> Box<dyn Runtime> {
        match folder.entry().place {
            Place::Container { docker_host, volumes } => {
                let is_ours = docker_host == self.docker.host;
                let engine =
                    if is_ours { self.docker.clone() } else { Arc::new(Engine::new(docker_host, self.docker.shim)) };
                Box::new(Container::new(engine, self.images.clone(), folder.id, volumes))
            }
            Place::Host { .. } => Box::new(HostProcess::new(folder.clone())),
        }
    }
}

pub fn start_failed(message: impl AsRef<str>) -> Outcome {
    Outcome::without_exit(Reason::StartFailed, message, Timestamp::now())
}
