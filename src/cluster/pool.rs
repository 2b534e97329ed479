//! Transfers between two pools of devices, such as those that read prompts and those that decode.

use super::{Cluster, Constant, Level};
use crate::units::Picos;

/// One end of a transfer.
#[derive(Debug, Clone, Copy)]
pub struct Pool<'a> {
    pub cluster: &'a Cluster,
    /// All the devices of the pool.
    pub devices: u64,
    /// Those among which the bytes are split.
    pub ranks: u64,
}

/// The way from one pool to another: the latency and the bytes a second at each end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Route([(f64, f64); 2]);

impl Route {
    /// The time to move `bytes` in all. The slower end sets it.
    pub fn time(&self, bytes: u64) -> Picos {
        let [from, to] = self.0.map(|(latency, rate)| latency + bytes as f64 / rate);
        Picos::from_seconds(from.max(to))
    }
}

impl Pool<'_> {
    pub fn route(self, to: Self) -> Route {
        // Only devices of one kind share a node.
        let is_alike = self.cluster.main().device.name == to.cluster.main().device.name;
        let together = is_alike.then_some(self.devices + to.devices);
        Route([self.end(together), to.end(together)])
    }

    /// `together` is the size of both pools, if they can lie in one network.
    fn end(self, together: Option<u64>) -> (f64, f64) {
        let levels = self.cluster.levels();
        let get = |constant| self.cluster.main().device.constants.get(constant);
        let holds = |level: &Level| together.unwrap_or(Level::UNBOUNDED) <= level.size;
        let joining = levels.iter().position(holds).unwrap_or(levels.len() - 1);
        let path = levels[..=joining].iter().filter(|level| level.size > 1);
        let slowest = path.map(|level| level.bandwidth).fold(f64::INFINITY, f64::min);
        let (latency, fraction) = match joining {
            0 => (0.0, get(Constant::SendFraction)),
            _ => (get(Constant::NetworkLatency), get(Constant::NetworkFraction)),
        };
        let rate = slowest * levels[joining].wiring.link_share() * fraction * self.ranks.max(1) as f64;
        (get(Constant::LinkLatency) + latency, rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Between two pools of this size, with two ranks at each end.
    fn gigabytes_a_second(from: &str, to: &str, devices: u64) -> f64 {
        let [from, to] = [from, to].map(|spec| Cluster::from_spec(spec).unwrap());
        let [from, to] = [&from, &to].map(|cluster| Pool {
            cluster,
            devices,
            ranks: 2,
        });
        1000.0 / from.route(to).time(1_000_000_000_000).seconds()
    }

    #[test]
    fn pools_meet_at_the_first_level_that_holds_both() {
        assert!((600.0..900.0).contains(&gigabytes_a_second("h100-sxm", "h100-sxm", 4)));
        assert!((80.0..100.0).contains(&gigabytes_a_second("h100-sxm", "h100-sxm", 8)));
        assert!((1200.0..1800.0).contains(&gigabytes_a_second("gb200", "gb200", 32)));
        // The L4's network has 12.5 GB/s for each device.
        assert!((20.0..25.0).contains(&gigabytes_a_second("h100-sxm", "l4", 2)));
    }
}
