//! Random 128-bit ids, one type for each kind of thing, written as 32 hex digits.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Debug, thiserror::Error)]
#[error("an id is 32 hexadecimal digits")]
pub struct BadId;

/// Bytes from the operating system's random source, fit for ids and tokens.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system has a random source");
    bytes
}

/// With the six bits that make it a version 4 UUID, for clients that want one.
pub fn as_uuid(bits: u128) -> u128 {
    bits & !(0xf << 76 | 0b11 << 62) | 4 << 76 | 0b10 << 62
}

macro_rules! ids {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
        #[schema(value_type = String)]
        pub struct $name(pub u128);

        impl $name {
            pub fn random() -> Self {
                Self(u128::from_le_bytes(random_bytes()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:032x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                if text.len() != 32 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                    return Err(BadId);
                }
                u128::from_str_radix(text, 16).map(Self).map_err(|_| BadId)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}

ids!(RunId, JobId, AttemptId, HostId, ShimId, VolumeId);

impl AttemptId {
    /// Its second half is its host's, so whose it is can be told long after its run has left memory.
    pub fn on(host: HostId, random: u64) -> Self {
        Self(u128::from(random) << 64 | host.0 & u128::from(u64::MAX))
    }

    pub fn is_on(self, host: HostId) -> bool {
        (self.0 ^ host.0) << 64 == 0
    }
}

impl RunId {
    /// That of one item of an array, or of one turn of a schedule.
    pub fn item(self, index: u32) -> Self {
        Self(self.0.wrapping_add(1 + u128::from(index)))
    }

    pub fn index_of(self, item: Self) -> Option<u32> {
        item.0.wrapping_sub(self.item(0).0).try_into().ok()
    }
}
