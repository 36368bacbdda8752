//! The ranges from which callers outside the node may reach each frontend.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::{LpmTrie, MapData};
use consul_redirect_ebpf::AllowedKey;

use crate::datapath::{Redirect, Repairs, mirror::Mirror};

type Trie = LpmTrie<MapData, AllowedKey, u8>;

pub struct Allowed {
    map: Mirror<Trie>,
    /// Each key, with its length in bits.
    wanted: BTreeMap<(AllowedKey, u32), ()>,
}

impl Allowed {
    pub fn new(trie: Trie) -> Result<Self> {
        Ok(Self {
            map: Mirror::new("allowed", trie)?,
            wanted: BTreeMap::new(),
        })
    }

    /// Adds the ranges of `redirects`. Others stay until [`Self::prune`], so that a change leaves
    /// no gap, unless the map is full.
    pub fn write<'a>(&mut self, redirects: impl Iterator<Item = &'a Redirect>) -> Result<()> {
        self.wanted = redirects.flat_map(keys).map(|key| (key, ())).collect();
        self.map.write(&self.wanted).or_else(|_| {
            self.prune()?;
            self.map.write(&self.wanted)
        })
    }

    pub fn prune(&mut self) -> Result<()> {
        self.map.prune(&self.wanted)
    }

    pub fn audit(&mut self, repairs: &mut Repairs) -> Result<()> {
        self.map.audit(repairs)
    }
}

fn keys(redirect: &Redirect) -> impl Iterator<Item = (AllowedKey, u32)> {
    redirect.allow_from.iter().map(|net| {
        let key = AllowedKey {
            frontend: redirect.frontend,
            caller: net.network().into(),
        };
        let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
        (key, AllowedKey::BITS - host_bits)
    })
}
