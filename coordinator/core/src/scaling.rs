//! How many replicas a group should have.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use berth_protocol::{
    id::HostId,
    serving::Traffic,
    spec::{Metric, Replicas, Scaling},
    time::Timestamp,
};

/// A proxy with requests in flight reports each second, so an older count is of one that has gone.
const REPORT_LASTS: Duration = Duration::from_secs(5);
const LONGEST_WINDOW: u64 = 3600;
const RECHECK: Duration = Duration::from_secs(1);

/// A service's recent traffic. It is not stored, so a restart begins each delay anew.
pub struct Meter {
    /// By the second.
    requests: VecDeque<(u64, u32)>,
    /// By gateway; with none, the coordinator's own proxy.
    in_flight: BTreeMap<Option<HostId>, (Timestamp, u32)>,
    pub busy_at: Timestamp,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub rps: f64,
    pub in_flight: u32,
    pub idle_for: Duration,
}

/// Since when more replicas have been needed, or fewer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trend {
    #[default]
    Level,
    Up(Timestamp),
    Down(Timestamp),
}

impl Meter {
    pub fn new(now: Timestamp) -> Self {
        Self { requests: VecDeque::new(), in_flight: BTreeMap::new(), busy_at: now }
    }

    pub fn note(&mut self, source: Option<HostId>, traffic: Traffic, now: Timestamp) {
        let second = now.0 / 1000;
        match self.requests.back_mut() {
            Some((last, count)) if *last >= second => *count = count.saturating_add(traffic.requests),
            _ => self.requests.push_back((second, traffic.requests)),
        }
        while self.requests.pop_front_if(|(first, _)| *first + LONGEST_WINDOW < second).is_some() {}
        self.in_flight.insert(source, (now, traffic.in_flight));
        if traffic.requests > 0 || traffic.in_flight > 0 {
            self.busy_at = now;
        }
    }

    /// Of the last hour, oldest first.
    pub fn by_minute(&self, now: Timestamp) -> Vec<u32> {
        let mut minutes = vec![0_u32; 60];
        for (second, count) in &self.requests {
            let age = usize::try_from((now.0 / 1000).saturating_sub(*second) / 60).unwrap_or(usize::MAX);
            minutes.iter_mut().rev().nth(age).into_iter().for_each(|sum| *sum = sum.saturating_add(*count));
        }
        minutes
    }

    pub fn load(&self, window: u64, now: Timestamp) -> Load {
        let recent = self.requests.iter().rev().take_while(|(second, _)| second + window > now.0 / 1000);
        let fresh = self.in_flight.values().filter(|(at, _)| now.since(*at) < REPORT_LASTS);
        Load {
            rps: recent.map(|(_, count)| f64::from(*count)).sum::<f64>() / window as f64,
            in_flight: fresh.fold(0, |sum, (_, count)| sum.saturating_add(*count)),
            idle_for: now.since(self.busy_at),
        }
    }
}

/// The count moves once it has been too low, or too high, for the whole delay. Waking from zero does not wait.
pub fn decide(
    Replicas { min, max }: Replicas,
    scaling: &Scaling,
    current: u32,
    load: Load,
    trend: Trend,
    now: Timestamp,
) -> (u32, Trend) {
    let [up_delay, down_delay] = [scaling.scale_up_delay, scaling.scale_down_delay].map(Duration::from_secs);
    let (current, is_called) = (current.clamp(min, max), load.in_flight > 0);
    // The window may still hold requests from before the quiet.
    if !is_called && (current == 0 || load.idle_for >= down_delay) {
        return (min, Trend::Level);
    }
    let demand = match scaling.metric {
        Metric::Rps => load.rps,
        Metric::InFlight => load.in_flight.into(),
    };
    let needed = (min.max(1)..=max).find(|count| f64::from(*count) * scaling.target >= demand).unwrap_or(max);
    let (since, delay, trend): (_, _, fn(_) -> _) = match trend {
        _ if needed == current || current == 0 => return (needed, Trend::Level),
        Trend::Up(since) if needed > current => (since, up_delay, Trend::Up),
        Trend::Down(since) if needed < current => (since, down_delay, Trend::Down),
        _ if needed > current => (now, up_delay, Trend::Up),
        _ => (now, down_delay, Trend::Down),
    };
    if now.since(since) >= delay { (needed, Trend::Level) } else { (current, trend(since)) }
}

/// At its least and with no trend, only a request can change anything.
pub fn next_look(replicas: Replicas, current: u32, trend: Trend, now: Timestamp) -> Option<Timestamp> {
    (current > replicas.min || trend != Trend::Level).then(|| now.after(RECHECK))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is one second, with that many requests begun and in flight.
    fn counts(metric: Metric, min: u32, steps: &[u32]) -> Vec<u32> {
        let scaling = Scaling { metric, target: 10.0, window: 2, scale_up_delay: 2, scale_down_delay: 3 };
        let (mut meter, mut state) = (Meter::new(Timestamp(0)), (min, Trend::Level));
        let step = |(second, count): (u64, &u32)| {
            let now = Timestamp(second * 1000);
            meter.note(None, Traffic { run: berth_protocol::id::RunId(0), requests: *count, in_flight: *count }, now);
            state = decide(Replicas { min, max: 4 }, &scaling, state.0, meter.load(2, now), state.1, now);
            state.0
        };
        (10..).zip(steps).map(step).collect()
    }

    #[test]
    fn the_count_follows_a_load_that_lasts() {
        assert_eq!(counts(Metric::InFlight, 1, &[25, 25, 25, 99, 99, 99, 5, 5, 5, 5]), [1, 1, 3, 3, 3, 4, 4, 4, 4, 1]);
        assert_eq!(counts(Metric::InFlight, 1, &[25, 25, 5, 25, 25, 5]), [1; 6]);
        assert_eq!(counts(Metric::Rps, 1, &[20, 20, 20, 20]), [1, 1, 1, 2]);
    }

    #[test]
    fn it_wakes_at_once_and_sleeps_only_when_idle() {
        assert_eq!(counts(Metric::Rps, 0, &[0, 1, 1, 0, 0, 0, 0, 1]), [0, 1, 1, 1, 1, 0, 0, 1]);
    }
}
