//! The one-line forms that files and flags share, such as `16GB..`, `A100:80GB:2` and `1h30m`.
//! An error says what was wrong and shows a right form.

use berth_protocol::{
    resources::{Arch, CpuSpec, GpuSpec, Range, Vendor},
    spec::{HostPath, Network, check_env_name},
    volume::{Storage, VolumeUse},
};

type Result<T> = std::result::Result<T, String>;

/// What dstack takes for a `cpu` that names only an architecture.
pub(crate) const DEFAULT_CPUS: Range<f64> = Range { min: Some(2.0), max: None };
pub(crate) const ARCHES: [(&str, Arch); 2] = [("x86", Arch::X86), ("arm", Arch::Arm)];
pub(crate) const VENDORS: [(&str, Vendor); 6] = [
    ("nvidia", Vendor::Nvidia),
    ("amd", Vendor::Amd),
    ("google", Vendor::Google),
    ("tpu", Vendor::Google),
    ("intel", Vendor::Intel),
    ("tenstorrent", Vendor::Tenstorrent),
];

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("`{text}` is not one of {}", names.join(", "))
    })
}

pub fn network(text: &str) -> Result<Network> {
    choice(text, &[("bridge", Network::Bridge), ("host", Network::Host), ("none", Network::None)])
}

pub fn whole<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| format!("`{text}` is not a whole number in range"))
}

/// Digits with at most one point, and what follows them.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok().filter(|number: &f64| number.is_finite())?, text[end..].trim_start()))
}

pub fn number(text: &str) -> Result<f64> {
    match leading_number(text.trim()) {
        Some((number, "")) => Ok(number),
        _ => Err(format!("`{text}` is not a number; write it like `4`, `0.5`, `2..8` or `4..`")),
    }
}

/// In GB of 1024 MB, which is also the unit of a bare number.
pub fn size(text: &str) -> Result<f64> {
    let in_gb = |(number, unit): (f64, &str)| match unit.to_lowercase().as_str() {
        "m" | "mb" | "mi" | "mib" => Some(number / 1024.0),
        "" | "g" | "gb" | "gi" | "gib" => Some(number),
        "t" | "tb" | "ti" | "tib" => Some(number * 1024.0),
        _ => None,
    };
    leading_number(text.trim())
        .and_then(in_gb)
        .ok_or_else(|| format!("`{text}` is not a size; write it like `512MB`, `16GB` or `1.5TB`"))
}

pub(crate) fn range<T: Copy + PartialOrd>(text: &str, bound: impl Fn(&str) -> Result<T>) -> Result<Range<T>> {
    let Some((min, max)) = text.split_once("..") else { return bound(text).map(Range::exactly) };
    if max.starts_with('.') {
        return Err(format!("`{text}` has too many dots; write a range like `2..8`"));
    }
    let end = |text: &str| Some(text.trim()).filter(|text| !text.is_empty()).map(&bound).transpose();
    checked(Range { min: end(min)?, max: end(max)? })
}

pub(crate) fn checked<T: Copy + PartialOrd>(range: Range<T>) -> Result<Range<T>> {
    match range {
        Range { min: None, max: None } => Err("a range needs at least one bound".into()),
        _ if range.is_backwards() => Err("the lower bound is above the upper one; swap them".into()),
        _ => Ok(range),
    }
}

pub fn size_range(text: &str) -> Result<Range<f64>> {
    range(text, size)
}

/// In seconds, which is also the unit of a bare number.
pub fn duration(text: &str) -> Result<u64> {
    let bad = || format!("`{text}` is not a duration; write it like `90s`, `15m`, `1h30m` or `3d`");
    if let Ok(seconds) = text.trim().parse() {
        return Ok(seconds);
    }
    let (mut rest, mut seconds) = (text.trim(), 0.0);
    loop {
        let (number, after) = leading_number(rest).ok_or_else(bad)?;
        let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0), ('w', 604_800.0)];
        let (_, unit) =
            units.iter().find(|(unit, _)| after.starts_with([*unit, unit.to_ascii_uppercase()])).ok_or_else(bad)?;
        seconds += number * unit;
        rest = after[1..].trim_start();
        if rest.is_empty() {
            return std::time::Duration::try_from_secs_f64(seconds.round())
                .map(|span| span.as_secs())
                .map_err(|_| bad());
        }
    }
}

/// A token's, in seconds, with 0 for never, as the API has it.
pub fn lifetime(text: &str) -> Result<u64> {
    match text {
        "never" => Ok(0),
        _ => duration(text).map(|seconds| seconds.max(1)),
    }
}

fn set_once<T>(slot: &mut Option<T>, value: T, text: &str, what: &str) -> Result<()> {
    slot.replace(value).map_or(Ok(()), |_| Err(format!("`{text}` gives the {what} twice")))
}

pub fn cpu(text: &str) -> Result<CpuSpec> {
    let (mut arch, mut count) = (None, None);
    for part in text.split(':').map(str::trim) {
        match choice(part, &ARCHES) {
            Ok(named) => set_once(&mut arch, named, text, "architecture")?,
            Err(_) => set_once(&mut count, range(part, number)?, text, "count")?,
        }
    }
    Ok(CpuSpec { arch, count: count.unwrap_or(DEFAULT_CPUS) })
}

/// dstack's older way to name a TPU is `tpu-v2-8`.
pub(crate) fn gpu_name(name: &str) -> String {
    name.strip_prefix("tpu-").unwrap_or(name).into()
}

