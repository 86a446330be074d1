//! This process as the home's coordinator, in the background or in the foreground.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use berth_protocol::daemon::{self, Lock};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use super::{Daemon, Home};
use crate::{
    failure::{Failure, Result},
    terminal,
};

/// Below the range from which the kernel gives ports to outgoing connections, which could
/// otherwise take this one while the coordinator is down.
const FREE_PORTS: std::ops::Range<u16> = 20_000..32_000;
const ORPHAN_CHECK: Duration = Duration::from_secs(5);

pub async fn serve(home: &Home, address: Option<IpAddr>, port: Option<u16>, background: bool) -> Result<()> {
    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false).init();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // In the background, the command that started us holds it.
    let starting = if background { None } else { Some(home.start_lock().await?) };
    let started = start(home, address, port, background).await;
    if background {
        daemon::report_start(&started.as_ref().map_or_else(ToString::to_string, |_| daemon::READY.into()));
    }
    let (lock, broken) = started?;
    if let Some(_starting) = starting {
        home.set_stopped(false);
        super::ensure_shim(home, true).await.unwrap_or_else(terminal::warn);
        let (url, token) = (home.client()?.url, home.path.join("token"));
        terminal::say(format_args!(
            "listening on {url}, with the token in {}; Ctrl-C leaves jobs running",
            token.display()
        ));
    }
    let orphaned = async {
        while !lock.is_orphaned() {
            tokio::time::sleep(ORPHAN_CHECK).await;
        }
    };
    tokio::select! {
        error = broken => return Err(Failure::own(format!("{error:#}"))),
        () = orphaned => return Err(Failure::own(format!("{} has been deleted", home.path.display()))),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if !background {
        home.set_stopped(true);
        Daemon::Shim.stop(home).await?;
    }
    // The lock goes with the process, so that no successor starts while a task of ours still writes.
    std::mem::forget(lock);
    Ok(())
}

async fn start(
    home: &Home,
    address: Option<IpAddr>,
    port: Option<u16>,
    background: bool,
) -> Result<(Lock, impl Future<Output = anyhow::Error> + use<>)> {
    let (state, settings) = (Daemon::Coordinator.state(home), home.settings()?);
    let lock = Lock::take(&state, background).map_err(|error| Home::unusable(&state, &error))?;
    let lock = lock.ok_or_else(|| {
        Failure::own(format!("a coordinator is running for {} already", home.path.display()))
            .advise("`berth server status` describes it, and `berth server stop` ends it")
    })?;
    // Each attached command and each log takes descriptors.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let api = listen(home, "api", address.unwrap_or(settings.address), port.or(settings.port))?;
    let joins = listen(home, "join", settings.join_address, settings.join_port)?;
    let own_url = match joins.local_addr()? {
        any if any.ip().is_unspecified() => {
            format!("https://{}:{}", nix::unistd::gethostname().unwrap_or_default().display(), any.port())
        }
        address => format!("https://{address}"),
    };
    if settings.database.is_some() && settings.join_url.is_none() {
        terminal::warn(
            "hosts are told to dial only the leader; where there are several coordinators, list them all in `join_url`",
        );
    }
    let config = berth_server::Config {
        places: home.places(&settings)?,
        token_file: home.keep_token()?,
        advertise: settings.advertise,
        otlp: settings.otlp,
        images: berth_server::DefaultImages {
            python: settings.default_image,
            nvcc: settings.default_nvcc_image,
            docker: settings.default_docker_image,
        },
        registries: settings.registries,
        retention: settings.retention,
        limits: settings.limits,
        admission: settings.admission,
        oidc: settings.oidc,
        log_limit: settings.log_limit,
        backends: settings.backends,
        public_url: settings.public_url,
        home: home.path.clone(),
        binaries: settings.binaries.map(|folder| home.path.join(folder)),
        patience: settings.patience,
        join_url: settings.join_url.unwrap_or(own_url),
        certificate: settings
            .tls
            .map(|(chain, key)| berth_server::Certificate { chain: home.path.join(chain), key: home.path.join(key) }),
    };
    Ok((
        lock,
        berth_server::start(config, api, joins)
            .await
            .map_err(|error| Failure::own(format!("{error}: {}", error.root_cause())))?,
    ))
}

/// A port that was chosen is never swapped for another, since scripts may have its URL.
fn listen(home: &Home, name: &str, address: IpAddr, chosen: Option<u16>) -> Result<TcpListener> {
    let chosen = chosen.or(home.address(name).map(|last| last.port()));
    let mut tries = 0;
    loop {
        let port = chosen.unwrap_or_else(|| fastrand::u16(FREE_PORTS));
        let cause = match berth_link::listen((address, port).into()) {
            Ok(listener) => return home.keep_address(name, SocketAddr::new(address, port)).map(|()| listener),
            Err(_) if chosen.is_none() && tries < 100 => None,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Some("it is in use by another program".into()),
            Err(error) => Some(error.to_string()),
        };
        if let Some(cause) = cause {
            let key = if name == "api" { "port" } else { "join_port" };
            let hint = format!("free it, or set another `{key}` in {}", home.settings_path().display());
            return Err(Failure::own(format!("cannot listen on port {port} of {address}: {cause}")).hint(hint));
        }
        tries += 1;
    }
}
