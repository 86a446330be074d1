//! The link: one WebSocket between the coordinator and a host, over any byte stream.
//!
//! It carries control messages and any number of flow-controlled streams. Control messages and
//! heartbeats overtake stream data, and a stream whose reader is slow holds up no other.
//!
//! Each link has one task that reads and writes the socket. It ends when the peer is silent for
//! [`SILENCE_LIMIT`], breaks the protocol, or when the [`Link`] is dropped. Nothing is resent:
//! both ends compare their whole state on the next link.

mod admission;
mod backoff;
mod frame;
pub mod local;
mod pump;
pub mod relay;
pub mod replica;
mod stream;
pub mod tls;
pub mod transfer;

use std::{marker::PhantomData, sync::Arc, time::Duration};

use berth_protocol::{
    join::Rejection,
    message::{Hello, Purpose},
};
use futures_util::{SinkExt, StreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    sync::mpsc,
    task::JoinHandle,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message, protocol::WebSocketConfig},
};

pub use tungstenite::{
    handshake::{client::generate_key, derive_accept_key},
    protocol::Role,
};

use crate::pump::{Incoming, Shared};
pub use crate::{
    admission::Applicant,
    backoff::Backoff,
    stream::{Stream, StreamReader, StreamWriter},
};

pub const HEARTBEAT: Duration = Duration::from_secs(5);
pub const SILENCE_LIMIT: Duration = Duration::from_secs(20);
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const BACKLOG: u32 = 16_384;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the link is closed")]
    Closed,
    #[error("the peer has stopped answering")]
    Silent,
    #[error("the peer has fallen too far behind")]
    Backlog,
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("the peer is Berth {peer} and this is {ours}, and they share no link version; upgrade the older one")]
    Version { peer: String, ours: String },
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error("a message could not be read: {0}")]
    Json(#[from] serde_json::Error),
    #[error("{0}")]
    Socket(#[from] Box<tungstenite::Error>),
}

impl From<tungstenite::Error> for Error {
    fn from(error: tungstenite::Error) -> Self {
        match error {
            // Neither end has an orderly shutdown.
            tungstenite::Error::Io(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => Self::Closed,
            other => Box::new(other).into(),
        }
    }
}

pub enum Event<In> {
    Message(In),
    /// The peer opened a stream. Dropping it refuses it.
    Stream(Purpose, Stream),
}

/// The receiving end, which owns the link.
pub struct Link<In, Out> {
    sender: Sender<Out>,
    incoming: mpsc::Receiver<Incoming>,
    pump: JoinHandle<()>,
    messages: PhantomData<fn() -> In>,
}

pub struct Sender<Out> {
    shared: Arc<Shared>,
    messages: PhantomData<fn(Out)>,
}

/// With room for a whole fleet to call at once. Past the usual 128, callers wait out TCP's retransmissions.
pub fn listen(address: std::net::SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn config() -> Option<WebSocketConfig> {
    let limit = Some(MAX_MESSAGE_BYTES);
    Some(WebSocketConfig::default().read_buffer_size(32 << 10).max_message_size(limit).max_frame_size(limit))
}

/// tungstenite zeroes its whole buffer before each read. Inside TLS, which has a buffer too, a small one costs no system call.
fn config_inside_tls() -> Option<WebSocketConfig> {
    config().map(|config| config.read_buffer_size(2 << 10))
}

impl<In: DeserializeOwned, Out: Serialize> Link<In, Out> {
    /// The shim's end of a local link. The carrier has already established who the peer is.
    pub async fn dial<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(carrier: S) -> Result<Self, Error> {
        let upgrade = tokio_tungstenite::client_async_with_config("ws://berth/link", carrier, config());
        Self::open(async { Ok(upgrade.await?.0) }, 1).await
    }

    /// The coordinator's end of that.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(carrier: S) -> Result<Self, Error> {
        Self::open(tokio_tungstenite::accept_async_with_config(carrier, config()), 2).await
    }

    /// Either end of a client's link, whose upgrade was made by the API's own HTTP.
    pub async fn upgraded<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        carrier: S,
        role: Role,
    ) -> Result<Self, Error> {
        let socket = async { Ok(WebSocketStream::from_raw_socket(carrier, role, config()).await) };
        Self::open(socket, if role == Role::Client { 1 } else { 2 }).await
    }

    async fn open<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        upgrade: impl Future<Output = Result<WebSocketStream<S>, tungstenite::Error>>,
        first_stream: u64,
    ) -> Result<Self, Error> {
        let greeted = tokio::time::timeout(HANDSHAKE_LIMIT, async { greet(upgrade.await?).await });
        let (shared, incoming, pump) = pump::start(greeted.await.map_err(|_| Error::Silent)??, first_stream);
        Ok(Self { sender: Sender { shared, messages: PhantomData }, incoming, pump, messages: PhantomData })
    }

    pub fn sender(&self) -> Sender<Out> {
        self.sender.clone()
    }

    /// Safe to cancel. After an error the link is of no more use.
    pub async fn next(&mut self) -> Result<Event<In>, Error> {
        match self.incoming.recv().await {
            Some(Incoming::Message(json)) => Ok(Event::Message(serde_json::from_slice(&json)?)),
            Some(Incoming::Stream(json, stream)) => Ok(Event::Stream(serde_json::from_slice(&json)?, stream)),
            None => Err(self.sender.shared.take_error()),
        }
    }
}

async fn greet<S: AsyncRead + AsyncWrite + Unpin>(mut socket: WebSocketStream<S>) -> Result<WebSocketStream<S>, Error> {
    let ours = Hello::ours();
    socket.send(Message::text(serde_json::to_string(&ours)?)).await?;
    let theirs: Hello = serde_json::from_slice(&socket.next().await.ok_or(Error::Closed)??.into_data())?;
    match ours.agree(&theirs) {
        Some(_) => Ok(socket),
        None => Err(Error::Version { peer: theirs.release, ours: ours.release }),
    }
}

impl<In, Out> Drop for Link<In, Out> {
    fn drop(&mut self) {
        self.pump.abort();
        self.sender.shared.close(Error::Closed);
    }
}

impl<Out> Clone for Sender<Out> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), messages: PhantomData }
    }
}

impl<Out: Serialize> Sender<Out> {
    /// Never waits. If the message cannot be queued the link closes, and the next one makes up for it.
    pub fn send(&self, message: &Out) {
        match serde_json::to_vec(message) {
            Ok(json) => self.shared.send_first(frame::Frame::Message(json.into())),
            Err(error) => self.shared.close(error.into()),
        }
    }

    pub fn open(&self, purpose: &Purpose) -> Result<Stream, Error> {
        self.shared.open(serde_json::to_vec(purpose)?.into())
    }

    pub fn close(&self) {
        self.shared.close(Error::Closed);
    }

    pub fn is_same_link(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

#[cfg(test)]
mod tests;
