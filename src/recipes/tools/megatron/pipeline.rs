//! How Megatron deals layers to the chunks of a pipeline.

use crate::error::Result;
use crate::recipes::draft::{Pairs, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::reading::Reading;

const LAYOUT: &str = "pipeline_model_parallel_layout";

/// The chunks in a layout such as `Et*3|(tt|)*29,m|L`.
fn count_chunks(layout: &str) -> u64 {
    let bars = |text: &str| text.matches('|').count() as u64;
    let groups = layout.split('(').skip(1).filter_map(|rest| {
        let (group, after) = rest.split_once(")*")?;
        let times: u64 = after.split(|next: char| !next.is_ascii_digit()).next()?.parse().ok()?;
        Some(bars(group).saturating_mul(times.saturating_sub(1)))
    });
    groups.fold(bars(layout) + 1, u64::saturating_add)
}

pub fn read(reading: &mut Reading<'_>, keys: &Keys, layers: u64) -> Result<()> {
    let stages = keys.count("pipeline_model_parallel_size")?.unwrap_or(1);
    let ends = ["embedding", "loss"].map(|end| keys.is_on(&format!("account_for_{end}_in_pipeline_split")));
    let ends = ends
        .into_iter()
        .map(|is_on| is_on.map(u64::from))
        .sum::<Result<u64>>()?;
    let of_layers = keys
        .count("num_layers_per_virtual_pipeline_stage")?
        .map(|each| (layers + ends) / each);
    let chunks = keys.text(LAYOUT).map(|layout| count_chunks(&layout)).or(of_layers);
    let each = keys
        .count("num_virtual_stages_per_pipeline_rank")?
        .or(chunks.map(|chunks| chunks / stages));
    let settings = &mut reading.stated.settings;
    settings.pp = Some(stages);
    settings.virtual_stages = each.filter(|&each| each > 1 && stages > 1);
    if keys.get(&format!("{LAYOUT}|decoder_*_pipeline_num_layers")).is_some() {
        reading.guess(
            "layout",
            "the layers are dealt to the chunks as dryfit balances them, and not as given",
        );
    }
    Ok(())
}

pub fn write(plan: &Plan<'_>, options: &mut Pairs) {
    options.size("--pipeline-model-parallel-size", plan.pp());
    let (each, layers) = (plan.settings.virtual_stages.unwrap_or(1), plan.layers_by_chunk);
    if layers.iter().all(|&count| count == layers[0]) {
        let per_chunk = plan.architecture.layer_count() / plan.pp() / each;
        options.set(
            "--num-layers-per-virtual-pipeline-stage",
            (each > 1).then_some(per_chunk.max(1)),
        );
        return;
    }
    let chunks: Vec<String> = layers
        .iter()
        .map(|&count| if count > 0 { format!("t*{count}") } else { String::new() })
        .collect();
    let predictions = plan.architecture.prediction_layers() * u64::from(plan.settings.multi_token == Some(true));
    let layout = format!("E{}{}L", chunks.join("|"), "m".repeat(predictions as usize));
    options.set("--pipeline-model-parallel-layout", layout);
}

#[cfg(test)]
mod tests {
    /// The example in Megatron's own source has 32.
    #[test]
    fn a_group_repeats_its_chunks() {
        assert_eq!(super::count_chunks("Ettt|(tt|)*29,m|L"), 32);
    }
}
