//! What Berth will not do for dstack's client, each with the command that does it.

use axum::{extract::Request, http::Uri};
use http_body_util::BodyExt;

use crate::{call::Call, error::Error};

/// The body can hold private keys. It is read only so that its sender gets the answer, and none of it is kept.
async fn refuse(request: Request, message: &str) -> Error {
    let mut body = request.into_body();
    let drain = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(std::time::Duration::from_secs(5), drain).await;
    Error::new(message)
}

/// The client asks for its user's key only once the run has started. It asks the same before it applies a volume.
pub async fn attach(_: Call, request: Request) -> Error {
    let message = "Berth keeps no private key of yours, so dstack's client can neither attach nor apply a volume. A run that was just submitted goes on.
hint: follow it with `berth logs -f RUN`, or enter it with `berth attach RUN`
hint: next time use `dstack apply -d`, or `berth apply -f FILE`, which also applies volumes";
    refuse(request, message).await
}

pub async fn fleets(_: Call, request: Request) -> Error {
    let message = "dstack's client cannot change a fleet of Berth's, since that would put the hosts' private keys on the coordinator
hint: use `berth apply -f FILE`, `berth fleet remove HOST` or `berth fleet delete FLEET`";
    refuse(request, message).await
}

pub async fn gateways(_: Call, request: Request) -> Error {
    let message = "dstack's client can neither list nor change Berth's gateways
hint: use `berth apply -f FILE`, `berth gateway` or `berth gateway delete NAME`";
    refuse(request, message).await
}

pub async fn volumes(_: Call, request: Request) -> Error {
    refuse(request, "dstack's client cannot create a volume of Berth's\nhint: use `berth apply -f FILE`").await
}

pub async fn unknown(uri: Uri) -> Error {
    Error::new(format!(
        "this is a Berth coordinator, which does not have dstack's {:.200}\nhint: `berth --help` lists its commands, and GET /api/v1/openapi.json its own routes",
        uri.path()
    ))
}
