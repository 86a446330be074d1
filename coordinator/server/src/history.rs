//! How much of each fleet has been in use over the last hour, day and week.
//!
//! It is saved now and then, and never synced: no result depends on it.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use berth_protocol::{
    daemon::make_private_folder,
    overview::{Span, Use, UsePoint},
    time::Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::Server;

const ROUNDS_PER_SAVE: u64 = 20;

/// The sums over the rounds that fell in one step of a span.
#[derive(Serialize, Deserialize)]
struct Step {
    start: Timestamp,
    rounds: u32,
    fleets: BTreeMap<String, Use>,
}

pub struct History {
    file: PathBuf,
    /// In the order of [`Span::ALL`].
    spans: Mutex<[VecDeque<Step>; 3]>,
}

impl History {
    pub fn open(file: PathBuf) -> Self {
        let saved = fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self { file, spans: Mutex::new(saved.unwrap_or_default()) }
    }

    fn spans(&self) -> MutexGuard<'_, [VecDeque<Step>; 3]> {
        self.spans.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, fleets: &BTreeMap<String, Use>, now: Timestamp) {
        for (span, steps) in Span::ALL.into_iter().zip(&mut *self.spans()) {
            let start = Timestamp(now.0 - now.0 % Timestamp(0).after(span.step()).0);
            // The clock can be set back.
            steps.retain(|step| step.start > now.before(span.length()) && step.start <= start);
            let mut step = steps.pop_back_if(|last| last.start == start).unwrap_or(Step {
                start,
                rounds: 0,
                fleets: BTreeMap::new(),
            });
            step.rounds += 1;
            fleets.iter().for_each(|(fleet, usage)| step.fleets.entry(fleet.clone()).or_default().add(usage, 1.0));
            steps.push_back(step);
        }
    }

    pub fn fleets(&self, span: Span) -> BTreeSet<String> {
        let spans = self.spans();
        spans[span as usize]
            .iter()
            .flat_map(|step| step.fleets.keys())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .cloned()
            .collect()
    }

    /// A step in which the coordinator was down has none.
    pub fn points(&self, span: Span, fleets: &BTreeSet<String>, now: Timestamp) -> Vec<UsePoint> {
        let point = |step: &Step| {
            let (mut usage, seen) = (Use::default(), step.fleets.iter().filter(|(fleet, _)| fleets.contains(*fleet)));
            seen.for_each(|(_, sum)| usage.add(sum, 1.0 / f64::from(step.rounds.max(1))));
            UsePoint { at: step.start, usage }
        };
        self.spans()[span as usize].iter().filter(|step| step.start > now.before(span.length())).map(point).collect()
    }

    fn save(&self) -> std::io::Result<()> {
        let (json, draft) = (serde_json::to_vec(&*self.spans())?, self.file.with_extension("new"));
        self.file.parent().map_or(Ok(()), make_private_folder)?;
        fs::write(&draft, json).and_then(|()| fs::rename(&draft, &self.file))
    }
}

pub async fn keep(server: Arc<Server>) {
    for round in 1.. {
        tokio::time::sleep(Span::Hour.step()).await;
        let samples = server.samples.latest();
        let busy = move |host| {
            samples.get(&host).into_iter().flat_map(|round| &round.gpus).filter_map(|gpu| gpu.utilization).sum::<f64>()
                / 100.0
        };
        if let Ok(fleets) = server.engine.ask(|cluster| cluster.use_by_fleet(busy)).await {
            server.history.note(&fleets, Timestamp::now());
        }
        if round % ROUNDS_PER_SAVE == 0 {
            let server = server.clone();
            let _ = crate::blocking(move || server.history.save()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_has_means_of_the_fleets_that_are_seen_and_outlives_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let (file, rounds) = (folder.path().join("use.json"), 48 * 240);
        let (history, held) = (History::open(file.clone()), |gpus_held| Use { gpus_held, ..Use::default() });
        for round in 0..rounds {
            let fleets = [("seen".into(), held((round % 2) as f64 * 4.0)), ("hidden".into(), held(100.0))];
            history.note(&fleets.into(), Timestamp(round * 15_000));
        }
        history.save().unwrap();
        let [hour, day] = [Span::Hour, Span::Day].map(|span| {
            History::open(file.clone()).points(span, &["seen".into()].into(), Timestamp((rounds - 1) * 15_000))
        });
        assert_eq!((hour.len(), hour[238].usage, hour[239].usage), (240, held(0.0), held(4.0)));
        assert!(day.len() == 240 && day.iter().all(|point| (point.usage.gpus_held - 2.0).abs() < 1e-9));
    }
}
