//! Quantities rounded for people to read.

/// Three significant digits.
pub fn rounded(number: f64) -> String {
    let size = number.abs();
    let decimals = if size == 0.0 {
        0.0
    } else {
        (2.0 - (size * 1.0005).log10().floor()).clamp(0.0, 12.0)
    };
    format!("{number:.*}", decimals as usize)
}

fn scaled(number: f64, base: f64, units: &[&str]) -> String {
    let mut power = 0;
    while power + 1 < units.len() && number.abs() >= 999.5 * base.powi(power as i32) {
        power += 1;
    }
    let digits = if power == 0 && number.fract() == 0.0 {
        number.to_string()
    } else {
        rounded(number / base.powi(power as i32))
    };
    format!("{digits}{}", units[power])
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"])
}

pub fn flops(flops: f64) -> String {
    scaled(
        flops,
        1000.0,
        &[" FLOP", " kFLOP", " MFLOP", " GFLOP", " TFLOP", " PFLOP", " EFLOP"],
    )
}

pub fn byte_rate(rate: f64) -> String {
    scaled(rate, 1000.0, &[" B/s", " kB/s", " MB/s", " GB/s", " TB/s"])
}

pub fn count(count: f64) -> String {
    scaled(count, 1000.0, &["", "k", "M", "B", "T"])
}

pub fn seconds(seconds: f64) -> String {
    match seconds.abs() {
        0.0 => "0".to_owned(),
        size if size < 600.0 => scaled(seconds * 1e9, 1000.0, &[" ns", " us", " ms", " s"]),
        size if size < 7200.0 => format!("{} min", rounded(seconds / 60.0)),
        size if size < 172_800.0 => format!("{} h", rounded(seconds / 3600.0)),
        _ => format!("{} days", rounded(seconds / 86_400.0)),
    }
}

pub fn dollars(dollars: f64) -> String {
    match dollars {
        1000.0.. => format!("${}", grouped(dollars.round() as u64)),
        0.1.. => format!("${dollars:.2}"),
        _ => format!("${}", rounded(dollars)),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// An exact count with thousands separators.
pub fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// `2x3x224x224`, as `--shape` takes it.
pub fn shape(dims: &[u64]) -> String {
    if dims.is_empty() {
        return "scalar".to_owned();
    }
    dims.iter().map(u64::to_string).collect::<Vec<_>>().join("x")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_digits_and_the_right_unit() {
        assert_eq!(bytes(512), "512 B");
        assert_eq!(bytes(85_017_493_504), "79.2 GiB");
        assert_eq!(seconds(0.000_999_9), "1.00 ms");
        assert_eq!(seconds(259_200.0), "3.00 days");
        assert_eq!(count(8_030_261_248.0), "8.03B");
        assert_eq!(dollars(1_234_567.8), "$1,234,568");
        assert_eq!(dollars(0.010_64), "$0.0106");
    }
}
