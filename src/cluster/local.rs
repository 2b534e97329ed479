//! The local machine: its CPU, and each GPU that the catalogue knows.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::{Cluster, Device, DeviceEntry, DeviceKind, Member, catalogue};
use crate::graph::DType;
use crate::units::{ByteRate, ByteSize, FlopRate, show};

/// What one core can stream from DRAM, and what a socket's channels carry at most. No system call reports either.
const BANDWIDTH_PER_CORE: f64 = 12e9;
const MOST_BANDWIDTH: f64 = 150e9;
/// For systems that report no clock.
const DEFAULT_HERTZ: f64 = 2.5e9;
/// What stands before the CPU's name in its `source`.
const DETECTED: &str = "detected: ";

/// Two fused multiply-add units of the widest vector that the CPU has.
fn flops_per_cycle() -> f64 {
    #[cfg(target_arch = "x86_64")]
    for (has, flops) in [
        (is_x86_feature_detected!("avx512f"), 64.0),
        (is_x86_feature_detected!("fma"), 32.0),
    ] {
        if has {
            return flops;
        }
    }
    16.0
}

/// An instruction that sums four products of bytes in each lane, as fast as a multiply-add of one fp32 number.
fn has_byte_products() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512vnni") || is_x86_feature_detected!("avxvnni");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("dotprod");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

pub fn cpu() -> Device {
    let wanted = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing().with_frequency())
        .with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted).ok();
    let cpus = system.as_ref().map_or(&[][..], System::cpus);
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = System::physical_core_count().unwrap_or(allowed).clamp(1, allowed) as f64;
    // The rated clock, where there is one: the current clock changes from one run to the next.
    let rated_khz = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq").ok();
    let rated = rated_khz
        .and_then(|text| text.trim().parse::<f64>().ok())
        .map(|khz| khz * 1e3);
    let reported = cpus
        .iter()
        .map(|cpu| (cpu.frequency() as f64 / 100.0).round() * 1e8)
        .reduce(f64::max);
    let hertz = rated.or(reported).filter(|&hertz| hertz > 1e8).unwrap_or(DEFAULT_HERTZ);
    let memory = system.as_ref().map(|system| {
        system
            .cgroup_limits()
            .map_or(u64::MAX, |limits| limits.total_memory)
            .min(system.total_memory())
    });
    let flops = cores * hertz * flops_per_cycle();
    let of_bytes = has_byte_products().then_some((DType::Int8, FlopRate(4.0 * flops)));
    let entry = DeviceEntry {
        name: Some("host".to_owned()),
        kind: Some(DeviceKind::Cpu),
        memory: memory.map(ByteSize),
        bandwidth: Some(ByteRate((cores * BANDWIDTH_PER_CORE).min(MOST_BANDWIDTH))),
        peak: Some([(DType::Fp32, FlopRate(flops))].into_iter().chain(of_bytes).collect()),
        cores: Some(cores as u64),
        source: cpus.first().map(|cpu| format!("{DETECTED}{}", cpu.brand().trim())),
        ..DeviceEntry::default()
    };
    entry.into_device().expect("the entry is complete")
}

fn read_each(folder: &str, file: &str) -> Vec<String> {
    let mut paths: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
        .iter()
        .filter_map(|path| std::fs::read_to_string(path.join(file)).ok())
        .collect()
}

fn gpu_names() -> Vec<String> {
    let model_of = |text: &String| {
        text.lines()
            .find_map(|line| line.strip_prefix("Model:"))
            .map(str::to_owned)
    };
    let mut names: Vec<String> = read_each("/proc/driver/nvidia/gpus", "information")
        .iter()
        .filter_map(model_of)
        .collect();
    // Windows and WSL have no such folder.
    if names.is_empty() && (cfg!(windows) || Path::new("/dev/dxg").exists()) {
        let query = Command::new("nvidia-smi")
            .args(["--query-gpu=name", "--format=csv,noheader"])
            .stdin(Stdio::null())
            .output();
        if let Some(output) = query.ok().filter(|output| output.status.success()) {
            names.extend(String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned));
        }
    }
    names.extend(read_each("/sys/bus/pci/drivers/amdgpu", "product_name"));
    names.iter().map(|name| name.trim().to_owned()).collect()
}

pub fn detect() -> Cluster {
    let (cpu, mut names) = (cpu(), gpu_names());
    // An Apple chip has one name for its CPU and its GPU.
    let brand = cpu
        .entry
        .source
        .as_deref()
        .and_then(|source| source.strip_prefix(DETECTED));
    names.extend(brand.filter(|brand| brand.starts_with("Apple ")).map(str::to_owned));
    with_gpus(cpu, &names)
}

fn with_gpus(cpu: Device, gpu_names: &[String]) -> Cluster {
    let (peak, bandwidth) = (
        show::flops(cpu.vector_flops_per_second()),
        show::byte_rate(cpu.bandwidth),
    );
    let memory = cpu.memory;
    let mut cluster = Cluster::of(cpu);
    for name in gpu_names {
        let reported = name.trim_end_matches(" OAM");
        let Some(mut device) = catalogue::reporting_as(reported).and_then(|entry| entry.clone().into_device().ok())
        else {
            cluster.guesses.add(
                name,
                "this local GPU is not in the catalogue, and is skipped; describe it in a cluster file",
            );
            continue;
        };
        if let Some(bytes) = memory.filter(|_| device.shares_memory()) {
            device.set_host_memory(bytes);
            let usable = show::bytes(device.memory.unwrap_or(0));
            let message = format!("taken to be the chip's largest GPU, and to get {usable} of this machine's memory");
            cluster.guesses.add(&device.name, message);
        }
        match cluster
            .members
            .iter_mut()
            .find(|member| member.device.name == device.name)
        {
            Some(member) => member.count += 1,
            None => cluster.members.push(Member {
                device: Arc::new(device),
                count: 1,
            }),
        }
    }
    if cluster.members.len() == 1 {
        cluster.guesses.add(
            "host",
            format!(
                "this machine's CPU is rated at {peak}/s and {bandwidth}, from its cores and clock; `dryfit calibrate` \
             measures it"
            ),
        );
    }
    cluster
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_gpus_lead_and_strangers_are_listed() {
        let names = ["NVIDIA L4", "NVIDIA L2", "NVIDIA L4"].map(String::from);
        let cluster = with_gpus(cpu(), &names);
        assert_eq!((cluster.main().device.name(), cluster.main().count), ("l4", 2));
        assert!(cluster.guesses.has("NVIDIA L2"));
    }

    #[test]
    fn only_bytes_are_multiplied_faster_than_fp32() {
        let cpu = cpu();
        let speed = |dtype| cpu.flops_per_second(dtype) / cpu.flops_per_second(DType::Fp32);
        let of_bytes = if has_byte_products() { 4.0 } else { 1.0 };
        assert_eq!(
            [DType::Int8, DType::Uint8, DType::Bf16].map(speed),
            [of_bytes, of_bytes, 1.0]
        );
    }

    #[test]
    fn a_mac_gives_its_gpu_a_share_of_the_memory_that_it_has() {
        let cpu = Device {
            memory: Some(64 << 30),
            ..cpu()
        };
        let cluster = with_gpus(cpu, &["Apple M2 Max".to_owned()]);
        assert_eq!(
            (cluster.main().device.name(), cluster.main().device.memory),
            ("m2-max", Some(48 << 30))
        );
        assert!(cluster.host().is_unified);
    }
}
