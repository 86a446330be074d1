//! What hosts measure: the latest of each in memory, and each attempt's history in a file of JSON lines.
//!
//! Nothing here is synced, and what cannot be written in time is dropped: no result depends on it.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, mpsc},
    time::{Duration, Instant},
};

use berth_protocol::{
    daemon::make_private_folder,
    disk::{self, Writer},
    id::{AttemptId, HostId},
    metrics::{GpuSample, HostSamples, Sample},
};

/// At about so many, all but the newest are thinned to means over equal spans.
const MAX_SAMPLES: u64 = 720;
const NEWEST: usize = 120;
const SPANS: u64 = 240;
const MAX_WAITING: usize = 4096;
const STALE_AFTER: Duration = Duration::from_secs(30);

pub struct Samples {
    folder: PathBuf,
    latest: Mutex<HashMap<HostId, (Instant, Arc<HostSamples>)>>,
    to_write: mpsc::SyncSender<Arc<HostSamples>>,
}

fn path(folder: &Path, attempt: AttemptId) -> PathBuf {
    let name = attempt.to_string();
    folder.join(&name[..2]).join(name + ".v1.jsonl")
}

impl Samples {
    pub fn new(folder: PathBuf) -> Self {
        let ((to_write, waiting), own) = (mpsc::sync_channel::<Arc<HostSamples>>(MAX_WAITING), folder.clone());
        std::thread::spawn(move || {
            for round in waiting {
                round.attempts.iter().for_each(|(attempt, sample)| drop(append(&path(&own, *attempt), sample)));
            }
        });
        Self { folder, latest: Mutex::default(), to_write }
    }

    pub fn take(&self, host: HostId, mut samples: HostSamples) {
        samples.attempts.retain(|attempt, _| attempt.is_on(host));
        let samples = Arc::new(samples);
        let _ = self.to_write.try_send(samples.clone());
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).insert(host, (Instant::now(), samples));
    }

    pub fn latest(&self) -> HashMap<HostId, Arc<HostSamples>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.retain(|_, (at, _)| at.elapsed() < STALE_AFTER);
        latest.iter().map(|(host, (_, samples))| (*host, samples.clone())).collect()
    }

    pub fn of_gpus(&self, host: HostId) -> Vec<GpuSample> {
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest
            .get(&host)
            .filter(|(at, _)| at.elapsed() < STALE_AFTER)
            .map(|(_, samples)| samples.gpus.clone())
            .unwrap_or_default()
    }

    pub fn history(&self, attempt: AttemptId) -> Vec<Sample> {
        read(&path(&self.folder, attempt))
    }

    pub fn delete(&self, attempt: AttemptId) {
        let _ = fs::remove_file(path(&self.folder, attempt));
    }
}

/// Skips a line that a crash or a full disk has torn.
fn read(path: &Path) -> Vec<Sample> {
    fs::read(path)
        .unwrap_or_default()
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice(line).ok())
        .collect()
}

/// The newline comes first, so that it also ends a torn line.
fn line(sample: &Sample) -> String {
    format!("\n{}", serde_json::to_string(sample).unwrap_or_default())
}

fn append(path: &Path, sample: &Sample) -> io::Result<()> {
    let open = || File::options().append(true).create(true).open(path);
    let (mut file, new) =
        (open().or_else(|_| make_private_folder(path.parent().unwrap_or(path)).and_then(|()| open()))?, line(sample));
    if !disk::has_room(&file, Writer::Runner) {
        return Ok(());
    }
    file.write_all(new.as_bytes())?;
    if file.metadata()?.len() > MAX_SAMPLES * new.len() as u64 {
        let draft = path.with_extension("new");
        fs::write(&draft, thinned(&read(path)).iter().map(line).collect::<String>())?;
        fs::rename(draft, path)?;
    }
    Ok(())
}

fn thinned(samples: &[Sample]) -> Vec<Sample> {
    let (old, newest) = samples.split_at(samples.len().saturating_sub(NEWEST));
    let (Some(first), Some(last)) = (old.iter().map(|it| it.at).min(), old.iter().map(|it| it.at).max()) else {
        return newest.into();
    };
    let mut spans = std::collections::BTreeMap::<_, Vec<_>>::new();
    old.iter().for_each(|sample| {
        spans.entry((sample.at.0 - first.0) / ((last.0 - first.0) / SPANS + 1)).or_default().push(sample)
    });
    spans.values().map(|span| merged(span)).chain(newest.iter().cloned()).collect()
}

/// Memory keeps its peak, which is what a limit has to be set by.
fn merged(span: &[&Sample]) -> Sample {
    let mean = |values: Vec<f64>| {
        (!values.is_empty()).then(|| (values.iter().sum::<f64>() / values.len() as f64 * 100.0).round() / 100.0)
    };
    let gpu = |GpuSample { uuid, .. }: &GpuSample| {
        let all = |figure: fn(&GpuSample) -> Option<f64>| {
            span.iter()
                .flat_map(|sample| &sample.gpus)
                .filter(|gpu| gpu.uuid == *uuid)
                .filter_map(figure)
                .collect::<Vec<_>>()
        };
        GpuSample {
            uuid: uuid.clone(),
            utilization: mean(all(|it| it.utilization)),
            memory_mib: all(|it| it.memory_mib).into_iter().reduce(f64::max),
            power_watts: mean(all(|it| it.power_watts)),
            temperature_celsius: mean(all(|it| it.temperature_celsius)),
        }
    };
    Sample {
        at: span[0].at,
        cpus: mean(span.iter().map(|sample| sample.cpus).collect()).unwrap_or(0.0),
        memory_mib: span.iter().map(|sample| sample.memory_mib).fold(0.0, f64::max),
        gpus: span[0].gpus.iter().map(gpu).collect(),
    }
}

#[cfg(test)]
mod tests {
    use berth_protocol::time::Timestamp;

    use super::*;

    #[test]
    fn a_long_history_stays_bounded_and_keeps_its_start_its_peak_and_its_newest() {
        let folder = tempfile::tempdir().unwrap();
        let path = path(folder.path(), AttemptId(1));
        let sample = |step: u64| Sample {
            at: Timestamp(step * 10_000),
            cpus: 1.0,
            memory_mib: if step == 77 { 900.0 } else { 100.0 },
            gpus: Vec::new(),
        };
        (0..5000).for_each(|step| append(&path, &sample(step)).unwrap());
        let kept = read(&path);
        assert!(
            kept.len() <= 721 && kept[0].at == Timestamp(0) && kept.iter().any(|sample| sample.memory_mib == 900.0)
        );
        assert!(kept.ends_with(&(4880..5000).map(sample).collect::<Vec<_>>()));
    }
}
