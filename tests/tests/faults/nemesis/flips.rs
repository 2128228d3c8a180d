//! Flips one bit of a layer.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use coppice_test_servers::{S3, output};
use coppice_tests::Party;
use rand::{RngExt, seq::IndexedRandom};

use super::Nemesis;
use crate::{survey::Records, world::NEMESIS};

#[derive(Clone, Copy, Debug)]
pub enum Replica {
    /// A whole layer on a node. Nothing is excused if the bucket has it too.
    Cached,
    /// What a node fetched from the bucket. Nothing is excused.
    Piece,
    Stored,
}

impl Nemesis {
    pub(super) fn flip(&mut self, replica: Replica, node: Party) -> Option<()> {
        let cache = self.cluster.daemon(node).directory().join("data/cache");
        if let Replica::Piece = replica {
            return self.flip_in(&cache.join("pieces"));
        }
        let (records, stored) = (Records::read(&self.cluster), self.cluster.layers());
        let key = |layer: &str| format!("layers/{layer}");
        let is_there = |layer: &String| match replica {
            Replica::Stored => stored.contains(&key(layer)),
            _ => cache.join(key(layer)).exists(),
        };
        let named = records.layers().map(|(_, layer)| layer).filter(|it| is_there(it));
        let layers: Vec<_> = named.filter(|it| !self.first_layers.contains(&key(it))).collect();
        let layer = *layers.choose(&mut self.random)?;

        let is_only_copy = matches!(replica, Replica::Stored) || !stored.contains(&key(layer));
        let users = records.layers().filter(|it| is_only_copy && it.1 == layer);
        let users: Vec<_> = users.map(|(id, _)| id.to_owned()).collect();
        self.world.note(NEMESIS, format_args!("  in {layer}, which damages {users:?}"));
        self.world.harm().damage(users);
        match replica {
            Replica::Stored => self.flip_in_bucket(&key(layer)),
            _ => self.flip_in(&cache.join(key(layer))),
        }
    }

    /// Through S3's API, since MinIO would notice a change to its files and serve nothing.
    fn flip_in_bucket(&mut self, key: &str) -> Option<()> {
        let file = self.cluster.daemon(Party::S3).directory().join("flipped");
        let transfer = |nemesis: &Self, flag| {
            let mut curl = nemesis.cluster.s3().curl(&format!("{}/{key}", S3::BUCKET));
            nemesis.cluster.machine(Party::S3).inside(|| output(curl.arg(flag).arg(&file))).ok()
        };
        transfer(self, "--output")?;
        self.flip_in(&file)?;
        transfer(self, "--upload-file")?;
        // If it was collected meanwhile, the upload has brought it back.
        if !Records::read(&self.cluster).layers().any(|(_, layer)| key.ends_with(layer)) {
            let mut curl = self.cluster.s3().curl(&format!("{}/{key}", S3::BUCKET));
            self.cluster.machine(Party::S3).inside(|| output(curl.arg("-XDELETE"))).ok()?;
        }
        Some(())
    }

    fn flip_in(&mut self, path: &Path) -> Option<()> {
        let file = File::options().read(true).write(true).open(path).ok()?;
        let length = Some(file.metadata().ok()?.len()).filter(|&it| it > 0)?;
        let (offset, mut byte) = (self.random.random_range(0..length), [0]);
        file.read_exact_at(&mut byte, offset).ok()?;
        file.write_all_at(&[byte[0] ^ 1 << self.random.random_range(0..8)], offset).ok()
    }
}
