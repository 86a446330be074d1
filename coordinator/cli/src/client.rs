//! One HTTP request to a coordinator, on a connection of its own.

use std::{io, time::Duration};

use berth_protocol::{api::Problem, join::Trust, upload::Hash};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::{
    Method, Request, Response, StatusCode, Uri,
    body::{Body, Frame, Incoming},
    header::{
        AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST, HeaderName, HeaderValue, SEC_WEBSOCKET_KEY,
        SEC_WEBSOCKET_VERSION, UPGRADE,
    },
    upgrade::Upgraded,
};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{net::TcpStream, sync::mpsc, time::timeout};

use crate::failure::{Failure, Kind, Result};

/// The coordinator answers, or shows that it is alive, well within this.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(25);
/// The coordinator may have to get gigabytes of an upload to its disk.
const SYNC_LIMIT: Duration = Duration::from_secs(600);
/// Refusals that pass by themselves.
const TRANSIENT: [&str; 6] =
    ["no_leader", "database_away", "storage_away", "rate_limited", "too_many_requests", "too_many_connections"];
const MAX_ANSWER_BYTES: usize = 512 << 20;

pub struct Call {
    method: Method,
    /// After `/api/v1`.
    path: String,
    body: Bytes,
}

impl Call {
    pub fn get(path: impl Into<String>) -> Self {
        Self { method: Method::GET, path: path.into(), body: Bytes::new() }
    }

    pub fn query(path: &str, query: &impl Serialize) -> Self {
        Self::get(format!("{path}?{}", serde_urlencoded::to_string(query).expect("a query is plain data")))
    }

    pub fn post(path: String, body: &impl Serialize) -> Self {
        Self { method: Method::POST, path, body: serde_json::to_vec(body).expect("a body is plain data").into() }
    }

    pub fn put(path: String, body: &impl Serialize) -> Self {
        Self { method: Method::PUT, ..Self::post(path, body) }
    }

    pub fn delete(path: String) -> Self {
        Self { method: Method::DELETE, path, body: Bytes::new() }
    }
}

/// Keeps a user's text within one segment of a path.
pub fn segment(text: &str) -> String {
    let escape = |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("%{byte:02X}") };
    // No name is empty or this long, so either just fails to be found.
    if text.is_empty() {
        "%20".into()
    } else {
        text.chars().take(200).collect::<String>().bytes().map(escape).collect()
    }
}

#[derive(Clone)]
pub struct Client {
    /// As they were given, with commas between and any pins. The first is `url`.
    pub address: String,
    pub url: String,
    pub token: String,
    /// With none, it is plain HTTP.
    trust: Option<Trust>,
    authority: String,
    prefix: String,
    authorization: HeaderValue,
}

