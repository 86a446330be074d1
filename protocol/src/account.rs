//! Users, projects and roles, their tokens and quotas, and what they have used.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::{renting::Spending, secret::Secret, spec::check_name, time::Timestamp};

/// The user that every coordinator has, whose token is in its home.
pub const ADMIN: &str = "admin";
/// The name of that user's token in the coordinator's home, which cannot be revoked.
pub const HOME_TOKEN: &str = "server";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum AccountKind {
    Project,
    User,
}

impl AccountKind {
    pub fn noun(self) -> &'static str {
        if self == Self::Project { "project" } else { "user" }
    }
}

/// Each may do all that the one before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    User,
    Manager,
    /// Always of the whole coordinator.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut roles = [Self::Viewer, Self::User, Self::Manager, Self::Admin].into_iter();
        roles.find(|role| role.to_string() == text).ok_or("the roles are viewer, user, manager and admin")
    }
}

pub fn check_quota(gpu_quota: Option<f64>) -> Result<(), String> {
    match gpu_quota {
        Some(gpus) if !(0.0..=1e6).contains(&gpus) => Err("a quota must be from zero to a million GPUs".into()),
        _ => Ok(()),
    }
}

pub fn check_email(email: Option<&String>) -> Result<(), String> {
    let is_valid = |email: &String| {
        email.len() <= 254
            && !email.contains(|c: char| c.is_control() || c.is_whitespace())
            && email.rsplit_once('@').is_some_and(|(own, domain)| !own.is_empty() && !domain.is_empty())
    };
    if email.is_none_or(is_valid) { Ok(()) } else { Err("`email` must be like ann@example.com".into()) }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AccountSpec {
    pub name: String,
    /// How many GPUs its runs may hold at once, unless they are preemptible. With none there is no limit.
    pub gpu_quota: Option<f64>,
}

impl AccountSpec {
    pub fn validate(&self) -> Result<(), String> {
        check_name(&self.name).map_err(|invalid| invalid.to_string())?;
        check_quota(self.gpu_quota)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProjectChange {
    /// Null lifts the quota.
    pub gpu_quota: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProjectView {
    pub name: String,
    pub gpu_quota: Option<f64>,
    pub gpus_held: f64,
    #[serde(flatten)]
    pub spending: Spending,
    pub members: BTreeMap<String, Role>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Membership {
    pub role: Role,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct NewUser {
    pub name: String,
    pub gpu_quota: Option<f64>,
    /// In every project.
    pub global_role: Option<Role>,
    pub projects: BTreeMap<String, Role>,
    /// By which single sign-on finds them. They then get no token.
    pub email: Option<String>,
    /// Of their first token, as in a `TokenOrder`.
    pub expires_in: Option<u64>,
}

/// Tells a null from a key that is left out.
fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

/// A key that is left out stays as it is, and a null clears it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct UserChange {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub gpu_quota: Option<Option<f64>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Role>)]
    pub global_role: Option<Option<Role>>,
    /// Also unties the user from the account with which they last signed on.
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub email: Option<Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UserView {
    pub name: String,
    pub email: Option<String>,
    pub global_role: Option<Role>,
    /// Those that the caller can see.
    pub projects: BTreeMap<String, Role>,
    pub gpu_quota: Option<f64>,
    pub gpus_held: f64,
    /// A new user's, which is shown only this once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenOrder {
    pub name: String,
    /// In seconds, or 0 for never; 90 days by default. Only an admin can make a token that outlasts their own.
    pub expires_in: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenView {
    pub user: String,
    pub name: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// A new one's, which is shown only this once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
}

/// Where a browser signs on. The client adds `state`, `code_challenge`, and that again as `nonce`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SignOnPage {
    pub url: String,
    /// The browser is sent back to `http://127.0.0.1:PORT/callback`.
    pub redirect_port: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SignOn {
    pub code: Secret,
    pub code_verifier: Secret,
}

/// Of one user in one project.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsageView {
    pub project: String,
    pub user: String,
    pub gpu_hours: f64,
    /// With each hour counting half as much for each week of its age, as fair share counts them.
    pub recent_gpu_hours: f64,
    pub gpus_held: f64,
}

/// PKCE's S256 (RFC 7636).
pub fn code_challenge(verifier: &Secret) -> String {
    use base64::Engine;
    use sha2::Digest;
    base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(sha2::Sha256::digest(&verifier.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_is_that_of_the_rfc() {
        let verifier = Secret("dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk".into());
        assert_eq!(code_challenge(&verifier), "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM");
    }

    #[test]
    fn a_null_clears_and_a_missing_key_keeps() {
        let change: UserChange = serde_json::from_str(r#"{"gpu_quota": null}"#).unwrap();
        assert_eq!(change, UserChange { gpu_quota: Some(None), ..UserChange::default() });
    }
}
