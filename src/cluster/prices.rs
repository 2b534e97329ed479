//! The user's prices.

use std::sync::Arc;

use super::{Cluster, DeviceKind, catalogue, instances};
use crate::error::{Located, Result, bail, ensure};
use crate::names;
use crate::units::parse_number;

const MOST_DOLLARS: f64 = 1e9;

/// Dollars an hour, by the name of a device or an instance type. The empty name stands for any other device.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Prices(Vec<(String, u64)>);

impl Prices {
    pub fn for_all(dollars: Option<f64>) -> Self {
        Self(
            dollars
                .map(|dollars| (String::new(), dollars.to_bits()))
                .into_iter()
                .collect(),
        )
    }

    /// Reads `2.5` or `h100-sxm=2.5`, and gives the price that it replaces.
    pub fn add(&mut self, text: &str) -> Result<Option<f64>> {
        let (name, number) = text.rsplit_once('=').unwrap_or(("", text));
        let dollars = parse_number(number.trim().trim_start_matches('$'))
            .map_err(|error| error.or_help("write it like `2.49`, or `h100-sxm=2.49`"))?;
        ensure!(dollars < MOST_DOLLARS, "`{text}` is too large");
        let earlier = self.of(name);
        self.0.retain(|(known, _)| names::fold(known) != names::fold(name));
        self.0.push((name.trim().to_owned(), dollars.to_bits()));
        Ok(earlier.filter(|&earlier| earlier != dollars))
    }

    /// Refuses two prices for one thing in one place. Only a later place, such as a flag after a file, may replace one.
    pub fn check_together(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let mut prices = Self::default();
        for text in texts {
            let text = text.as_ref();
            if let Some(earlier) = prices.add(text).at(|| "--price")? {
                bail!(
                    "--price is given as {earlier} and again as `{text}`",
                    help("give each device its own with --price NAME=DOLLARS, as in --price h100-sxm=2")
                );
            }
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, bits)| (name.as_str(), f64::from_bits(*bits)))
    }

    fn of(&self, name: &str) -> Option<f64> {
        self.iter()
            .find(|(known, _)| names::fold(known) == names::fold(name))
            .map(|(_, dollars)| dollars)
    }

    /// Those that still hold on other hardware.
    pub fn named(&self) -> Self {
        Self(self.0.iter().filter(|(name, _)| !name.is_empty()).cloned().collect())
    }
}

impl Cluster {
    pub(super) fn set_prices(&mut self, prices: &Prices) {
        let is_own_instance = |name| {
            instances::find(name)
                .zip(self.instance)
                .filter(|(a, b)| a.name == b.name)
        };
        let of_instance = prices
            .iter()
            .find_map(|(name, dollars)| Some(dollars / is_own_instance(name)?.0.count as f64));
        let (main, mut is_used) = (self.main_index(), false);
        for (index, member) in self.members.iter_mut().enumerate() {
            // An accelerator's rent includes its host.
            let bare = prices
                .of("")
                .filter(|_| index == main || member.device.kind != DeviceKind::Cpu);
            if let Some(price) = of_instance.or(prices.of(&member.device.name)).or(bare) {
                let device = Arc::make_mut(&mut member.device);
                device.price_per_hour = Some(price);
                device.entry.price_date = None;
                is_used = true;
            }
        }
        // Searches and sweeps pass one list to many clusters, so a price for other known hardware is no mistake.
        let own = || self.members.iter().map(|member| member.device.name.as_str());
        for (name, _) in prices.named().iter() {
            let is_known = own().any(|own| names::fold(own) == names::fold(name))
                || catalogue::find(name).is_some()
                || instances::find(name).is_some();
            if !is_known || !is_used {
                let near = names::nearest(name, own()).or(names::nearest(name, catalogue::names()));
                let near = near.filter(|_| !is_known);
                let advice = near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default();
                self.warnings
                    .push(format!("--price {name} names no device of this cluster{advice}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn priced(spec: &str, texts: &[&str]) -> Cluster {
        let (mut cluster, mut prices) = (Cluster::from_spec(spec).unwrap(), Prices::default());
        texts.iter().for_each(|text| _ = prices.add(text).unwrap());
        cluster.set_prices(&prices);
        cluster
    }

    #[test]
    fn the_most_particular_price_holds() {
        let prices = ["p5.48xlarge=$40", "H100-SXM=2", "1"];
        let rent = |spec| priced(spec, &prices).main().device.price_per_hour;
        assert_eq!(
            ["2xp5.48xlarge", "2xh100-sxm", "2xt4"].map(rent),
            [5.0, 2.0, 1.0].map(Some)
        );
    }

    #[test]
    fn a_price_for_nothing_gets_a_warning() {
        assert!(priced("t4", &["t4=1", "l4=2"]).warnings.is_empty());
        assert_eq!(priced("t4", &["l4=2"]).warnings.len(), 1);
        assert!(priced("t4", &["t4=1", "h100-smx=2"]).warnings[0].ends_with("`h100-sxm`?"));
    }
}
