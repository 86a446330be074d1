//! The coordinator: the store, the HTTP API, the links to hosts, and stored logs.
//!
//! One task, the [`engine`], owns the core and the store's writing connection. Each HTTP connection,
//! link and log stream has a task of its own; those that only read go straight to the store or to
//! the log files. There is no orderly shutdown, since all that was acknowledged is on disk.

mod api;
pub mod backup;
mod blobs;
mod bucket;
mod defaults;
mod engine;
mod exposition;
mod feed;
mod history;
mod http;
mod identity;
mod keepsakes;
mod keyring;
mod links;
mod logs;
mod notify;
mod oidc;
mod otlp;
mod outbound;
mod outputs;
mod postmortem;
mod programs;
mod renting;
mod samples;
mod serving;
mod store;
mod succession;
mod throttle;
mod topics;
mod tunnels;
mod upkeep;
mod vault;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::Context;
use berth_core::Settings;
use berth_protocol::{
    daemon,
    join::Trust,
    serving::Standing,
    settings::{Admission, Backend, Limits, Oidc, Otlp, Patience, Retention},
    spec::RegistryAuth,
};
use berth_proxy::Proxy;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub use crate::{
    backup::Places,
    bucket::Bucket,
    defaults::DefaultImages,
    identity::Certificate,
    programs::{Program, Programs},
    renting::boot::SHIM_UNIT,
    store::sql::Database,
};
use crate::{
    blobs::Blobs,
    engine::Engine,
    logs::Logs,
    outputs::Outputs,
    store::{Store, Writer},
    succession::{Candidate, Term},
    tunnels::Tunnels,
    vault::Vault,
};

/// The name of the socket for this machine's shim, in the state folder.
pub const LINK_SOCKET: &str = "link.sock";

const MAX_UNFINISHED_RUNS: usize = 100_000;

const MAX_WORKERS: usize = 4;

#[derive(Clone)]
pub struct Config {
    /// The caller holds the lock of its state folder.
    pub places: Places,
    /// Has the admin's token. Where several coordinators share a store, it is given the one that they all have.
    pub token_file: PathBuf,
    /// The name by which the other coordinators reach this one.
    pub advertise: Option<String>,
    pub otlp: Option<Otlp>,
    pub images: DefaultImages,
    /// Credentials for runs that have none of their own, by registry.
    pub registries: BTreeMap<String, RegistryAuth>,
    pub retention: Retention,
    pub limits: Limits,
    pub admission: Admission,
    pub oidc: Option<Oidc>,
    pub log_limit: u64,
    /// What hosts are told to dial.
    pub join_url: String,
    pub certificate: Option<Certificate>,
    pub backends: Vec<Backend>,
    /// What rented machines are told to dial. With none, the coordinator reaches them by SSH.
    pub public_url: Option<String>,
    /// The folder of `server.yml`.
    pub home: PathBuf,
    /// Has the programs for rented machines. By default it is the coordinator's own folder.
    pub binaries: Option<PathBuf>,
    pub patience: Patience,
}

/// What requests and links share.
struct Server {
    engine: Engine,
    store: Store,
    logs: Logs,
    samples: samples::Samples,
    history: history::History,
    tickets: api::Tickets,
    retention: Retention,
    throttle: throttle::Throttle,
    admission: Admission,
    oidc: Option<Oidc>,
    images: DefaultImages,
    vault: Arc<Vault>,
    blobs: Blobs,
    outputs: Outputs,
    tls: TlsAcceptor,
    trust: Trust,
    join_url: String,
    tunnels: Tunnels,
    proxy: Proxy,
    hosts: serving::Hosts,
    renter: renting::Renter,
}

/// By a backend's `type`.
pub fn has_provider(kind: &str) -> bool {
    berth_providers::KINDS.iter().any(|(name, _)| *name == kind)
}

pub fn runtime() -> tokio::runtime::Builder {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS));
    builder
}

/// Returns once it is ready, with a future that ends only if the coordinator breaks.
pub async fn start(
    config: Config,
    api: TcpListener,
    joins: TcpListener,
) -> anyhow::Result<LocalBoxFuture<'static, anyhow::Error>> {
    let listeners = [api.into_std()?, joins.into_std()?];
    if let Some(bucket) = config.places.bucket.clone() {
        let state = config.places.state.clone();
        if state.join("logs").exists() {
            tracing::warn!(
                "the logs in {} are from before `storage` was set; a backup and a restore move them there",
                state.display()
            );
        }
        blocking(move || bucket.check_once(&state.join("cache"))).await.context("cannot use `storage`")?;
    }
    if !config.places.database.is_shared() {
        return Ok(lead(config, listeners, None).await?.boxed_local());
    }
    // A standby must not find out only when it is to lead.
    renting::Renter::open(&config)?;
    let unusable = format!("cannot use {}", config.places.database.describe());
    Ok(Candidate::new(config, listeners).await.context(unusable)?.run().boxed_local())
}

