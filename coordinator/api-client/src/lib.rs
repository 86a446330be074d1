//! Calls the coordinator's API from within its own process, for the parts that show it in another form.
//!
//! Each call is a whole request to the API's router, so it meets the same permissions and limits as one from outside.

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{HeaderValue, Method, Request, StatusCode, header::AUTHORIZATION},
};
use berth_protocol::{
    api::{LOCAL_FLEET, LogQuery, Problem},
    feed::Frame,
    fleet::FleetView,
    overview::{HostPage, HostQuery},
    session::Cookie,
};
use bytes::BytesMut;
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

#[derive(Clone, Debug)]
pub enum Credential {
    /// The value of an `Authorization` header.
    Header(HeaderValue),
    Session(Cookie),
}

#[derive(Clone)]
pub struct Api {
    routes: TowerToHyperService<Router>,
    credential: Option<Credential>,
}

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub problem: Problem,
}

pub type Result<T> = std::result::Result<T, Refusal>;

impl Refusal {
    pub fn new(status: StatusCode, code: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { status, problem: Problem { code: code.into(), message: message.into(), hint: Some(hint.into()) } }
    }

    pub fn bad_request(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message, hint)
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal",
            format!("the coordinator failed: {cause}"),
            "check its log",
        )
    }
}

/// Keeps a user's text within one segment of a path.
pub fn segment(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    // No name is empty, so that just fails to be found.
    if text.is_empty() { "%20".into() } else { utf8_percent_encode(text, RESERVED).to_string() }
}

/// `/projects/PROJECT/runs/RUN`
pub fn run_path(project: &str, run: impl std::fmt::Display) -> String {
    format!("/projects/{}/runs/{}", segment(project), segment(&run.to_string()))
}

/// With no `?` where the query is empty.
pub fn with_query(path: &str, query: &impl Serialize) -> String {
    match serde_urlencoded::to_string(query).unwrap_or_default() {
        query if query.is_empty() => path.into(),
        query => format!("{path}?{query}"),
    }
}

async fn parse<T: DeserializeOwned>(body: Body) -> Result<T> {
    serde_json::from_slice(&to_bytes(body, usize::MAX).await.map_err(Refusal::internal)?).map_err(Refusal::internal)
}

pub struct Feed {
    body: Body,
    buffer: BytesMut,
}

impl Feed {
    /// A whole feed ends with `Done`, and any other end is an error.
    pub async fn next(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = Frame::decode(&mut self.buffer).map_err(Refusal::internal)? {
                return Ok(frame);
            }
            let chunk = self.body.frame().await.ok_or_else(|| Refusal::internal("the log was cut off"))?;
            self.buffer.extend_from_slice(&chunk.map_err(Refusal::internal)?.into_data().unwrap_or_default());
        }
    }
}

/// Paths are those after `/api/v1`.
impl Api {
    pub fn new(routes: Router) -> Self {
        Self { routes: TowerToHyperService::new(routes), credential: None }
    }

    pub fn acting_as(&self, credential: Option<Credential>) -> Self {
        Self { routes: self.routes.clone(), credential }
    }

    /// Gives the body of a success, to be read as it comes.
    pub async fn open(&self, method: Method, path: &str, body: Body) -> Result<Body> {
        let request = Request::builder().method(method).uri(format!("/api/v1{path}"));
        let request = match self.credential.clone() {
            Some(Credential::Header(value)) => request.header(AUTHORIZATION, value),
            Some(Credential::Session(cookie)) => request.extension(cookie),
            None => request,
        };
        let request =
            request.body(body).map_err(|_| Refusal::bad_request("a name or a filter is too long", "shorten it"))?;
        let Ok(response) = self.routes.call(request).await;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status => Err(Refusal { status, problem: parse(response.into_body()).await? }),
        }
    }

    pub async fn stream(&self, path: &str, query: &impl Serialize) -> Result<Body> {
        self.open(Method::GET, &with_query(path, query), Body::empty()).await
    }

    /// `run` is its path.
    pub async fn feed(&self, run: &str, query: &LogQuery) -> Result<Feed> {
        Ok(Feed { body: self.stream(&format!("{run}/feed"), query).await?, buffer: BytesMut::new() })
    }

    pub async fn query<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        parse(self.stream(path, query).await?).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.query(path, &()).await
    }

    async fn send<T: DeserializeOwned>(&self, method: Method, path: &str, body: &impl Serialize) -> Result<T> {
        parse(self.open(method, path, serde_json::to_vec(body).map_err(Refusal::internal)?.into()).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::POST, path, body).await
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.send(Method::PUT, path, body).await
    }

    /// With that of the coordinator's own machine first, which the API does not count as one.
    pub async fn fleets(&self) -> Result<Vec<FleetView>> {
        let query = HostQuery { fleet: Some(LOCAL_FLEET.into()), ..HostQuery::default() };
        let HostPage { total: hosts, .. } = self.query("/cluster/hosts", &query).await?;
        let local = (hosts > 0).then(|| FleetView { name: LOCAL_FLEET.into(), hosts, ..FleetView::default() });
        Ok(local.into_iter().chain(self.get::<Vec<_>>("/fleets").await?).collect())
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send(Method::DELETE, path, &()).await
    }
}
