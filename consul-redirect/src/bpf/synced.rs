//! Brings a kernel map to a wanted content, by difference.

use std::{collections::BTreeMap, io::ErrorKind, thread, time::Duration};

use anyhow::{Context as _, Result};
use aya::{
    Pod,
    maps::{LpmTrie, MapData, MapError, PerCpuHashMap, PerCpuValues, lpm_trie::Key},
    util::nr_cpus,
};

use super::repairs::{Repair, Repairs};

/// The three things that a [`SyncedMap`] does to a map.
pub(crate) trait Store {
    type Key: Copy + Ord;
    type Value: Copy + PartialEq;

    fn read(&self) -> Result<BTreeMap<Self::Key, Self::Value>, MapError>;
    fn put(&mut self, key: Self::Key, value: Self::Value) -> Result<(), MapError>;
    fn delete(&mut self, key: Self::Key) -> Result<(), MapError>;
}

/// A map, and what it is believed to hold.
pub(crate) struct SyncedMap<S: Store> {
    name: &'static str,
    store: S,
    known: BTreeMap<S::Key, S::Value>,
}

impl<S: Store> SyncedMap<S> {
    pub(crate) fn new(name: &'static str, store: S) -> Result<Self> {
        let known = read(name, &store)?;
        Ok(Self { name, store, known })
    }

    pub(crate) fn get(&self, key: &S::Key) -> Option<&S::Value> {
        self.known.get(key)
    }

    pub(crate) fn len(&self) -> usize {
        self.known.len()
    }

    /// Notes a repair if someone else has changed the map. The next write puts it right.
    pub(crate) fn audit(&mut self, repairs: &mut Repairs) -> Result<()> {
        let actual = read(self.name, &self.store)?;
        if std::mem::replace(&mut self.known, actual) != self.known {
            repairs.note(Repair::Entry, format_args!("map {} was altered", self.name));
        }
        Ok(())
    }

    /// Writes each entry that differs, in one update each.
    pub(crate) fn write(&mut self, wanted: &BTreeMap<S::Key, S::Value>) -> Result<()> {
        (wanted.iter()).try_for_each(|(&key, &value)| self.set(key, Some(value)))
    }

    /// Deletes each entry that is not wanted.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&S::Key) -> bool) -> Result<()> {
        let unwanted = Vec::from_iter(self.known.keys().copied().filter(|key| !is_wanted(key)));
        unwanted.into_iter().try_for_each(|key| self.set(key, None))
    }

    /// Writes or deletes one entry, if it differs.
    pub(crate) fn set(&mut self, key: S::Key, value: Option<S::Value>) -> Result<()> {
        match value {
            _ if self.known.get(&key) == value.as_ref() => {}
            Some(value) => {
                waiting_for_memory(|| self.store.put(key, value))
                    .with_context(|| format!("cannot write to map {}", self.name))?;
                self.known.insert(key, value);
            }
            None => match self.store.delete(key) {
                Err(error) if !is_kind(&error, ErrorKind::NotFound) => {
                    return Err(error)
                        .with_context(|| format!("cannot delete from map {}", self.name));
                }
                _ => drop(self.known.remove(&key)),
            },
        }
        Ok(())
    }
}

fn read<S: Store>(name: &str, store: &S) -> Result<BTreeMap<S::Key, S::Value>> {
    store
        .read()
        .with_context(|| format!("cannot read map {name}"))
}

/// Repeats an update of a map for as long as it finds no memory, up to half a second.
///
/// The kernel takes elements from a small pool that it refills in the background. Thousands of updates
/// in a row can drain that, however much memory is free.
pub(crate) fn waiting_for_memory(
    mut update: impl FnMut() -> Result<(), MapError>,
) -> Result<(), MapError> {
    for milliseconds in [1, 2, 4, 8, 16, 32, 64, 128, 256] {
        match update() {
            Err(error) if is_kind(&error, ErrorKind::OutOfMemory) => {
                thread::sleep(Duration::from_millis(milliseconds));
            }
            result => return result,
        }
    }
    update()
}

fn is_kind(error: &MapError, kind: ErrorKind) -> bool {
    matches!(error, MapError::SyscallError(call) if call.io_error.kind() == kind)
}

/// Only the keys are ours. The programs count in the values.
impl<K: Pod + Ord, V: Pod + Default> Store for PerCpuHashMap<MapData, K, V> {
    type Key = K;
    type Value = ();

    fn read(&self) -> Result<BTreeMap<K, ()>, MapError> {
        self.keys().map(|key| Ok((key?, ()))).collect()
    }

    fn put(&mut self, key: K, (): ()) -> Result<(), MapError> {
        let cpus = nr_cpus().map_err(|(_, error)| error)?;
        self.insert(key, PerCpuValues::try_from(vec![V::default(); cpus])?, 0)
    }

    fn delete(&mut self, key: K) -> Result<(), MapError> {
        self.remove(&key)
    }
}

/// A set of prefixes, each as its data and its length in bits.
impl<K: Pod + Ord> Store for LpmTrie<MapData, K, u8> {
    type Key = (K, u32);
    type Value = ();

    fn read(&self) -> Result<BTreeMap<(K, u32), ()>, MapError> {
        self.keys()
            .map(|key| key.map(|key| ((key.data(), key.prefix_len()), ())))
            .collect()
    }

    fn put(&mut self, (data, bits): (K, u32), (): ()) -> Result<(), MapError> {
        self.insert(&Key::new(bits, data), 1, 0)
    }

    fn delete(&mut self, (data, bits): (K, u32)) -> Result<(), MapError> {
        self.remove(&Key::new(bits, data))
    }
}
