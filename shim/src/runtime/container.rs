//! A job as a Docker container, with the runner as its first process.
//!
//! Until the runner has been handed the job, the container can do nothing. So each failure before
//! that point is safe to retry or to report, whatever state it leaves the container in.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use berth_protocol::{
    attempt::{Assignment, Outcome, Reason},
    host,
    id::AttemptId,
    pause,
    runner::{Exit, JobUser, Launch, MOUNT_POINT, OUTPUTS_NAME, RUNNER_NAME, SOCKET_NAME},
    secret::{self, Secret},
    spec::{Network, RegistryAuth, RunSpec},
    time::Timestamp,
};
use bollard::{
    Docker,
    errors::Error,
    models::{ContainerCreateBody, ImageConfig, Mount},
    query_parameters::{CreateContainerOptions, RemoveVolumeOptions},
};
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use tokio::{net::UnixStream, task::JoinHandle, time::sleep};

use super::{
    Runtime, Start,
    container_config::{self, INFINIBAND, Site, starts_as_root},
    docker::{Engine, describe, status},
    image::{self, Images, PullState},
    start_failed, volumes,
};
use crate::{attempt, blocking, folder::Bell, handover, inventory, launch, meters::Source, outcome::Remains};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
/// How often a start is made afresh after a clash of names, or the loss of the network or the container.
const MAX_RETRIES: u32 = 10;
/// How long Docker's account is waited for when the runner's is whole.
const SECOND_OPINION_LIMIT: Duration = Duration::from_secs(10);

pub struct Container {
    engine: Arc<Engine>,
    images: Arc<Images>,
    name: String,
    volumes: Vec<String>,
    /// Docker answers the start some time after the runner has connected.
    starting: tokio::sync::Mutex<Option<JoinHandle<Result<(), Error>>>>,
}

enum Setback {
    /// Worth another try from the top.
    Passing(Error),
    NoRoom(io::Error),
    Final(Outcome),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match status(&error) {
            // A name that an earlier shim took, a network that was pruned, or no answer.
            Some(404 | 409) | None => Self::Passing(error),
            Some(_) => Self::Final(refused(&error)),
        }
    }
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull => Self::NoRoom(error),
            // The runner's socket. A rank can wait long for its gang, and Docker may restart meanwhile.
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Self::killed_early(),
            _ => Self::Final(start_failed(format!("cannot set its container up: {error}"))),
        }
    }
}

impl Setback {
    fn killed_early() -> Self {
        Self::Passing(io::Error::other("its container was killed before the job began").into())
    }
}

pub fn name_of(attempt: AttemptId) -> String {
    format!("berth-{attempt}")
}

fn refused(error: &Error) -> Outcome {
    let cause = describe(error);
    let remedy = if cause.contains("could not select device driver") {
        "; install NVIDIA's container toolkit on the host"
    } else if cause.contains("runtime") && cause.contains("habana") {
        "; install Habana's container runtime on the host"
    } else {
        ""
    };
    start_failed(format!("Docker could not start it: {cause}{remedy}"))
}

impl Container {
    pub fn new(engine: Arc<Engine>, images: Arc<Images>, attempt: AttemptId, volumes: Vec<String>) -> Self {
        Self { engine, images, volumes, name: name_of(attempt), starting: Default::default() }
    }

    /// Waits for a Docker that does not answer, for as long as the run is not stopped.
    async fn start_with_retries(&self, start: &Start<'_>, launch: &Launch) -> Result<Bell, Outcome> {
        let (buckets, mut retries) = (fetch_buckets(start, launch).await?, 0);
        loop {
            let error = match self.try_start(start, launch.clone(), &buckets).await {
                Ok(bell) => return Ok(bell),
                Err(Setback::NoRoom(error)) => {
                    start.await_room(&error).await?;
                    let _ = self.engine.remove(&self.name, true).await;
                    continue;
                }
                Err(Setback::Final(outcome)) => return Err(outcome),
                Err(Setback::Passing(error)) => error,
            };
            if start.orders.borrow().stop {
                return Err(attempt::stopped_early());
            } else if status(&error).is_none() && !matches!(self.engine.probe(true).await, host::Docker::Ready { .. }) {
                start.show(format!("waiting for Docker: {}", describe(&error)));
                sleep(SLOWEST_RETRY).await;
            } else if retries < MAX_RETRIES {
                sleep(RETRY_PAUSE * retries).await;
                retries += 1;
            } else {
                return Err(refused(&error));
            }
            self.engine.forget_network().await;
            let _ = self.engine.remove(&self.name, true).await;
        }
    }

