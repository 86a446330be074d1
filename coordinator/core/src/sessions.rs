//! The browsers that are signed in to the dashboard. Each acts as the token that opened it, and ends with it.

use std::time::Duration;

use berth_protocol::time::Timestamp;

use crate::{Cluster, Refusal, membership::refuse, people::Session};

const LIFE: Duration = Duration::from_hours(7 * 24);
/// Of one user. Past that the oldest is signed out.
const MAX_SESSIONS: usize = 16;

impl Cluster {
    /// Gives when it will end.
    pub fn open_session(&mut self, token_hash: &str, hash: String, now: Timestamp) -> Result<Timestamp, Refusal> {
        let Some((user, token)) = self.people.holder(token_hash) else {
            return refuse("the token has been revoked", "sign in with another");
        };
        let (mut user, expires_at) =
            (user.clone(), now.after(LIFE).min(token.expires_at.unwrap_or(Timestamp(u64::MAX))));
        user.sessions.retain(|old| old.expires_at > now && user.tokens.iter().any(|token| token.hash == old.token));
        user.sessions.drain(..user.sessions.len().saturating_sub(MAX_SESSIONS - 1));
        user.sessions.push(Session { hash, token: token.hash.clone(), expires_at });
        self.put_user(&user.name.clone(), Some(user));
        Ok(expires_at)
    }

    pub fn close_session(&mut self, user: &str, hash: &str) -> Result<(), Refusal> {
        let mut user = self.user(user)?;
        user.sessions.retain(|session| session.hash != hash);
        self.put_user(&user.name.clone(), Some(user));
        Ok(())
    }
}