/// Of a count that is part of one card.
pub(crate) fn share(text: &str) -> Option<f64> {
    number(text).ok().filter(|count| *count > 0.0 && *count < 1.0)
}

pub(crate) fn gpu_count(text: &str) -> Result<Range<u32>> {
    let bound = |text: &str| {
        whole(text).map_err(|_| format!("`{text}` is not a count of GPUs; write whole ones, such as `2` or `1..4`, or part of one, such as `0.5`"))
    };
    if share(text).is_some() { Ok(Range::exactly(1)) } else { range(text, bound) }
}

/// Vendor, names, memory and count, in any order, each told by its look.
pub fn gpu(text: &str) -> Result<GpuSpec> {
    let (mut spec, mut count) = (GpuSpec::default(), None);
    for part in text.replace(' ', "").split(':') {
        // A `3090Ti` is a card, and not three thousand tebibytes.
        let is_size = |part: &str| size(part).is_ok() && !part.to_lowercase().ends_with("ti");
        if part.split(',').any(str::is_empty) {
            return Err(format!("`{text}` has an empty part; write it like `A100:80GB:2`"));
        } else if let Ok(vendor) = choice(part, &VENDORS) {
            set_once(&mut spec.vendor, vendor, text, "vendor")?;
        } else if !part.contains(char::is_alphabetic) {
            spec.share = share(part);
            set_once(&mut count, gpu_count(part)?, text, "count")?;
        } else if part.contains("..") || is_size(part) {
            set_once(&mut spec.memory, size_range(part)?, text, "memory")?;
        } else {
            set_once(
                &mut spec.name,
                part.split(',').map(gpu_name).collect(),
                text,
                "name (for either of two, write `A100,H100`)",
            )?;
        }
    }
    Ok(GpuSpec { count: count.unwrap_or(spec.count), ..spec })
}

pub(crate) fn compute_capability(text: &str) -> Result<(u32, u32)> {
    let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
    whole(major)
        .and_then(|major| Ok((major, whole(minor)?)))
        .map_err(|_| format!("`{text}` is not a version like `8.0`"))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mount {
    Host(HostPath),
    Named(VolumeUse),
}

/// `NAME:PATH` or `HOST_PATH:PATH`, with `:ro` or `:rw` after it if wanted.
pub fn volume(text: &str) -> Result<Mount> {
    let (source, path, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [source, path] | [source, path, "rw"] if !source.is_empty() => (source, path.into(), false),
        [source, path, "ro"] if !source.is_empty() => (source, path.into(), true),
        _ => {
            return Err(format!(
                "`{text}` is not a mount; write `volume:/path` or `/host/path:/path`, with `:ro` after it for read-only"
            ));
        }
    };
    Ok(if source.contains('/') || source.starts_with('.') {
        Mount::Host(HostPath { instance_path: source.into(), path, optional: false, read_only })
    } else {
        Mount::Named(VolumeUse { names: vec![source.into()], path, read_only })
    })
}

/// `LOCAL_PATH` or `LOCAL_PATH:PATH`, as the two paths.
pub fn file(text: &str) -> Result<(String, String)> {
    match text.split(':').collect::<Vec<_>>()[..] {
        ["", ..] | [_, ""] => Err(format!("`{text}` has an empty path")),
        [path] => Ok((path.into(), path.into())),
        [local_path, path] => Ok((local_path.into(), path.into())),
        _ => Err(format!(
            "`{text}` has too many colons; write `local/path:/job/path`, or a map of `local_path` and `path`"
        )),
    }
}

/// A folder or a Git URL, and then `:PATH` if wanted. Gives whether it is a URL, the source and the path.
pub fn repo(text: &str) -> Result<(bool, String, String)> {
    // A URL's own colons come before its path starts: `https://host:8443/a`, `git@host:a`.
    let own_part = match (text.find("://"), text.split_once(':')) {
        (Some(scheme), _) => Some(text[scheme + 3..].find('/').map_or(text.len(), |slash| scheme + 3 + slash)),
        (None, Some((host, _))) if host.contains('@') => Some(host.len() + 1),
        _ => None,
    };
    let (start, rest) = text.split_at(own_part.unwrap_or(0));
    let (source, path) = rest.split_once(':').unwrap_or((rest, "."));
    if text.is_empty() || path.is_empty() || path.contains(':') {
        return Err(format!("`{text}` is not a repo; write a folder or a Git URL, and then `:/job/path` if wanted"));
    }
    Ok((own_part.is_some(), format!("{start}{source}"), path.into()))
}

/// `SERVER:/EXPORT`.
pub fn nfs(text: &str, options: Option<String>) -> Result<Storage> {
    let (server, path) =
        text.split_once(":/").ok_or_else(|| format!("`{text}` is not an export; write it like `server:/export`"))?;
    Ok(Storage::Nfs { server: server.trim_matches(['[', ']']).into(), path: format!("/{path}"), options })
}

/// `NAME=VALUE`, or `NAME` for a value from the caller's environment.
pub fn variable(text: &str) -> Result<(String, Option<String>)> {
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
    check_env_name(name).map_err(|invalid| format!("it {}", invalid.problem))?;
    Ok((name.into(), value))
}

/// `PORT`, `LOCAL:PORT`, or `*:PORT` for any free one.
pub fn port(text: &str) -> std::result::Result<berth_protocol::spec::Port, String> {
    serde_json::from_value(crate::dstack::forms::port(text, None)?).map_err(|error| error.to_string())
}
