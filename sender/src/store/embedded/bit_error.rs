//! Locates a single flipped bit in CRC-32 protected data.

const REFLECTED_POLYNOMIAL: u32 = 0xedb8_8320;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BitPosition(pub usize);

impl BitPosition {
    pub fn get_byte_index(self) -> usize {
        self.0 / 8
    }

    pub fn flip_in(self, bytes: &mut [u8]) {
        bytes[self.0 / 8] ^= 1 << (self.0 % 8);
    }

    /// Returns this position relative to a buffer that starts `byte_count` bytes earlier.
    pub fn add_bytes(self, byte_count: usize) -> Self {
        Self(self.0 + 8 * byte_count)
    }

    /// Returns this position relative to `part`, if `part` is the slice of `whole` that contains it.
    pub fn locate_in(self, whole: &[u8], part: &[u8]) -> Option<Self> {
        let index = part.element_offset(whole.get(self.get_byte_index())?)?;
        Some(Self(self.0 % 8).add_bytes(index))
    }
}

/// Returns the bit of a message of `byte_count` bytes whose flip changes the message's CRC-32 by
/// `syndrome`. Each bit has a distinct syndrome in messages under 512 MiB. Damage to several bits
/// imitates one of them with a probability of `8 * byte_count / 2^32`.
pub fn locate_bit_error(syndrome: u32, byte_count: usize) -> Option<BitPosition> {
    let mut remainder = 1u32;
    (0..8 * byte_count).rev().map(BitPosition).find(|_| {
        remainder = (remainder >> 1) ^ if remainder & 1 == 1 { REFLECTED_POLYNOMIAL } else { 0 };
        remainder == syndrome
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flipped_bit_is_located_and_two_are_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut message = vec![0; rng.usize(2..2000)];
            rng.fill(&mut message);
            let checksum = crc32fast::hash(&message);
            let locate =
                |bytes: &[u8]| locate_bit_error(crc32fast::hash(bytes) ^ checksum, bytes.len());
            let bit = BitPosition(rng.usize(1..8 * message.len()));
            bit.flip_in(&mut message);
            assert_eq!(locate(&message), Some(bit));
            BitPosition(rng.usize(..bit.0)).flip_in(&mut message);
            assert_eq!(locate(&message), None);
        }
    }
}