    async fn try_start(&self, start: &Start<'_>, mut launch: Launch, buckets: &[Mount]) -> Result<Bell, Setback> {
        let (client, spec, mount) = (self.engine.client()?, &start.assignment.spec, start.folder.mount());
        let (runner, folder) = (start.shim.state.runner.clone(), mount.clone());
        let (paths, named, store) =
            (spec.volumes.clone(), start.assignment.volumes.clone(), start.shim.state.volumes.clone());
        if !self.volumes.is_empty() {
            start.show("getting its volumes ready".into());
        }
        let volumes =
            blocking(move || fill_mount(&folder, &runner).map(|()| volumes::prepare(&paths, &named, &store))).await?;
        launch::add_hostfile(&mut launch, start.assignment, &mount, MOUNT_POINT.as_ref())?;
        let passage = start.shim.gpus.passage(&start.assignment.allocation.gpus);
        let site = Site {
            cdi_devices: if passage.nvidia.is_empty() { Vec::new() } else { self.engine.cdi_devices().await },
            passage,
            shim: self.engine.shim,
            attempt: start.folder.id,
            mount: mount.to_string_lossy().into_owned(),
            outputs: start.folder.outputs().to_string_lossy().into_owned(),
            volumes: [&volumes.map_err(|cause| Setback::Final(start_failed(cause)))?[..], buckets].concat(),
            network: match spec.network {
                Network::Bridge => self.engine.network().await?,
                Network::Host => "host".into(),
                Network::None => "none".into(),
            },
            real_cpus: inventory::real_cpus(),
            has_infiniband: Path::new(INFINIBAND).exists(),
            lifts_memlock: self.engine.lifts_memlock.load(Ordering::Relaxed),
            memory_mib: start.shim.board.inventory().memory_mib,
        };
        let image = spec.image.as_deref().unwrap_or_default();
        self.create(&client, image, container_config::build(start.assignment, &site), start).await?;
        pause::point("created");

        launch::set_outputs(&mut launch, format!("{MOUNT_POINT}/{OUTPUTS_NAME}"));
        launch.oom_counters = launch::OOM_COUNTERS.map(Into::into).into();
        if launch.argv.is_empty() && !launch.stays || starts_as_root(spec) {
            follow_image(&mut launch, spec, &site, client.inspect_image(image).await?.config.unwrap_or_default());
        }
        if launch.argv.is_empty() && !launch.stays {
            return Err(Setback::Final(start_failed(format!(
                "the image {image} has no entrypoint; give the run a command"
            ))));
        }
        let runner = self.meet_runner(client, mount.join(SOCKET_NAME)).await?;
        let launch = start.clearance(launch).await.map_err(Setback::Final)?;
        Ok(handover::send(runner, &launch, start.folder).await?)
    }

