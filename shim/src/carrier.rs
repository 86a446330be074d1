//! The three ways to a link: this machine's socket, TLS that the shim dials, and a socket that SSH reaches.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use berth_link::{Backoff, HANDSHAKE_LIMIT, Link, tls};
use berth_protocol::{
    join::{Introduction, JoinToken, Rejection, Trust},
    message::{Down, Up},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixListener},
    task::JoinSet,
};

use crate::credential::Credential;

/// Any user of the host can connect, so no one of them may hold the socket up.
const MAX_CALLERS: usize = 64;

pub type Linked = anyhow::Result<Link<Down, Up>>;

#[derive(clap::Args)]
#[command(next_help_heading = "The coordinator")]
pub struct Flags {
    /// Dial this URL, which is `join_url` in `berth server status`; or those of several coordinators, with commas between
    #[arg(long, value_name = "URL", env = "BERTH_JOIN_URL", conflicts_with = "listen")]
    join: Option<String>,
    /// From `berth fleet token`; needed only the first time. Other users can see an argument, and not the variable
    #[arg(long, env = "BERTH_JOIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// What to be called when joining [default: the host name]
    #[arg(long, env = "BERTH_HOST_NAME")]
    name: Option<String>,
    /// Wait on this Unix socket for a coordinator that comes over SSH
    #[arg(long, value_name = "PATH", env = "BERTH_LISTEN")]
    listen: Option<PathBuf>,
    /// The Unix socket of a coordinator of the same user on this machine
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Flags {
    pub fn is_local(&self) -> bool {
        self.socket.is_some()
    }
}

pub enum Carrier {
    Local(PathBuf),
    Remote(Box<Remote>),
}

pub struct Remote {
    way: Way,
    name: String,
    credential: Credential,
}

enum Way {
    /// Each host and port in turn.
    Dial(std::collections::VecDeque<(String, u16)>),
    Listen {
        listener: UnixListener,
        callers: JoinSet<Linked>,
    },
}

fn dial_target(url: &str) -> anyhow::Result<(String, u16)> {
    let uri = url.parse::<hyper::Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("https" | "wss")));
    let target = uri.and_then(|uri| Some((uri.host()?.trim_matches(['[', ']']).into(), uri.port_u16().unwrap_or(443))));
    target.ok_or_else(|| anyhow!("{url:?} is not an https:// URL; take `join_url` from `berth server status`"))
}

async fn apply<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    carrier: impl Future<Output = io::Result<S>>,
    (name, trust, introduction): (String, Trust, Introduction),
) -> Linked {
    let secured = async { tls::connect(carrier.await?, &name, trust).await };
    let secured = tokio::time::timeout(HANDSHAKE_LIMIT, secured).await.map_err(|_| anyhow!("it does not answer"))??;
    Link::apply(secured, introduction).await.map_err(|error| match error {
        berth_link::Error::Rejected(rejection) => rejection.into(),
        other => other.into(),
    })
}

impl Carrier {
    pub fn open(Flags { join, token, name, listen, socket }: Flags, state: &Path) -> anyhow::Result<Self> {
        let way = match (socket, join.filter(|url| !url.is_empty()), listen) {
            (Some(socket), ..) => return Ok(Self::Local(socket)),
            (_, Some(url), _) => {
                Way::Dial(url.split(',').map(str::trim).map(dial_target).collect::<anyhow::Result<_>>()?)
            }
            (_, _, Some(path)) => {
                let listener =
                    berth_link::local::listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
                // Only the coordinator has the key that the handshake asks for.
                fs::set_permissions(&path, Permissions::from_mode(0o666))?;
                Way::Listen { listener, callers: JoinSet::new() }
            }
            _ => bail!(
                "there is no coordinator to link to; pass --join URL and --token, or set BERTH_JOIN_URL and BERTH_JOIN_TOKEN"
            ),
        };
        let token = token.filter(|token| !token.is_empty()).map(|token| token.parse::<JoinToken>()).transpose();
        let credential = Credential::open(state, token.map_err(|cause| Rejection::Refused(cause.into()))?)?;
        let name =
            name.unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned());
        Ok(Self::Remote(Box::new(Remote { way, name, credential })))
    }

    pub fn backoff(&self) -> Backoff {
        match self {
            Self::Remote(remote) if matches!(&remote.way, Way::Dial(targets) if targets.len() > 1) => {
                Backoff::new(Duration::from_millis(100), Duration::from_secs(1))
            }
            Self::Remote(_) if !self.listens() => Backoff::of_a_network(),
            _ => Backoff::new(Duration::from_millis(2), Duration::from_millis(250)),
        }
    }

    /// A coordinator can then come with a new link while the old one still seems to be up.
    pub fn listens(&self) -> bool {
        matches!(self, Self::Remote(remote) if matches!(remote.way, Way::Listen { .. }))
    }

    /// One try, which for a listener is safe to cancel. Fails with a [`Rejection`] only if the host was removed or cannot join.
    pub async fn link(&mut self) -> Linked {
        match self {
            Self::Local(socket) => Ok(Link::dial(berth_link::local::connect(socket).await?).await?),
            Self::Remote(remote) => remote.link().await,
        }
    }
}

impl Remote {
    async fn link(&mut self) -> Linked {
        let Self { way, name, credential } = self;
        let papers = |peer: &str| {
            let introduction =
                Introduction { credential: credential.secret(), token: credential.token.clone(), name: name.clone() };
            (peer.to_owned(), credential.trust, introduction)
        };
        let (linked, peer) = match way {
            Way::Dial(targets) => {
                let (host, port) = &targets[0].clone();
                targets.rotate_left(1);
                let socket = async {
                    TcpStream::connect((host.as_str(), *port)).await.inspect(|socket| drop(socket.set_nodelay(true)))
                };
                (apply(socket, papers(host)).await, Some(format!("{host}:{port}")))
            }
            Way::Listen { listener, callers } => loop {
                tokio::select! {
                    accepted = listener.accept(), if callers.len() < MAX_CALLERS => {
                        callers.spawn(apply(std::future::ready(Ok(accepted?.0)), papers("")));
                    }
                    Some(linked) = callers.join_next() => break (linked?, None),
                }
            },
        };
        let error = match linked {
            Ok(link) => {
                credential.confirm().unwrap_or_else(|error| tracing::warn!("{error:#}"));
                return Ok(link);
            }
            Err(error) => error,
        };
        let cause = format!("cannot link to {}: {error}", peer.as_deref().unwrap_or("a caller"));
        let is_impostor = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none());
        // A host that has joined goes on trying, since its coordinator may yet be restored.
        let is_first_dial = peer.is_some() && !credential.has_joined();
        match error.downcast_ref() {
            Some(Rejection::Removed) => return Err(error),
            Some(Rejection::Renew) => return credential.renew().and(Err(error)),
            Some(Rejection::Refused(_)) if is_first_dial => return Err(Rejection::Refused(cause).into()),
            _ if is_impostor && is_first_dial => {
                return Err(Rejection::Refused(format!(
                    "{cause}; check the URL, and that the token is that coordinator's"
                ))
                .into());
            }
            _ => {}
        }
        Err(anyhow!(cause))
    }
}
