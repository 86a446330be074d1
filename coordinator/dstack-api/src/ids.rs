//! dstack knows everything by a version 4 UUID. These are derived, so that nothing has to be stored.

use std::fmt;

use berth_protocol::id::{RunId, as_uuid};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uuid(u128);

impl Uuid {
    pub fn new(bits: u128) -> Self {
        Self(as_uuid(bits))
    }

    /// Of what Berth knows only by name.
    pub fn named(parts: &[&str]) -> Self {
        Self::new(Sha256::digest(parts.join("\0")).iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte)))
    }

    pub fn of_project(name: &str) -> Self {
        Self::named(&["project", name])
    }

    /// It starts as its project's does, so that it can be found with nothing else.
    pub fn within(project: &str, kind: &str, name: &str) -> Self {
        Self(Self::of_project(project).0 >> 96 << 96 | Self::named(&[kind, name]).0 << 32 >> 32)
    }

    pub fn is_within(self, project: &str) -> bool {
        self.0 >> 96 == Self::of_project(project).0 >> 96
    }

    pub fn of_event(sequence: i64) -> Self {
        Self::new(sequence.unsigned_abs().into())
    }

    pub fn event(self) -> i64 {
        self.field(0, 62)
    }

    pub fn run(self) -> RunId {
        RunId(self.0)
    }

    fn field<T: TryFrom<u128> + Default>(self, shift: u32, width: u32) -> T {
        T::try_from(self.0 >> shift & ((1 << width) - 1)).unwrap_or_default()
    }
}

/// What dstack calls a job submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Try {
    /// Of a service: the number of the replica.
    pub replica: Option<u32>,
    pub job: u32,
    /// From 1. For an array, 0 stands for all of its first item's.
    pub attempt: u32,
}

impl Try {
    /// The run's first 48 bits, and in the last 62 the replica, the job and the attempt.
    pub fn id(self, run: RunId) -> Uuid {
        let replica = self.replica.map_or(0, |number| u128::from(number) + 1);
        Uuid::new(run.0 >> 80 << 80 | replica << 30 | u128::from(self.job) << 20 | u128::from(self.attempt))
    }

    pub fn of(id: Uuid, run: RunId) -> Option<Self> {
        let found =
            Self { replica: id.field::<u32>(30, 32).checked_sub(1), job: id.field(20, 10), attempt: id.field(0, 20) };
        (found.id(run) == id).then_some(found)
    }

    /// The run of Berth's that has the job.
    pub fn owner(self, run: RunId) -> RunId {
        self.replica.map_or(run, |number| run.item(number))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.run().to_string();
        f.write_str(&[0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-"))
    }
}

impl Serialize for Uuid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Uuid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = String::deserialize(deserializer)?.replace('-', "").parse();
        parsed.map(|RunId(bits)| Self(bits)).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_id_stands_for_is_read_back_from_it() {
        let (run, other) = (RunId(as_uuid(u128::MAX)), RunId(as_uuid(0)));
        assert_eq!(Uuid::new(run.0).to_string(), "ffffffff-ffff-4fff-bfff-ffffffffffff");
        assert_eq!(serde_json::from_value::<Uuid>(serde_json::json!(Uuid::new(run.0))).unwrap().run(), run);
        for given in [Try { replica: None, job: 999, attempt: 1000 }, Try { replica: Some(70_000), job: 0, attempt: 1 }]
        {
            assert_eq!((Try::of(given.id(run), run), Try::of(given.id(run), other)), (Some(given), None));
        }
        assert_eq!(Uuid::of_event(1 << 40).event(), 1 << 40);
        let secret = Uuid::within("main", "secret", "A");
        assert!(secret.is_within("main") && !secret.is_within("other") && secret == Uuid::new(secret.0));
    }
}