impl Client {
    /// After a `#`, an `https://` URL can have the pin of the certificate, which then needs no authority.
    pub fn new(address: &str, token: &str) -> Result<Self> {
        let bad_url = || {
            Failure::usage(format!("the coordinator's address {address:?} is not an http:// or https:// URL"))
                .advise("write it, and BERTH_SERVER, as `berth server status` shows it on the coordinator's machine")
        };
        let first = address.split(',').next().unwrap_or_default().trim();
        let (url, pin) = first.split_once('#').map_or((first, None), |(url, pin)| (url, Some(pin)));
        let uri = url.parse::<Uri>().map_err(|_| bad_url())?;
        let (trust, port) = match (uri.scheme_str(), pin) {
            (Some("http"), None) => (None, 80),
            (Some("https"), None) => (Some(Trust::AUTHORITIES), 443),
            (Some("https"), Some(pin)) => {
                let pin: Hash = serde_json::from_value(pin.into()).map_err(|_| {
                    Failure::usage(format!("the pin after the `#` of {url} must be 64 hexadecimal digits"))
                        .advise("copy the whole URL")
                })?;
                (Some(Trust { pin, authorities: false }), 443)
            }
            _ => return Err(bad_url()),
        };
        let authority = format!("{}:{}", uri.host().ok_or_else(bad_url)?, uri.port_u16().unwrap_or(port));
        let authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| Failure::usage("the token holds a character that no token has").advise("check BERTH_TOKEN"))?;
        let prefix = format!("{}/api/v1", uri.path().trim_end_matches('/'));
        Ok(Self {
            address: address.into(),
            trust,
            url: url.into(),
            token: token.trim().into(),
            authority,
            prefix,
            authorization,
        })
    }

    /// For a dstack server, whose routes have no version.
    pub fn of_dstack(url: &str, token: &str) -> Result<Self> {
        Self::new(url, token).map(|own| Self { prefix: own.prefix.trim_end_matches("/v1").into(), ..own })
    }

    pub fn has_several(&self) -> bool {
        self.address.contains(',')
    }

    /// Turns to the next of several coordinators.
    pub fn turn(&mut self) -> Result<()> {
        if let Some((first, rest)) = self.address.split_once(',') {
            *self = Self::new(&format!("{rest},{first}"), &self.token)?;
        }
        Ok(())
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::new(Kind::Unreachable, format!("cannot reach the coordinator at {}: {cause}", self.url))
    }

    async fn in_time<T, E: std::fmt::Display>(
        &self,
        step: impl Future<Output = std::result::Result<T, E>>,
    ) -> Result<T> {
        timeout(SILENCE_LIMIT, step)
            .await
            .map_err(|_| self.unreachable("it does not answer"))?
            .map_err(|error| self.unreachable(error))
    }

    /// Gives the body of a success, to be read as it comes.
    pub async fn open(&self, call: &Call) -> Result<Incoming> {
        let response = self
            .send(&call.method, &call.path, &[(CONTENT_TYPE, "application/json")], Full::new(call.body.clone()))
            .await?;
        self.accept(self.in_time(response).await?).await
    }

    /// Gives the connection, once it has become a WebSocket.
    pub async fn upgrade(&self, call: &Call) -> Result<TokioIo<Upgraded>> {
        let key = berth_link::generate_key();
        let headers =
            [(CONNECTION, "upgrade"), (UPGRADE, "websocket"), (SEC_WEBSOCKET_VERSION, "13"), (SEC_WEBSOCKET_KEY, &key)];
        let response = self.in_time(self.send(&call.method, &call.path, &headers, Full::default()).await?).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(self.refusal(response).await);
        }
        self.in_time(hyper::upgrade::on(response)).await.map(TokioIo::new)
    }

    /// Posts a body of any size. `sent` hears of each piece.
    pub async fn stream(
        &self,
        path: &str,
        mut chunks: mpsc::Receiver<io::Result<Bytes>>,
        mut sent: impl FnMut(usize),
    ) -> Result<()> {
        let (pieces, mut queue) = mpsc::channel::<io::Result<Frame<Bytes>>>(1);
        let body = StreamBody::new(futures_util::stream::poll_fn(move |context| queue.poll_recv(context)));
        let response = self.send(&Method::POST, path, &[(CONTENT_TYPE, "application/octet-stream")], body).await?;
        while let Some(chunk) = chunks.recv().await {
            let bytes = chunk.map_err(Failure::usage)?;
            sent(bytes.len());
            // If the coordinator has stopped reading, its answer says why.
            if timeout(SYNC_LIMIT, pieces.send(Ok(Frame::data(bytes))))
                .await
                .map_err(|_| self.unreachable("it does not answer"))?
                .is_err()
            {
                break;
            }
        }
        drop(pieces);
        let response = timeout(SYNC_LIMIT, response).await.map_err(|_| self.unreachable("it does not answer"))?;
        self.accept(response.map_err(|error| self.unreachable(error))?).await.map(drop)
    }

    /// Starts the request, and gives its response to wait for.
    async fn send<B>(
        &self,
        method: &Method,
        path: &str,
        headers: &[(HeaderName, &str)],
        body: B,
    ) -> Result<impl Future<Output = hyper::Result<Response<Incoming>>> + use<B>>
    where
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let request = headers
            .iter()
            .fold(Request::builder(), |request, (name, value)| request.header(name, *value))
            .method(method)
            .uri(format!("{}{path}", self.prefix))
            .header(HOST, &self.authority)
            .header(AUTHORIZATION, &self.authorization)
            .body(body)
            .map_err(Failure::own)?;
        let socket = self.connect().await?;
        let (mut sender, connection) =
            self.in_time(hyper::client::conn::http1::handshake(TokioIo::new(socket))).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender.send_request(request))
    }

    async fn connect(&self) -> Result<Box<dyn berth_link::replica::Io>> {
        let socket = self.in_time(TcpStream::connect(&self.authority)).await?;
        let _ = socket.set_nodelay(true);
        let Some(trust) = self.trust else { return Ok(Box::new(socket)) };
        let host = self.authority.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
        match self.in_time(async { io::Result::Ok(berth_link::tls::connect(socket, host, trust).await) }).await? {
            Ok(secured) => Ok(Box::new(secured)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let cause = if trust.authorities {
                    "no authority of this machine vouches for it"
                } else {
                    "it is not the pinned one"
                };
                Err(Failure::own(format!("cannot trust the certificate of {}: {cause}", self.url))
                    .advise("use the whole TLS URL, with its `#`, that `berth server status` shows on the coordinator's machine"))
            }
            Err(error) => Err(self.unreachable(error)),
        }
    }

    async fn accept(&self, response: Response<Incoming>) -> Result<Incoming> {
        if response.status().is_success() { Ok(response.into_body()) } else { Err(self.refusal(response).await) }
    }

    /// For a thread that may block.
    pub fn reader(&self, body: Incoming) -> impl io::Read + use<> {
        berth_link::transfer::Reader::new(body.into_data_stream(), SILENCE_LIMIT)
    }

    pub async fn next_bytes(&self, body: &mut Incoming) -> Result<Bytes> {
        let frame = self.in_time(async { body.frame().await.transpose() }).await?;
        Ok(frame.ok_or_else(|| self.unreachable("the answer was cut off"))?.into_data().unwrap_or_default())
    }

    pub async fn call<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        self.read_json(self.open(call).await?).await
    }

    async fn read_json<T: DeserializeOwned>(&self, body: Incoming) -> Result<T> {
        let bytes = self.in_time(Limited::new(body, MAX_ANSWER_BYTES).collect()).await?.to_bytes();
        serde_json::from_slice(&bytes).map_err(|error| {
            Failure::own(format!("cannot read the answer of {}: {error}", self.url))
                .advise("check that it is a Berth coordinator, and that this `berth` is not older")
        })
    }

    async fn refusal(&self, response: Response<Incoming>) -> Failure {
        let status = response.status();
        match (status, self.read_json::<Problem>(response.into_body()).await) {
            (_, Ok(problem)) => {
                let kind = match status {
                    _ if ["arriving", "not_started"].contains(&problem.code.as_str()) => Kind::NotYet,
                    _ if TRANSIENT.contains(&problem.code.as_str()) => Kind::Unreachable,
                    _ if problem.code == "ended" => Kind::Ended,
                    _ if problem.code == "host_unreachable" => Kind::HostAway,
                    StatusCode::NOT_FOUND if problem.code != "no_such_project" => Kind::NotFound,
                    StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS => Kind::Own,
                    _ if status.is_client_error() => Kind::Usage,
                    _ => Kind::Own,
                };
                Failure::new(kind, problem.message)
                    .hint(problem.hint.or((kind == Kind::Unreachable).then(|| "try again shortly".into())))
            }
            // From a proxy in front of a coordinator that is down.
            (StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT, _) => {
                self.unreachable(status)
            }
            _ => Failure::own(format!("{} answered {status}", self.url)).advise("check that it is a Berth coordinator"),
        }
    }
}
