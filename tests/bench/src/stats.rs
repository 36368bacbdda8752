//! Order statistics.

use lab::{Value, json};

/// Measurements of one thing, sorted. There is at least one.
pub struct Samples(Vec<f64>);

impl Samples {
    /// By nearest rank, so that it is always a value that was measured.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        let length = self.0.len();
        self.0[(length - 1) / 2].midpoint(self.0[length / 2])
    }

    pub fn quartiles(&self) -> [f64; 2] {
        [25, 75].map(|percent| self.percentile(percent))
    }

    /// Half the distance between the quartiles.
    pub fn spread(&self) -> f64 {
        let [low, high] = self.quartiles();
        (high - low) / 2.0
    }

    pub fn max(&self) -> f64 {
        self.percentile(100)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn json(&self) -> Value {
        json!({
            "count": self.count(),
            "median": self.median(),
            "quartiles": self.quartiles(),
            "p99": self.percentile(99),
            "max": self.max(),
        })
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        assert!(!values.is_empty(), "nothing was measured");
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples: Samples = (1..=200).rev().map(f64::from).collect();
        assert_eq!(samples.median(), 100.5);
        assert_eq!(samples.quartiles(), [50.0, 150.0]);
        assert_eq!(samples.percentile(99), 198.0);
        assert_eq!(samples.max(), 200.0);
    }

    #[test]
    fn one_sample_is_every_percentile() {
        let samples = Samples::from_iter([3.0]);
        assert_eq!((samples.median(), samples.percentile(0)), (3.0, 3.0));
        assert_eq!(samples.spread(), 0.0);
    }
}
