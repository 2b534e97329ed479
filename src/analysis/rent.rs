//! What a cluster costs: by the hour.

use crate::cluster::{Cluster, DeviceKind};
use crate::evidence::deviation;
use crate::graph::{Figure, Guesses, Influence};
use crate::units::show;

/// Assumed: nine in ten rates that people pay lie within this share of the catalogue's.
const PRICE_SPREAD: f64 = 0.4;

/// Of the logarithm of the rent. A price that the user gives has none.
pub fn price_deviation(cluster: &Cluster) -> f64 {
    let is_guessed = cluster.main().device.entry.price_date.is_some();
    if is_guessed { deviation(PRICE_SPREAD) } else { 0.0 }
}

/// The rent of the whole cluster, if every accelerator has a price.
pub fn per_hour(cluster: &Cluster, guesses: &mut Guesses) -> Option<f64> {
    let mut total = 0.0;
    for (index, member) in cluster.members.iter().enumerate() {
        let device = &member.device;
        let is_main = index == cluster.main_index();
        let is_included = !is_main && device.kind == DeviceKind::Cpu;
        let price = device.price_per_hour.or(is_included.then_some(0.0))?;
        if let Some(date) = &device.entry.price_date {
            let (each, name, origin) = match cluster.instance {
                Some(instance) => (price * instance.count as f64, &instance.name, "its on-demand rate"),
                None => (price, &device.name, "a median of rates"),
            };
            let each = show::dollars(each);
            let subject = if is_main {
                "price".to_owned()
            } else {
                format!("{name} price")
            };
            let doubt = if device.is_unconfirmed("price_per_hour") {
                ", which no source confirms"
            } else {
                ""
            };
            let message =
                format!("{each} an hour for each {name} is {origin} from {date}{doubt}; set yours with --price");
            guesses.add_moving(subject, message, Some(Influence::on(Figure::Cost, PRICE_SPREAD)));
        }
        total += price * member.count as f64;
    }
    Some(total)
}
