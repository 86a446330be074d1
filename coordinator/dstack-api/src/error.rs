//! Errors in the one form whose text dstack's client shows: a 400 with a single entry.

use std::io;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use berth_api_client::Refusal;
use berth_protocol::api::Problem;
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Error {
    status: StatusCode,
    code: &'static str,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;
pub type Answer = Result<Json<Value>>;

const MISSING: &str = "resource_not_exists";

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code: "error", message: message.into() }
    }

    /// The client's loops wait for this code.
    pub fn missing(kind: &str, name: &str) -> Self {
        Self { code: MISSING, ..Self::new(format!("there is no {kind} {name:.80?}")) }
    }

    pub fn no_access(message: String) -> Self {
        Self { status: StatusCode::FORBIDDEN, ..Self::new(message) }
    }

    pub fn unsupported(key: &str) -> Self {
        Self::new(format!("Berth cannot carry out `{key:.80}` of this request; leave it out"))
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { status, problem: Problem { code, message, hint } }: Refusal) -> Self {
        let message = hint.map_or_else(|| message.clone(), |hint| format!("{message}\nhint: {hint}"));
        match &*code {
            "bad_token" | "no_such_project" => Self::no_access(message),
            "name_taken" => Self { code: "resource_exists", ..Self::new(message) },
            _ if status == StatusCode::NOT_FOUND => Self { code: MISSING, ..Self::new(message) },
            _ => Self::new(message),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(match berth_protocol::disk::is_full(&error) {
            true => "the coordinator's disk is full; free some room on it, and try again".into(),
            false => format!("cannot take the upload: {error}"),
        })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"detail": [{"msg": self.message, "code": self.code}]}))).into_response()
    }
}

/// For what dstack's server passes over in silence.
pub fn unless_missing<T>(answer: berth_api_client::Result<T>) -> Result<Option<T>> {
    match answer.map_err(Error::from) {
        Err(error) if error.code == MISSING => Ok(None),
        other => other.map(Some),
    }
}