async fn lead(
    config: Config,
    [api, joins]: [std::net::TcpListener; 2],
    term: Option<Term>,
) -> anyhow::Result<impl Future<Output = anyhow::Error>> {
    let (api, joins) = (TcpListener::from_std(api)?, TcpListener::from_std(joins)?);
    let renter = renting::Renter::open(&config)?;
    let Places { state, database, secrets_key, bucket } = config.places.clone();
    let (unusable, epoch) = (|| format!("cannot use {}", database.describe()), term.as_ref().map(|term| term.epoch));
    let mut writer = Writer::open(&database, epoch, store::schema::MIGRATIONS, &state.join("backups"))
        .await
        .with_context(unusable)?;
    let vault = Arc::new(Vault::open(secrets_key, &mut writer, config.registries.clone()).await?);
    let kept = keepsakes::fetch(&config, &vault.keyring(), &writer.connection().keepsakes().await?)?;
    let (tls, trust) = identity::load(&state, config.certificate.clone())?;
    for copy in keepsakes::copies(&config, &vault.keyring(), &kept) {
        writer.apply(&copy, None).await.with_context(unusable)?;
    }
    let token = std::fs::read_to_string(&config.token_file)
        .with_context(|| format!("cannot read {}", config.token_file.display()))?;
    let settings = Settings {
        log_limit: config.log_limit,
        max_unfinished_runs: MAX_UNFINISHED_RUNS,
        keep_unsent: config.patience.unsent,
    };
    let (engine, engine_task) =
        engine::start(writer, settings, vault.clone(), api::hash_token(token.trim()), renter.backends(), term)
            .await
            .with_context(unusable)?;

    let store = Store::new(database);
    let socket = state.join(LINK_SOCKET);
    let hosts = berth_link::local::listen(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    // Apart, so that what was stored before `storage` was set is never evicted.
    let files = if bucket.is_some() { state.join("cache") } else { state.clone() };
    let logs = Logs::new(files.join("logs"), config.log_limit, bucket.clone());
    let (blobs, outputs) = (
        Blobs::new(files.join("uploads"), bucket.clone()),
        Outputs::new(files.join("outputs"), config.retention.outputs, bucket),
    );

    let (images, join_url, tunnels) = (config.images, config.join_url, Tunnels::new(state.join("ssh")));
    let people = engine.watch_people();
    let judge = move |hash: &str, project: &str| {
        let people = people.borrow();
        let (user, token) = people.holder(hash)?;
        Some(Standing::of(token.expires_at, people.sees(&user.name, project)))
    };
    let server = Arc::new_cyclic(|itself| Server {
        proxy: Proxy::new(Arc::new(serving::OverLinks(itself.clone())), judge),
        hosts: Default::default(),
        renter,
        engine,
        store,
        logs,
        samples: samples::Samples::new(state.join("metrics")),
        history: history::History::open(state.join("metrics/use.v1.json")),
        tickets: Default::default(),
        retention: config.retention,
        throttle: throttle::Throttle::new(config.limits),
        admission: config.admission,
        oidc: config.oidc,
        images,
        vault,
        blobs,
        outputs,
        tls,
        trust,
        join_url,
        tunnels,
    });
    serving::publish(&server).await;
    tokio::spawn(serving::keep_publishing(server.clone()));
    tokio::spawn(upkeep::run(server.clone()));
    tokio::spawn(history::keep(server.clone()));
    config.otlp.map(|collector| tokio::spawn(otlp::run(server.clone(), collector)));
    tokio::spawn(notify::run(server.clone()));
    tokio::spawn(links::accept_local(server.clone(), hosts));
    tokio::spawn(links::accept_remote(server.clone(), joins));
    Tunnels::follow(&server, None).await;
    renting::start(&server);
    let front = http::Front::new(server.clone(), &state);
    let tls = berth_proxy::listen::Tls::Offered(server.tls.clone());
    let (limit, lanes) = (config.limits.connections, [tokio::runtime::Handle::current()]);
    tokio::spawn(async move { berth_proxy::listen::serve(api, tls, limit, front.into(), &lanes).await });
    tokio::spawn(reassure_systemd(server));
    Ok(async {
        let cause = engine_task.await.map_or_else(|panic| Some(panic.into()), Result::err);
        cause.unwrap_or_else(|| anyhow::anyhow!("nothing can reach it")).context("scheduling has ended")
    })
}

/// A full disk is no reason for a restart, and a scheduler that does not answer is.
async fn reassure_systemd(server: Arc<Server>) {
    let Some(every) = daemon::report_ready() else { return };
    loop {
        if server.engine.ask(|_| ()).await.is_ok() {
            daemon::report_alive();
        }
        tokio::time::sleep(every).await;
    }
}

/// For file work that may wait on the disk.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> std::io::Result<T> + Send + 'static) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// For removing what may be gone already.
fn unless_missing(error: std::io::Error) -> std::io::Result<()> {
    if error.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}
