//! What a cluster costs: by the hour.

use crate::cluster::{Cluster, DeviceKind};

use crate::graph::Guesses;

use crate::units::show;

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
            guesses.add(
                if is_main {
                    "price".to_owned()
                } else {
                    format!("{name} price")
                },
                format!("{each} an hour for each {name} is {origin} from {date}; set yours with --price"),
            );
            device.guess_if_unconfirmed("price_per_hour", guesses);
        }
        total += price * member.count as f64;
    }
    Some(total)
}
