//! Parses the nodes of sled's tree, and the links, each of which is one change to a node.

use bytes::Buf;

use super::segment::read_varint;

pub struct NodeHeader {
    /// The node holds the keys from `low_key` up to `high_key`, which is empty in the last node.
    pub low_key: Vec<u8>,
    pub high_key: Vec<u8>,
    /// The node's keys are stored without this many leading bytes of `low_key`.
    pub prefix_length: usize,
    pub is_leaf: bool,
    /// Whether the node is being merged into its left sibling.
    pub is_merging: bool,
    /// The page ids of the node's right sibling and children.
    pub references: Vec<u64>,
}

pub enum Link<'a> {
    Put(&'a [u8], &'a [u8]),
    Remove(&'a [u8]),
    StartMerge,
    Other,
}

/// The stored keys and the values of a leaf.
pub type LeafEntries<'a> = Vec<(&'a [u8], &'a [u8])>;

fn read_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = read_varint(input)? as usize;
    input.split_off(..length)
}

pub fn parse_node(mut input: &[u8]) -> Option<(NodeHeader, LeafEntries<'_>)> {
    let input = &mut input;
    let (sibling, _merging_child) = (read_varint(input)?, read_varint(input)?);
    let (is_merging, prefix_length) = (input.try_get_u8().ok()? != 0, input.try_get_u8().ok()?);
    let mut header = NodeHeader {
        low_key: read_bytes(input)?.into(),
        high_key: read_bytes(input)?.into(),
        prefix_length: prefix_length.into(),
        is_leaf: input.try_get_u8().ok()? == 0,
        is_merging,
        references: vec![sibling],
    };
    let keys: Vec<_> =
        (0..read_varint(input)?).map(|_| read_bytes(input)).collect::<Option<_>>()?;
    let mut entries = Vec::new();
    for key in keys {
        if header.is_leaf {
            entries.push((key, read_bytes(input)?));
        } else {
            header.references.push(read_varint(input)?);
        }
    }
    (header.prefix_length <= header.low_key.len()).then_some((header, entries))
}

pub fn parse_link(mut input: &[u8]) -> Option<Link<'_>> {
    let input = &mut input;
    Some(match input.try_get_u8().ok()? {
        0 => Link::Put(read_bytes(input)?, read_bytes(input)?),
        1 => Link::Remove(read_bytes(input)?),
        4 => Link::StartMerge,
        _ => Link::Other,
    })
}
