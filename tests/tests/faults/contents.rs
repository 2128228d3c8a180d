//! What the workload keeps in a guest: a few files whose every byte follows from a version.

use std::ops::Range;

use coppice_client::Command;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::model::{Broken, Verdict};

/// Zero is an empty file.
pub type Version = u64;
/// A version for each file, and last the tally's.
pub type Contents = [Version; TALLY + 1];

pub const FILES: Range<usize> = 0..TALLY;
/// Every command prints it and replaces it, so one that ran twice, or on a second copy of the
/// sandbox, gives itself away.
pub const TALLY: usize = 5;
const ON_DISK: usize = 3;
const NOISE_BYTES: usize = 12 << 10;

pub fn path(slot: usize) -> String {
    format!("{}/slot-{slot}", if slot < ON_DISK { "/var/tmp" } else { "/dev/shm" })
}

pub fn bytes(version: Version) -> String {
    if version == 0 {
        return String::new();
    }
    let mut noise = vec![0; NOISE_BYTES];
    SmallRng::seed_from_u64(version).fill_bytes(&mut noise);
    format!("{version}:{}", hex::encode(noise))
}

/// Prints these files, the disk's past the guest's cache, and swaps the tally for `token`.
pub fn command(slots: Range<usize>, token: Version, is_first: bool) -> Command {
    let (tally, mut script) = (path(TALLY), String::new());
    if is_first {
        script.extend(FILES.map(|slot| format!(": >> {}; ", path(slot))));
        script += &format!("[ -e {tally} ] || echo 0 > {tally}; ");
    }
    for slot in slots {
        let direct = if slot < ON_DISK { "iflag=direct" } else { "" };
        script += &format!("dd if={} bs=64K status=none {direct}; echo; ", path(slot));
    }
    script += &format!("read -r old < {tally}; echo {token} 1<> {tally}; echo $old");
    Command::argv(["/bin/sh", "-ec", &script]).id(format!("c{token}"))
}

/// The versions that [`command`] found, by slot.
pub fn read(slots: Range<usize>, output: &str) -> Verdict<Vec<(usize, Version)>> {
    let wrong = |slot, line: &str| {
        Broken::WrongBytes.because(format!("slot {slot} has {} bytes: {line:.60?}", line.len()))
    };
    let mut lines = output.lines();
    let mut found = Vec::new();
    for slot in slots {
        let line = lines.next().ok_or_else(|| wrong(slot, ""))?;
        let version = line.split(':').next().and_then(|it| it.parse().ok()).unwrap_or(0);
        if line != bytes(version) {
            return Err(wrong(slot, line));
        }
        found.push((slot, version));
    }
    let line = lines.next().unwrap_or_default();
    found.push((TALLY, line.parse().map_err(|_| wrong(TALLY, line))?));
    Ok(found)
}
