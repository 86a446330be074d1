//! Finds or makes the user of someone for whom the identity provider has vouched.

use berth_protocol::{
    account::{AccountKind, TokenView},
    event::{Entry, Topic},
};

use crate::{
    cluster::Cluster,
    membership::MAX_TOKENS,
    people::{AccessToken, User},
    refusals::Refusal,
};

pub struct Identity {
    /// The issuer, and its `sub`.
    pub subject: (String, String),
    /// Only one that is known to be theirs.
    pub email: Option<String>,
    /// Without being a user already.
    pub may_join: bool,
}

fn forbid<T>(message: String) -> Result<T, Refusal> {
    Err(Refusal::Forbidden {
        message,
        hint: "an admin can let you in with `berth user create NAME --email ADDRESS`, or `berth user set`".into(),
    })
}

/// The part before the `@`, as far as a name can hold it.
fn name_from(email: &str) -> String {
    let own = email.chars().take_while(|c| *c != '@').filter(|c| c.is_ascii_alphanumeric() || "-_.".contains(*c));
    let name: String = own.skip_while(|c| !c.is_ascii_alphanumeric()).take(50).collect();
    if name.is_empty() { "user".into() } else { name.to_ascii_lowercase() }
}

impl Cluster {
    /// A name never matches, since people can often choose their own at the provider.
    pub fn sign_on(&mut self, identity: Identity, token: AccessToken) -> Result<TokenView, Refusal> {
        let Identity { subject, email, may_join } = identity;
        let known = self.people.users.values().find(|user| user.subject.as_ref() == Some(&subject));
        let mut user = match (known, email) {
            (Some(user), _) => User::clone(user),
            (None, None) => {
                return Err(Refusal::Forbidden {
                    message: "the identity provider gave no verified email address".into(),
                    hint: "verify it there; for a provider that never says, an admin sets `oidc.trust_email`".into(),
                });
            }
            (None, Some(email)) => match self.user_with_email(&email) {
                Some(user) if user.subject.is_none() => User::clone(user),
                Some(_) => {
                    return forbid(format!("the user of {email} is tied to another account at the identity provider"));
                }
                None if may_join => User { created_at: token.created_at, ..self.newcomer(email)? },
                None => return forbid(format!("no user has the email address {email}")),
            },
        };
        user.subject = Some(subject);
        // Nobody is locked out by their own old sign-ons.
        if user.tokens.len() >= MAX_TOKENS {
            let oldest = user.tokens.iter().position(|old| old.name.starts_with("login-"));
            oldest.map(|place| user.tokens.remove(place));
        }
        let (name, entry) = (user.name.clone(), Entry::new(Topic::User, &user.name, "signed-on", token.created_at));
        self.put_user(&name, Some(user));
        let view = self.give_token(&name, token)?;
        self.record(Entry { user: Some(name), ..entry.saying(format!("with the token {}", view.name)) });
        Ok(view)
    }

    fn newcomer(&self, email: String) -> Result<User, Refusal> {
        let wanted = name_from(&email);
        let mut names = std::iter::once(wanted.clone()).chain((2..).map(|number| format!("{wanted}-{number}")));
        // The runs of a user who was deleted must not pass to a stranger.
        let is_free = |name: &String| {
            !self.people.users.keys().any(|other| other.eq_ignore_ascii_case(name))
                && self.runs().all(|run| run.user != *name)
        };
        let name = names.find(is_free).unwrap_or_default();
        self.check_new_account(AccountKind::User, &name)?;
        Ok(User { name, email: Some(email), ..User::default() })
    }
}
