//! What this process uses, read when it is scraped.

use std::fs;

use metrics::gauge;

pub fn measure() {
    if let Some(kib) = number_after("/proc/self/status", "VmRSS:") {
        gauge!("coppice_process_resident_bytes").set(kib * 1024.0);
    }
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        gauge!("coppice_process_descriptors").set(descriptors.count() as f64);
    }
    if let Some(limit) = number_after("/proc/self/limits", "Max open files") {
        gauge!("coppice_process_descriptor_limit").set(limit);
    }
}

fn number_after(path: &str, label: &str) -> Option<f64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
