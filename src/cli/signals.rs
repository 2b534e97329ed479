//! Ctrl-C and SIGTERM.

/// From now on, a signal ends the process without leaving half-written files. Ctrl-C first asks `stop_search`, and
/// the process goes on if that returns true.
#[cfg(unix)]
pub fn handle(stop_search: impl Fn() -> bool + Send + 'static) {
    use signal_hook::consts::{SIGINT, SIGTERM};

    // Without handlers, a signal still ends the process.
    let Ok(mut signals) = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]) else {
        return;
    };
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().find(|&signal| signal != SIGINT || !stop_search()) {
            crate::files::abandon_writes(|| drop(signal_hook::low_level::emulate_default_handler(signal)));
        }
    });
}

/// Here Ctrl-C can only set a flag, which a thread watches.
#[cfg(not(unix))]
pub fn handle(stop_search: impl Fn() -> bool + Send + 'static) {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    let is_pressed = Arc::new(AtomicBool::new(false));
    let _ = signal_hook::flag::register(signal_hook::consts::SIGINT, is_pressed.clone());
    std::thread::spawn(move || {
        while !is_pressed.swap(false, Ordering::Relaxed) || stop_search() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        crate::files::abandon_writes(|| std::process::exit(130));
    });
}
