//! Users, their tokens, projects, and who has which role in each. Tokens are known by their hashes alone.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use berth_protocol::{
    account::{ADMIN, Role, TokenView},
    serving::Pass,
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub(crate) created_at: Timestamp,
    pub global_role: Option<Role>,
    pub email: Option<String>,
    /// The issuer and the `sub` of the account with which they sign on.
    pub(crate) subject: Option<(String, String)>,
    pub(crate) tokens: Vec<AccessToken>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) sessions: Vec<Session>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Session {
    pub hash: String,
    /// The hash of the one that opened it.
    pub token: String,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AccessToken {
    pub name: String,
    pub hash: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Project {
    pub name: String,
    pub members: BTreeMap<String, Role>,
}

/// The server keeps the last committed one, so that no request waits behind scheduling to be let in.
#[derive(Clone, Debug, Default)]
pub struct People {
    pub(crate) users: BTreeMap<String, Arc<User>>,
    pub(crate) projects: BTreeMap<String, Arc<Project>>,
    /// By the hash of a token or a session.
    holders: HashMap<String, Arc<User>>,
}

impl AccessToken {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|end| end <= now)
    }

    pub fn view(&self, user: &str) -> TokenView {
        let Self { name, created_at, expires_at, .. } = self.clone();
        TokenView { user: user.into(), name, created_at, expires_at, token: None }
    }
}

impl User {
    fn hashes(&self) -> impl Iterator<Item = &String> {
        self.tokens.iter().map(|token| &token.hash).chain(self.sessions.iter().map(|session| &session.hash))
    }

    /// Of a session, which can end before its token does.
    pub fn session_end(&self, hash: &str) -> Option<Timestamp> {
        self.sessions.iter().find(|session| session.hash == hash).map(|session| session.expires_at)
    }

    pub fn tokens(&self) -> Vec<TokenView> {
        self.tokens.iter().map(|token| token.view(&self.name)).collect()
    }
}

impl People {
    pub(crate) fn restore(users: Vec<User>, projects: Vec<Project>) -> Self {
        let projects = projects.into_iter().map(|project| (project.name.clone(), Arc::new(project))).collect();
        let mut people = Self { projects, ..Self::default() };
        users.into_iter().for_each(|user| people.put_user(&user.name.clone(), Some(user)));
        people
    }

    pub(crate) fn put_user(&mut self, name: &str, user: Option<User>) {
        for hash in self.users.remove(name).iter().flat_map(|old| old.hashes()) {
            self.holders.remove(hash);
        }
        if let Some(user) = user.map(Arc::new) {
            self.holders.extend(user.hashes().map(|hash| (hash.clone(), user.clone())));
            self.users.insert(name.into(), user);
        }
    }

    /// A session's hash gives the token that opened it. Either may have expired.
    pub fn holder(&self, hash: &str) -> Option<(&User, &AccessToken)> {
        let user = self.holders.get(hash)?;
        let token_hash =
            user.sessions.iter().find(|session| session.hash == hash).map_or(hash, |session| &session.token);
        Some((user, user.tokens.iter().find(|token| token.hash == token_hash)?))
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(name).map(Arc::as_ref)
    }

    pub fn project_names(&self) -> impl Iterator<Item = &String> {
        self.projects.keys()
    }

    pub fn global_role(&self, user: &str) -> Option<Role> {
        if user == ADMIN { Some(Role::Admin) } else { self.users.get(user)?.global_role }
    }

    /// Not a run of an earlier user of that name.
    pub fn owns(&self, user: &str, run: &crate::Run) -> bool {
        run.user == user && self.user(user).is_some_and(|user| user.created_at <= run.submitted_at)
    }

    pub fn is_admin(&self, user: &str) -> bool {
        self.global_role(user) == Some(Role::Admin)
    }

    /// None in a project that does not exist.
    pub fn role(&self, user: &str, project: &str) -> Option<Role> {
        self.projects.get(project)?.members.get(user).copied().max(self.global_role(user))
    }

    /// Also what is left of a project that has been deleted, for one who has a role in all.
    pub fn sees(&self, user: &str, project: &str) -> bool {
        self.global_role(user).is_some() || self.role(user, project).is_some()
    }

    /// None for one who has a role in all.
    pub fn projects_of(&self, user: &str) -> Option<Vec<String>> {
        let own = || self.project_names().filter(|project| self.sees(user, project)).cloned().collect();
        self.global_role(user).is_none().then(own)
    }

    /// By the hash of each token.
    pub fn passes(&self) -> BTreeMap<String, Pass> {
        let mut memberships = HashMap::<_, std::collections::BTreeSet<_>>::new();
        for project in self.projects.values() {
            for user in project.members.keys() {
                memberships.entry(user).or_default().insert(project.name.clone());
            }
        }
        let of_user = |user: &User| {
            let projects = user.global_role.is_none().then(|| memberships.get(&user.name).cloned().unwrap_or_default());
            let pass = |token: &AccessToken| Pass { expires_at: token.expires_at, projects: projects.clone() };
            user.tokens.iter().map(|token| (token.hash.clone(), pass(token))).collect::<Vec<_>>()
        };
        self.users.values().flat_map(|user| of_user(user)).collect()
    }
}
