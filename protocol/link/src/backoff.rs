//! The pauses between tries to link. They are random, so that a fleet does not come back all at once.

use std::time::Duration;

pub struct Backoff {
    first: Duration,
    longest: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, ceiling: first }
    }

    /// For a host that dials its coordinator over a network.
    pub fn of_a_network() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5))
    }

    /// From a half to the whole of a ceiling that doubles. A link that `lasted` a while starts it afresh.
    pub fn next(&mut self, lasted: Duration) -> Duration {
        let ceiling = if lasted > self.longest { self.first } else { self.ceiling };
        self.ceiling = self.longest.min(ceiling * 2);
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_differ() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
        let pauses = [0, 0, 0, 0, 9].map(|lasted| backoff.next(Duration::from_secs(lasted)).as_secs_f64());
        assert!(pauses.iter().zip([2.0, 4.0, 8.0, 8.0, 2.0]).all(|(pause, top)| (top / 2.0..=top).contains(pause)));
        assert!(pauses[2] != pauses[3]);
    }
}
