//! How a browser is signed in to the dashboard.
//!
//! A browser sends a cookie to every port of a host, a job's forwarded one too. So the cookie only reads: it is a
//! hash of the session's key, which forms must carry, and which stays in the storage of the dashboard's own origin.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use crate::{secret::Secret, time::Timestamp};

/// Opens one session, within two minutes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ticket {
    pub ticket: Secret,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NewSession {
    /// It is no token: only the dashboard takes it.
    pub key: Secret,
    pub expires_at: Timestamp,
}

/// The dashboard passes it to the API as an extension of the request, which no caller from outside can set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cookie(pub Secret);

impl Cookie {
    pub fn of(key: &Secret) -> Self {
        Self(Secret(hex::encode(Sha256::digest(&key.0))))
    }

    /// What is stored. No token's hash looks like it.
    pub fn hash(&self) -> String {
        format!("session:{}", hex::encode(Sha256::digest(&self.0.0)))
    }
}