    /// Asks for no pull unless the image is missing, so a local image needs no registry.
    async fn create(
        &self,
        client: &Docker,
        image: &str,
        body: ContainerCreateBody,
        start: &Start<'_>,
    ) -> Result<(), Setback> {
        let options = || Some(CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() });
        self.images.cache.note_use(&image::with_tag(image)).await;
        match client.create_container(options(), body.clone()).await {
            Err(error) if status(&error) == Some(404) => {}
            created => return Ok(created.map(drop)?),
        }
        let failed =
            |message| Setback::Final(Outcome::without_exit(Reason::ImagePullFailed, message, Timestamp::now()));
        let pull = self.images.pull(image, credentials(start.assignment).map_err(failed)?);
        let mut state = pull.state.clone();
        loop {
            match state.borrow_and_update().clone() {
                PullState::Going(detail) => start.show(detail),
                PullState::Ended(pulled) => break pulled.map_err(failed)?,
            }
            // Only a pull is cut short by a stop: a creation that was abandoned could still leave a container.
            tokio::select! {
                changed = state.changed() => changed.map_err(io::Error::other)?,
                () = start.stop_ordered() => return Err(Setback::Final(attempt::stopped_early())),
            }
        }
        Ok(client.create_container(options(), body).await.map(drop)?)
    }

    /// The socket is made only now, so that no earlier container of this name can have reached it.
    async fn meet_runner(&self, client: Docker, socket: PathBuf) -> Result<UnixStream, Setback> {
        let listener = berth_link::local::listen(&socket)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        let name = self.name.clone();
        let mut starting = tokio::spawn(async move { client.start_container(&name, None).await });
        let started = tokio::select! {
            accepted = listener.accept() => {
                *self.starting.lock().await = Some(starting);
                return Ok(accepted?.0);
            }
            started = &mut starting => started.map_err(io::Error::other)?,
        };
        match started {
            // Only trying tells whether Docker may lift a limit, which a rootless or a nested one may not.
            Err(error) if describe(&error).contains("rlimit") => {
                self.engine.lifts_memlock.store(false, Ordering::Relaxed);
                return Err(Setback::Passing(error));
            }
            started => started?,
        }
        tokio::select! {
            accepted = listener.accept() => Ok(accepted?.0),
            ended = sleep(RETRY_PAUSE).then(|()| self.inspect_end()) => {
                let remains = ended?;
                if remains.was_killed() && !remains.out_of_memory {
                    return Err(Setback::killed_early());
                }
                let code = remains.exit_code.map(|code| format!(" with code {code}")).unwrap_or_default();
                let advice = "check that Docker runs on this host and may run programs from the shim's state folder";
                Err(Setback::Final(start_failed(format!("its container ended{code} before the job began; {advice}"))))
            }
        }
    }

    async fn finish_starting(&self) {
        if let Some(starting) = self.starting.lock().await.take() {
            let _ = starting.await;
        }
    }

    /// Waits until the container is not running.
    async fn inspect_end(&self) -> Result<Remains, Error> {
        let client = self.engine.client()?;
        loop {
            // bollard makes an error of any code but 0, so the answer is taken from the inspection.
            let _ = client.wait_container(&self.name, None).next().await;
            let state = match client.inspect_container(&self.name, None).await {
                Err(error) if status(&error) == Some(404) => {
                    return Ok(Remains { container_vanished: true, ..Remains::default() });
                }
                inspected => inspected?.state.unwrap_or_default(),
            };
            if state.running != Some(true) {
                let exit_code = state.exit_code.and_then(|code| code.try_into().ok());
                return Ok(Remains {
                    exit_code,
                    out_of_memory: state.oom_killed == Some(true),
                    container_vanished: false,
                });
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn until_it_works<T, F: Future<Output = Result<T, Error>>>(&self, what: &str, request: impl Fn() -> F) -> T {
        let mut pause = RETRY_PAUSE;
        loop {
            match request().await {
                Ok(answer) => return answer,
                Err(error) if pause == RETRY_PAUSE => {
                    tracing::warn!("cannot yet {what} {}: {}", self.name, describe(&error))
                }
                Err(_) => {}
            }
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        }
    }
}

async fn fetch_buckets(start: &Start<'_>, launch: &Launch) -> Result<Vec<Mount>, Outcome> {
    let mut mounts = Vec::new();
    for (number, bucket) in start.assignment.spec.buckets.iter().enumerate() {
        start.show(format!("getting {}", bucket.url));
        let fetch =
            start.shim.runtimes.buckets.fetch(start.folder.id, number, bucket, &launch.env, start.folder.path());
        let path = tokio::select! {
            fetched = fetch => fetched.map_err(|cause| start_failed(format!("cannot get {}: {cause}", bucket.url)))?,
            () = start.stop_ordered() => return Err(attempt::stopped_early()),
        };
        mounts.push(container_config::bind(&path.to_string_lossy(), &bucket.target(), false));
    }
    Ok(mounts)
}

fn credentials(assignment: &Assignment) -> Result<Option<RegistryAuth>, String> {
    let reveal = |text| {
        secret::reveal(text, &assignment.secrets).map_err(|name| format!("the registry's secret {name} is not set"))
    };
    let Some(auth) = &assignment.registry_auth else { return Ok(None) };
    Ok(Some(RegistryAuth { username: reveal(&auth.username)?, password: Secret(reveal(&auth.password.0)?) }))
}

/// As in `docker run`, the run's arguments replace the image's `CMD` and follow its `ENTRYPOINT`.
fn follow_image(launch: &mut Launch, spec: &RunSpec, site: &Site, image: ImageConfig) {
    if launch.argv.is_empty() && !launch.stays {
        let arguments = if spec.args.is_empty() { image.cmd.unwrap_or_default() } else { spec.args.clone() };
        launch.argv = [image.entrypoint.unwrap_or_default(), arguments].concat();
    }
    let sets_home = !image.env.iter().flatten().any(|variable| variable.starts_with("HOME="));
    let user = spec.user.clone().or(image.user).filter(|user| starts_as_root(spec) && !user.is_empty());
    launch.user = user.map(|spec| JobUser { spec, sets_home, more_groups: site.passage.groups.clone() });
}

fn fill_mount(mount: &Path, runner: &Path) -> io::Result<()> {
    fs::create_dir_all(mount.join(OUTPUTS_NAME))?;
    fs::set_permissions(mount, Permissions::from_mode(0o755))?;
    let link = mount.join(RUNNER_NAME);
    if link.exists() || fs::hard_link(runner, &link).is_ok() {
        return Ok(());
    }
    // The next try must not take half a program for the whole.
    fs::copy(runner, &link).map(drop).inspect_err(|_| drop(fs::remove_file(&link)))
}

impl Runtime for Container {
    fn start<'a>(&'a self, start: Start<'a>, launch: Launch) -> BoxFuture<'a, Result<Bell, Outcome>> {
        async move { self.start_with_retries(&start, &launch).await }.boxed()
    }

    fn locate(&self) -> BoxFuture<'_, Option<Source>> {
        async {
            let state = self.engine.client().ok()?.inspect_container(&self.name, None).await.ok()?.state?;
            Some(Source::of_container(state.pid?.try_into().ok().filter(|pid| *pid > 0)?))
        }
        .boxed()
    }

    fn kill(&self) -> BoxFuture<'_, ()> {
        async { drop(async { self.engine.client()?.kill_container(&self.name, None).await }.await) }.boxed()
    }

    fn await_end<'a>(&'a self, exit: Option<&'a Exit>, _: bool) -> BoxFuture<'a, Remains> {
        async move {
            let inspected = || self.finish_starting().then(|()| self.inspect_end());
            match exit.filter(|exit| exit.all_gone) {
                // Docker has nothing to add to a success, and takes long to notice it.
                Some(Exit { code: 0, .. }) => Remains::default(),
                Some(_) => tokio::time::timeout(SECOND_OPINION_LIMIT, inspected())
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .unwrap_or_default(),
                None => self.until_it_works("inspect", inspected).await,
            }
        }
        .boxed()
    }

    fn clean_up(&self) -> BoxFuture<'_, ()> {
        async {
            self.finish_starting().await;
            self.until_it_works("remove", || self.engine.remove(&self.name, true)).await;
            // This drops only Docker's note of how to mount it, and is refused while another job has it.
            for volume in &self.volumes {
                let _ = async { self.engine.client()?.remove_volume(volume, None::<RemoveVolumeOptions>).await }.await;
            }
            self.images.make_room(false).await;
        }
        .boxed()
    }
}
