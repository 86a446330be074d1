//! Shares the coordinator's port between the service proxy, the API, dstack's routes and the dashboard.

use std::{path::Path, sync::Arc};

use axum::{Router, body::Body};
use berth_protocol::settings::PUBLIC_FORGES;
use berth_proxy::{Peer, listen::Handler};
use hyper::{Request, Response, body::Incoming, service::Service};
use hyper_util::service::TowerToHyperService;

use crate::Server;

pub struct Front {
    server: Arc<Server>,
    api: TowerToHyperService<Router>,
    dstack: TowerToHyperService<Router>,
    dashboard: TowerToHyperService<Router>,
}

impl Front {
    pub fn new(server: Arc<Server>, state: &Path) -> Self {
        let api = crate::api::router(server.clone());
        let dashboard = TowerToHyperService::new(berth_dashboard::router(api.clone()));
        let settings = berth_dstack_api::Settings {
            scratch: state.join("staging"),
            known_hosts: state.join("git_known_hosts"),
            git_hosts: server.admission.git_hosts.clone().unwrap_or_else(|| PUBLIC_FORGES.map(Into::into).into()),
        };
        let dstack = TowerToHyperService::new(berth_dstack_api::router(api.clone(), settings));
        Self { server, api: TowerToHyperService::new(api), dstack, dashboard }
    }
}

impl Handler for Front {
    type Body = Body;

    async fn handle(&self, mut request: Request<Incoming>, peer: &Peer) -> Response<Body> {
        if self.server.proxy.claims(&request) {
            return self.server.proxy.beside_the_api(request, peer).await.map(Body::new);
        }
        let routes = match request.uri().path().split('/').nth(1) {
            _ if berth_dstack_api::claims(request.uri().path()) => &self.dstack,
            Some("api" | "healthz" | "metrics") => &self.api,
            _ => {
                request.extensions_mut().insert(berth_dashboard::OverTls(peer.is_tls));
                &self.dashboard
            }
        };
        let Ok(response) = routes.call(request).await;
        response
    }
}
