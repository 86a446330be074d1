//! The request that opens a remote link. It carries the host's credential, so a stranger never gets a WebSocket.

use berth_protocol::{
    join::{Introduction, Rejection, host_name},
    secret::Secret,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, ClientRequestBuilder, handshake::derive_accept_key, http::Uri, protocol::Role},
};

use crate::{Error, Link, config_inside_tls};

const MAX_HEAD_BYTES: usize = 8192;
const TOKEN: &str = "berth-token";
const NAME: &str = "berth-name";
/// A client may stop reading before the body.
const CAUSE: &str = "berth-refusal";

/// A host that has said who it is, and waits for the answer.
pub struct Applicant<S> {
    pub introduction: Introduction,
    carrier: S,
    accept_key: String,
}

fn parse(head: &[u8]) -> Option<(Introduction, String)> {
    let mut headers = [httparse::EMPTY_HEADER; 48];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).ok()?;
    let header = |name: &str| {
        str::from_utf8(request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?.value).ok()
    };
    let credential = header("authorization")?.strip_prefix("Bearer ").filter(|credential| credential.len() >= 32)?;
    let introduction = Introduction {
        credential: Secret(credential.into()),
        token: header(TOKEN).map(|token| Secret(token.into())),
        name: host_name(header(NAME).unwrap_or_default()),
    };
    Some((introduction, derive_accept_key(header("sec-websocket-key")?.as_bytes())))
}

async fn refuse(mut carrier: impl AsyncWrite + Unpin, rejection: &Rejection) {
    let status = match rejection {
        Rejection::Refused(_) => "401 Unauthorized",
        Rejection::Renew => "409 Conflict",
        Rejection::Removed => "410 Gone",
        Rejection::Unavailable(_) => "503 Service Unavailable",
    };
    let cause = rejection.to_string().replace(|c: char| !c.is_ascii_graphic(), " ");
    let answer = format!("HTTP/1.1 {status}\r\n{CAUSE}: {cause}\r\ncontent-length: {}\r\n\r\n{cause}", cause.len());
    let _ = (carrier.write_all(answer.as_bytes()).await, carrier.shutdown().await);
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Applicant<S> {
    /// The caller bounds the time.
    pub async fn hear(mut carrier: S) -> Result<Self, Error> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
            head.push(carrier.read_u8().await.map_err(tungstenite::Error::from)?);
        }
        let Some((introduction, accept_key)) = parse(&head) else {
            let rejection = Rejection::Refused("this port is for `berth-shim --join`; the API has another".into());
            refuse(carrier, &rejection).await;
            return Err(rejection.into());
        };
        Ok(Self { introduction, carrier, accept_key })
    }

    pub async fn refuse(self, rejection: &Rejection) {
        refuse(self.carrier, rejection).await;
    }

    pub async fn welcome<In: DeserializeOwned, Out: Serialize>(self) -> Result<Link<In, Out>, Error> {
        let Self { mut carrier, accept_key, .. } = self;
        let upgrade = async move {
            let head = "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket";
            carrier.write_all(format!("{head}\r\nsec-websocket-accept: {accept_key}\r\n\r\n").as_bytes()).await?;
            Ok(WebSocketStream::from_raw_socket(carrier, Role::Server, config_inside_tls()).await)
        };
        Link::open(upgrade, 2).await
    }
}

impl<In: DeserializeOwned, Out: Serialize> Link<In, Out> {
    /// The shim's end of a remote link. The carrier has established that the peer is its coordinator.
    pub async fn apply<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        carrier: S,
        Introduction { credential, token, name }: Introduction,
    ) -> Result<Self, Error> {
        let mut request = ClientRequestBuilder::new(Uri::from_static("ws://berth/link"))
            .with_header("authorization", format!("Bearer {}", credential.0))
            .with_header(NAME, host_name(&name));
        if let Some(token) = token {
            request = request.with_header(TOKEN, token.0);
        }
        let upgrade = tokio_tungstenite::client_async_with_config(request, carrier, config_inside_tls());
        Self::open(async { Ok(upgrade.await?.0) }, 1).await.map_err(|error| {
            let Error::Socket(cause) = &error else { return error };
            let tungstenite::Error::Http(answer) = &**cause else { return error };
            let cause = answer.headers().get(CAUSE).and_then(|cause| cause.to_str().ok());
            Error::Rejected(match (answer.status().as_u16(), cause) {
                (401, Some(cause)) => Rejection::Refused(cause.into()),
                (409, Some(_)) => Rejection::Renew,
                (410, Some(_)) => Rejection::Removed,
                (status, cause) => Rejection::Unavailable(cause.map_or_else(|| format!("status {status}"), Into::into)),
            })
        })
    }
}
