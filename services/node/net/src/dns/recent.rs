use std::collections::HashMap;
use std::hash::Hash;

/// A map that keeps the `capacity` keys written last, and at most as many older ones.
pub struct Recent<K, V> {
    capacity: usize,
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K: Eq + Hash, V> Recent<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, young: HashMap::new(), old: HashMap::new() }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.young.remove(key).or_else(|| self.old.remove(key))
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.remove(&key);
        if self.young.len() >= self.capacity {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(key, value);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.young.iter().chain(&self.old)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_keys_are_kept_and_the_size_is_bounded() {
        let mut recent = Recent::new(10);
        for key in 0..1000 {
            recent.insert(key, ());
            assert!(recent.iter().count() <= 20);
            assert!((0.max(key - 9)..=key).all(|key| recent.get(&key).is_some()));
        }
    }
}
