//! A sum of doubles that does not depend on their order, so that a rerun gives the same digest.

use serde::{Deserialize, Serialize};

/// A double has 53 bits, so a bin has room for 2^42 of them.
const BIN_BITS: i32 = 32;
/// The power of two that the lowest bit of any double stands for.
const LEAST_EXPONENT: i32 = -1074;

/// Each bin counts units of 2^(32 × its number − 1074), exactly.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ExactSum(Vec<(i32, i128)>);

impl ExactSum {
    /// The value must be finite.
    pub fn add(&mut self, value: f64) {
        let (exponent, fraction) = ((value.to_bits() >> 52 & 0x7ff) as i32, i128::from(value.to_bits() % (1 << 52)));
        let (place, units) = if exponent == 0 { (0, fraction) } else { (exponent - 1, fraction | 1 << 52) };
        self.add_to(place / BIN_BITS, if value < 0.0 { -units } else { units } << (place % BIN_BITS));
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|(bin, units)| self.add_to(bin, units));
    }

    fn add_to(&mut self, bin: i32, units: i128) {
        match self.0.iter_mut().find(|(own, _)| *own == bin) {
            Some((_, total)) => *total += units,
            None => self.0.push((bin, units)),
        }
    }

    /// Within one unit in the last place of the true sum.
    pub fn value(mut self) -> f64 {
        self.0.sort_unstable();
        let Some((mut bin, mut units)) = self.0.pop() else { return 0.0 };
        // Brings the total down to the lower bins for as long as it fits. What is then left is far below its last place.
        while let Some(&(lower, more)) = self.0.last() {
            if lower == bin {
                units += more;
                self.0.pop();
            } else if units.unsigned_abs() >> (126 - BIN_BITS) == 0 {
                (bin, units) = (bin - 1, units << BIN_BITS);
            } else {
                let shrunk = |&(lower, more): &(i32, i128)| more >> (BIN_BITS * (bin - lower)).min(127);
                units += self.0.iter().map(shrunk).sum::<i128>();
                break;
            }
        }
        // In two steps, since the power alone may be out of range.
        let exponent = bin * BIN_BITS + LEAST_EXPONENT;
        units as f64 * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: &[f64]) -> f64 {
        let mut sum = ExactSum::default();
        values.iter().for_each(|&value| sum.add(value));
        sum.value()
    }

    #[test]
    fn nothing_is_lost_to_a_large_neighbour_or_to_order() {
        assert_eq!(sum(&[1e300, 0.1, -1e300]), 0.1);
        assert_eq!(sum(&[0.1; 10]), 1.0);
        for value in [0.0, 5e-324, -19.99, f64::MAX, f64::MIN_POSITIVE] {
            assert_eq!(sum(&[value]), value);
        }
        let mut random = fastrand::Rng::with_seed(1);
        let mut values: Vec<f64> = (0..1000).map(|_| (random.f64() - 0.5) * 10f64.powi(random.i32(-30..30))).collect();
        let first = sum(&values);
        random.shuffle(&mut values);
        assert_eq!(sum(&values), first);
        assert!((first / values.iter().sum::<f64>() - 1.0).abs() < 1e-12);
    }
}
