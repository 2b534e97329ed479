//! Ends a long run whose current case hangs, or allocates without end.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// CPU time, since a busy machine stretches any other. It allows for a build without optimisation.
const MOST_MILLISECONDS: u64 = 20_000;
const MOST_MEMORY: u64 = 1 << 30;

pub struct Watchdog {
    is_fed: Arc<AtomicBool>,
}

impl Watchdog {
    /// Watches the process until the result is dropped.
    pub fn start(case: PathBuf) -> Self {
        let is_fed = Arc::new(AtomicBool::new(true));
        let watched = Arc::downgrade(&is_fed);
        std::thread::spawn(move || {
            let (mut system, id, mut fed_at) = (System::new().unwrap(), sysinfo::get_current_pid().unwrap(), 0);
            while let Some(is_fed) = watched.upgrade() {
                let wanted = ProcessRefreshKind::nothing().with_cpu().with_memory();
                system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
                let process = system.process(id).unwrap();
                if is_fed.swap(false, Ordering::Relaxed) {
                    fed_at = process.accumulated_cpu_time();
                }
                let (spent, memory) = (process.accumulated_cpu_time() - fed_at, process.memory());
                if spent > MOST_MILLISECONDS || memory > MOST_MEMORY {
                    eprintln!("{} has taken {spent} ms and {memory} bytes", case.display());
                    std::process::exit(1);
                }
                std::thread::sleep(Duration::from_millis(250));
            }
        });
        Self { is_fed }
    }

    pub fn feed(&self) {
        self.is_fed.store(true, Ordering::Relaxed);
    }
}
