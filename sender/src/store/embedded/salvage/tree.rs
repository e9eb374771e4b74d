//! Reads the entries of sled's tree in order of key, from whichever of its leaves exist.

use std::{cmp::Reverse, collections::BTreeMap, io};

use bytes::Bytes;
use foldhash::HashSet;

use super::{
    node::{Link, NodeHeader, parse_link, parse_node},
    page_table::PageTable,
};
use crate::store::embedded::bit_error::BitPosition;

#[derive(Clone, Default)]
pub struct Entry {
    pub value: Bytes,
    pub page_id: u64,
    /// The log sequence number of the message that holds the value.
    pub lsn: u64,
    /// Relative to `value`.
    pub corrected_bit: Option<BitPosition>,
}

pub fn join_chunks(chunks: &[Entry]) -> Vec<u8> {
    chunks.iter().map(|chunk| &chunk.value[..]).collect::<Vec<_>>().concat()
}

pub type Entries = BTreeMap<Vec<u8>, Entry>;

/// The keys from `low_key` up to `high_key`, which is `None` in the last leaf.
pub struct Leaf {
    pub page_id: u64,
    pub low_key: Vec<u8>,
    pub high_key: Option<Vec<u8>>,
}

impl Leaf {
    pub fn is_below(&self, key: &[u8]) -> bool {
        self.high_key.as_deref().is_some_and(|high_key| high_key <= key)
    }

    pub fn overlaps_table(&self, table: u8) -> bool {
        !self.is_below(&[table]) && self.low_key[..] < [table + 1][..]
    }
}

impl PageTable {
    /// Returns the tree's leaves in order of key, with disjoint ranges.
    pub fn list_leaves(&self) -> Vec<Leaf> {
        let nodes = self.pages.iter().filter_map(|(id, page)| Some((*id, page.node.as_ref()?)));
        let referenced: HashSet<_> = nodes.clone().flat_map(|(_, node)| &node.references).collect();
        // A crash during a split leaves a node that nothing refers to.
        let is_in_tree =
            |id: &u64, node: &NodeHeader| node.low_key.is_empty() || referenced.contains(id);
        let mut nodes: Vec<_> =
            nodes.filter(|(id, node)| node.is_leaf && is_in_tree(id, node)).collect();
        nodes.sort_by_key(|(id, node)| {
            (&node.low_key, node.is_merging, Reverse(self.pages[id].fragments[0].lsn))
        });

        let mut leaves: Vec<Leaf> = Vec::with_capacity(nodes.len());
        for (page_id, node) in nodes {
            if let Some(previous) = leaves.last_mut()
                && !previous.is_below(&node.low_key)
            {
                if node.is_merging || previous.low_key == node.low_key {
                    continue;
                }
                // The message that split the previous leaf is lost.
                previous.high_key = Some(node.low_key.clone());
            }
            let high_key = Some(node.high_key.clone()).filter(|key| !key.is_empty());
            leaves.push(Leaf { page_id, low_key: node.low_key.clone(), high_key });
        }
        leaves
    }

    pub fn read_leaf(&self, leaf: &Leaf) -> io::Result<Entries> {
        let mut entries = Entries::new();
        let mut prefix: &[u8] = &[];
        for (index, fragment) in self.pages[&leaf.page_id].fragments.iter().enumerate() {
            let body = self.read_fragment(fragment)?;
            let mut puts = Vec::new();
            if index == 0 {
                let Some((header, stored_entries)) = parse_node(&body) else { break };
                prefix = &leaf.low_key[..header.prefix_length];
                puts = stored_entries;
            } else {
                match parse_link(&body) {
                    Some(Link::Put(key, value)) => puts.push((key, value)),
                    Some(Link::Remove(key)) => drop(entries.remove(&[prefix, key].concat())),
                    _ => {}
                }
            }
            for (key, value) in puts {
                let entry = Entry {
                    value: body.slice_ref(value),
                    page_id: leaf.page_id,
                    lsn: fragment.lsn,
                    corrected_bit: fragment
                        .corrected_bit
                        .and_then(|bit| bit.locate_in(&body, value)),
                };
                entries.insert([prefix, key].concat(), entry);
            }
        }
        entries.retain(|key, _| *key >= leaf.low_key && !leaf.is_below(key));
        Ok(entries)
    }
}
