//! What a hypervisor's process uses of the host.

use std::fs;

use coppice_proto::internal::Use;

const PAGE_BYTES: u64 = 4096;

/// `None` if the process has gone.
pub fn of(pid: u32, sandbox_id: String) -> Option<Use> {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
    let field = |text: &str, index| text.split_whitespace().nth(index)?.parse::<u64>().ok();
    let (pages, stat) = (read("statm")?, read("stat")?);
    let (resident, file_backed) = (field(&pages, 1)?, field(&pages, 2)?);
    let after_name = stat.rsplit_once(')')?.1;
    let (user, system) = (field(after_name, 11)?, field(after_name, 12)?);
    let private_bytes = resident.saturating_sub(file_backed) * PAGE_BYTES;
    Some(Use { sandbox_id, private_bytes, cpu_ticks: user + system })
}
