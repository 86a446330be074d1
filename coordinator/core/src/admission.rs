//! Who may link as which host. Credentials and tokens are known here by their hashes alone.

use berth_protocol::{
    api::LOCAL_FLEET,
    id::HostId,
    join::{Rejection, host_name},
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::Cluster,
    fleets::refuse,
    host::{Contact, Host, HostRecord},
    refusals::Refusal,
};

const MAX_TOKENS: usize = 1000;
const MAX_HOSTS: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub hash: String,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
}

fn refused<T>(cause: impl Into<String>) -> Result<T, Rejection> {
    Err(Rejection::Refused(cause.into()))
}

impl Cluster {
    /// Makes the fleet if there is none. Any number of hosts can use the token until it expires.
    pub fn add_token(&mut self, fleet: &str, token: Token) -> Result<(), Refusal> {
        let mut fleet = self.fleets.get(fleet).cloned().unwrap_or_else(|| crate::Fleet::named(fleet, token.issued_at));
        fleet.tokens.retain(|old| old.expires_at > token.issued_at);
        if fleet.tokens.len() >= MAX_TOKENS {
            return refuse(
                format!("the fleet has {MAX_TOKENS} tokens that have not expired"),
                "use one for many hosts",
            );
        }
        fleet.tokens.push(token);
        self.keep_fleet(fleet);
        Ok(())
    }

    /// The coordinator's own machine.
    pub fn admit_local(&mut self, name: &str) -> HostId {
        let known = self.local_host().map(|host| host.record.id);
        known.unwrap_or_else(|| {
            let id = self.add_host(name, LOCAL_FLEET);
            self.apply_policies();
            id
        })
    }

    pub(crate) fn local_host(&self) -> Option<&Host> {
        self.hosts.get(&self.local?)
    }

    pub fn admit(
        &mut self,
        credential: &str,
        token: Option<&str>,
        name: &str,
        now: Timestamp,
    ) -> Result<HostId, Rejection> {
        if let Some(host) = self.credentials.get(credential) {
            return Ok(*host);
        }
        let is_it = |known: &&Token| Some(known.hash.as_str()) == token;
        let of_a_fleet =
            self.fleets.values().find_map(|fleet| Some((fleet.tokens.iter().find(is_it)?, &fleet.spec.name, None)));
        let found = of_a_fleet.or_else(|| {
            let mut records = self.hosts.values().map(|host| &host.record);
            records.find_map(|host| Some((host.invitation.as_ref().filter(is_it)?, &host.fleet, Some(host))))
        });
        if let Some(removed_at) = self.revoked.get(credential) {
            // The token that it first joined with is still in its configuration, and must not undo the removal.
            let is_invited_back =
                found.is_some_and(|(token, ..)| token.issued_at >= *removed_at && token.expires_at > now);
            return Err(if is_invited_back { Rejection::Renew } else { Rejection::Removed });
        }
        let id = match found {
            None => {
                return refused(
                    "the coordinator knows neither this host's credential nor its token, which may have expired; `berth fleet token FLEET` makes one",
                );
            }
            Some((token, ..)) if token.expires_at <= now => {
                return refused(format!(
                    "the join token expired at {}; `berth fleet token FLEET` makes another",
                    token.expires_at
                ));
            }
            Some((_, _, Some(HostRecord { credential: Some(_), id, name, .. }))) => {
                let (id, cause) = (
                    *id,
                    format!(
                        "another machine answers in its place; if that is meant, run `berth fleet remove {name}` and apply again"
                    ),
                );
                self.note_trouble(id, cause.clone());
                return refused(cause);
            }
            Some((_, _, Some(invited))) => invited.id,
            Some(_) if self.hosts.len() >= MAX_HOSTS => {
                return refused(format!("the coordinator has {MAX_HOSTS} hosts, which is the limit"));
            }
            Some((_, fleet, None)) => self.add_host(name, &fleet.clone()),
        };
        self.credentials.insert(credential.into(), id);
        self.record_of_host(id, "joined", format!("the fleet {}", self.hosts[&id].record.fleet), now);
        self.amend_host(id, |record| (record.credential, record.invitation) = (Some(credential.into()), None));
        Ok(id)
    }

    /// A name that is taken gets a number.
    pub(crate) fn add_host(&mut self, name: &str, fleet: &str) -> HostId {
        let (id, wanted) = (HostId(self.random.u128(..)), host_name(name));
        let numbered = (2..).map(|number| format!("{wanted}-{number}"));
        let name = std::iter::once(wanted.clone())
            .chain(numbered)
            .find(|name| !self.host_names.contains(name))
            .unwrap_or_default();
        let record = HostRecord::new(id, name, fleet);
        self.changes.hosts.push(record.clone());
        self.insert_host(record, Contact::Lost);
        id
    }

    pub(crate) fn insert_host(&mut self, record: HostRecord, contact: Contact) {
        if let Some(removed_at) = record.removed_at {
            return self.revoked.extend(record.credential.map(|credential| (credential, removed_at)));
        }
        self.credentials.extend(record.credential.clone().map(|credential| (credential, record.id)));
        self.host_names.insert(record.name.clone());
        self.market.rented.extend(record.rental.as_ref().map(|_| record.id));
        self.owing.extend(record.holds_up_scheduling().then_some(record.id));
        self.local = self.local.or((record.fleet == LOCAL_FLEET).then_some(record.id));
        let mut host = Host::new(record, contact);
        host.follow(self.fleets.get(&host.record.fleet));
        self.index.rebuild(host.record.id);
        self.hosts.insert(host.record.id, host);
    }
}
