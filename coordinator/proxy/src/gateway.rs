//! The proxy as a gateway: on ports of its own, with a host name for each service.

mod acme;
mod certificates;
mod https;

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use berth_link::replica::GatewayHost;
use berth_protocol::{
    api::DEFAULT_PROJECT,
    gateway::{Certificate, GatewayReport, GatewaySpec},
    serving::{GatewayOrder, MODELS_NAME},
};
use hyper::{Request, Response, body::Incoming};
use tokio::{net::TcpListener, runtime::Handle, sync::watch, task::JoinSet};

use self::certificates::Certificates;
pub use self::certificates::check as check_certificate;
use crate::{
    Peer, Proxy, Reply, headers,
    listen::{self, Handler},
    models,
    reply::{self, Refusal},
};

const MAX_THREADS: usize = 8;
const BIND_RETRY: Duration = Duration::from_secs(2);
/// On each of its two ports.
const MAX_CONNECTIONS: u32 = 32_768;
const CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";

type Order = watch::Sender<Option<Arc<GatewayOrder>>>;

struct Gateway {
    proxy: Proxy,
    order: Order,
    certificates: Arc<Certificates>,
    lanes: Vec<Handle>,
    report: watch::Sender<Option<GatewayReport>>,
}

/// On threads of its own, so that traffic never delays the shim's jobs or its link. Each has a runtime to itself:
/// threads that share one spend much of their time waking each other.
pub fn start(host: GatewayHost) -> io::Result<()> {
    let lane = |_| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>())).map(|_| handle)
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let lanes: Vec<_> = (0..threads).map(lane).collect::<io::Result<_>>()?;
    lanes[0].clone().spawn(follow(host, lanes));
    Ok(())
}

async fn follow(GatewayHost { folder, mut duties, report, backend }: GatewayHost, lanes: Vec<Handle>) {
    let order = Order::new(None);
    let tokens = order.subscribe();
    let proxy =
        Proxy::new(backend, move |hash, project| Some(tokens.borrow().as_ref()?.tokens.get(hash)?.standing(project)));
    let gateway = Arc::new(Gateway { proxy, order, certificates: Arc::default(), report, lanes });
    let (mut tasks, mut edition) = (JoinSet::new(), None);
    loop {
        let order = duties.borrow_and_update().gateway.clone().map(Arc::new);
        gateway.proxy.follow(order.as_ref().map_or(&[], |order| &order.routes));
        gateway.order.send_replace(order.clone());
        if std::mem::replace(&mut edition, order.as_ref().map(|order| order.spec.edition())) != edition {
            tasks.shutdown().await;
            gateway.report.send_replace(None);
            order.map(|order| tasks.spawn(gateway.clone().serve(order.spec.clone(), folder.clone())));
        }
        if duties.changed().await.is_err() {
            return;
        }
    }
}

fn bind(address: Option<IpAddr>, port: u16) -> Result<TcpListener, String> {
    let on = |address: IpAddr| berth_link::listen((address, port).into());
    // On Linux the first takes IPv4 too.
    let bound: io::Result<_> =
        address.map_or_else(|| on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into())), on);
    bound.map_err(|error| {
        format!("cannot listen on port {port}: {error}; free it, or choose another with `http_port` or `https_port`")
    })
}

impl Gateway {
    async fn serve(self: Arc<Self>, spec: GatewaySpec, folder: std::path::PathBuf) {
        let report = GatewayReport { edition: spec.edition(), ..GatewayReport::default() };
        let prepare = || {
            let tls = self.certificates.begin(&spec, &folder)?;
            let secure =
                tls.map(|tls| bind(spec.listen, spec.https_port).map(|listener| (listener, tls))).transpose()?;
            Ok::<_, String>((bind(spec.listen, spec.http_port)?, secure))
        };
        let (plain, secure) = loop {
            match prepare() {
                Ok(listeners) => break listeners,
                Err(problem) => {
                    drop(self.report.send_replace(Some(GatewayReport { problems: vec![problem], ..report.clone() })))
                }
            }
            tokio::time::sleep(BIND_RETRY).await;
        };
        self.report.send_replace(Some(GatewayReport {
            is_listening: true,
            certificates: self.certificates.expiries(),
            ..report
        }));
        let serve_tls = async {
            if let Some((listener, tls)) = secure {
                listen::serve(listener, listen::Tls::Always(tls), MAX_CONNECTIONS, self.clone(), &self.lanes).await;
            }
        };
        let renew = async {
            if let Some(Certificate::Acme { directory, email, authority }) = &spec.certificate {
                acme::keep_fresh(
                    &self,
                    acme::Issuer {
                        directory,
                        email: email.as_deref(),
                        authority: authority.as_deref(),
                        folder: certificates::folder_of(&folder, directory),
                    },
                )
                .await;
            }
        };
        tokio::join!(
            listen::serve(plain, listen::Tls::Never, MAX_CONNECTIONS, self.clone(), &self.lanes),
            serve_tls,
            renew
        );
    }

    async fn route(&self, request: Request<Incoming>, peer: &Peer) -> Result<Response<Reply>, Refusal> {
        if let Some(proof) =
            request.uri().path().strip_prefix(CHALLENGE_PATH).and_then(|token| self.certificates.proof(token))
        {
            return Ok(Response::new(Reply::of(proof)));
        }
        let (order, name) =
            (self.order.borrow().clone().ok_or_else(Refusal::no_such_service)?, headers::host_name(&request));
        let label = name
            .strip_suffix(&order.spec.domain)
            .and_then(|label| label.strip_suffix('.'))
            .ok_or_else(Refusal::no_such_service)?;
        let service = self.proxy.table.find(label);
        let with_models = || {
            order
                .routes
                .iter()
                .filter(|route| route.access.model.is_some())
                .find(|route| berth_protocol::serving::label(&route.project, MODELS_NAME) == label)
        };
        let project = if service.is_some() || label == MODELS_NAME {
            DEFAULT_PROJECT
        } else {
            &with_models().ok_or_else(Refusal::no_such_service)?.project
        };
        if !peer.is_tls
            && order.spec.certificate.is_some()
            && service.as_ref().is_none_or(|service| service.setup.borrow().access.https)
        {
            let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
            return Ok(reply::redirect(&(order.spec.origin(&name, true) + target)));
        }
        match service {
            Some(service) => self.proxy.pass(service, request, peer, None).await,
            None => {
                let path = request.uri().path().trim_start_matches('/').to_owned();
                Box::pin(models::answer(&self.proxy, project, &path, request, peer, false)).await
            }
        }
    }
}

impl Handler for Gateway {
    type Body = Reply;

    async fn handle(&self, request: Request<Incoming>, peer: &Peer) -> Response<Reply> {
        self.route(request, peer).await.unwrap_or_else(Refusal::respond)
    }
}

fn names_with_tls(GatewayOrder { spec, routes, .. }: &GatewayOrder) -> BTreeSet<String> {
    let own = routes.iter().filter(|route| route.access.https).map(|route| spec.host_name(&route.project, &route.name));
    let for_models = routes
        .iter()
        .filter(|route| route.access.model.is_some())
        .map(|route| spec.host_name(&route.project, MODELS_NAME));
    own.chain(for_models).collect()
}
