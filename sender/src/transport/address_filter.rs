//! Decides which IP addresses the sender may connect to, as a defence against SSRF.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
    sync::LazyLock,
};

use hookproof_proto::text::quote_text;
use ipnet::IpNet;

fn parse_ranges(ranges: &[&str]) -> Vec<IpNet> {
    ranges.iter().map(|range| range.parse().expect("the literal is a CIDR range")).collect()
}

static PRIVATE_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_ranges(&["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"])
});

/// Cloud metadata services inside private or public ranges. `private` does not allow them.
static METADATA_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_ranges(&[
        "100.96.0.96/32",        // Volcengine
        "100.100.100.200/32",    // Alibaba
        "168.63.129.16/32",      // Azure
        "fd00:42::42/128",       // Scaleway
        "fd00:c1::a9fe:0/112",   // Oracle
        "fd00:100::100:200/128", // Alibaba
        "fd00:ec2::/32",         // AWS
        "fd20:ce::254/128",      // Google
    ])
});

/// The rest of IANA's special-purpose registries, and all IPv6 outside global unicast.
static SPECIAL_PURPOSE_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_ranges(&[
        "0.0.0.0/8",
        "169.254.0.0/16",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",
        "::/3",
        "2001::/23",
        "2001:db8::/32",
        "3fff::/20",
        "4000::/2",
        "8000::/1",
    ])
});

/// Non-public addresses that the sender may connect to: one value of `--allow-net`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Loopback,
    Private,
    Range(IpNet),
}

impl From<IpAddr> for Network {
    fn from(address: IpAddr) -> Self {
        Self::Range(address.to_canonical().into())
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "loopback" => Ok(Self::Loopback),
            "private" => Ok(Self::Private),
            range => {
                if let Ok(range) = range.parse() {
                    return Ok(Self::Range(range));
                }
                range.parse::<IpAddr>().map(Self::from).map_err(|_| {
                    let quoted = quote_text(text);
                    format!("{quoted} is not loopback, private or a range such as 10.1.0.0/16")
                })
            }
        }
    }
}

/// Writes the value as `--allow-net` accepts it.
impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loopback => formatter.write_str("loopback"),
            Self::Private => formatter.write_str("private"),
            Self::Range(range) => range.fmt(formatter),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{address} is not a public address; to deliver there, start the sender with --allow-net \
     {required_network}"
)]
pub struct BlockedAddress {
    address: IpAddr,
    required_network: Network,
}

/// Allows every public address, and the non-public ones in `allowed_networks`.
#[derive(Debug, Clone, Default)]
pub struct AddressFilter {
    allowed_networks: Vec<Network>,
}

impl AddressFilter {
    pub fn new(allowed_networks: Vec<Network>) -> Self {
        Self { allowed_networks }
    }

    pub fn check_address(&self, address: IpAddr) -> Result<(), BlockedAddress> {
        let address = address.to_canonical();
        let Some(required_network) = find_required_network(address) else { return Ok(()) };
        let is_allowed = self.allowed_networks.iter().any(|network| match network {
            Network::Range(range) => range.contains(&address),
            Network::Loopback | Network::Private => *network == required_network,
        });
        if is_allowed { Ok(()) } else { Err(BlockedAddress { address, required_network }) }
    }

    /// Removes the blocked `addresses`. If all are blocked, returns the error for the first.
    pub fn retain_allowed(
        &self,
        mut addresses: Vec<IpAddr>,
    ) -> Result<Vec<IpAddr>, BlockedAddress> {
        let first_error = addresses.iter().find_map(|address| self.check_address(*address).err());
        addresses.retain(|address| self.check_address(*address).is_ok());
        match first_error {
            Some(error) if addresses.is_empty() => Err(error),
            _ => Ok(addresses),
        }
    }
}

/// Returns the `--allow-net` value that allows `address`, or `None` if the address is public.
fn find_required_network(address: IpAddr) -> Option<Network> {
    let exact_range = Network::Range(address.into());
    if let IpAddr::V6(ipv6) = address
        && let Some(ipv4) = extract_tunnelled_ipv4(ipv6)
    {
        // A tunnel ends on another machine, so `loopback` and `private` do not cover it.
        return find_required_network(ipv4.into()).and(Some(exact_range));
    }
    let is_in = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
    if is_in(&METADATA_RANGES) || has_embedded_metadata_address(address) {
        Some(exact_range)
    } else if address.is_loopback() {
        Some(Network::Loopback)
    } else if is_in(&PRIVATE_RANGES) {
        Some(Network::Private)
    } else if is_in(&SPECIAL_PURPOSE_RANGES) {
        Some(exact_range)
    } else {
        None
    }
}

/// Whether `address` is a private IPv6 address that contains 169.254.169.254. Several clouds, such
/// as Akamai's, derive the address of their metadata service that way.
fn has_embedded_metadata_address(address: IpAddr) -> bool {
    let IpAddr::V6(address) = address else { return false };
    address.is_unique_local() && address.segments().windows(2).any(|pair| pair == [0xa9fe; 2])
}

/// Returns the IPv4 address that a NAT64 or 6to4 `address` embeds.
fn extract_tunnelled_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some((u32::from(high) << 16 | u32::from(low)).into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_filter(networks: &[&str]) -> AddressFilter {
        AddressFilter::new(networks.iter().map(|network| network.parse().unwrap()).collect())
    }

    /// Returns the `--allow-net` value that the error suggests, if `address` is blocked.
    fn get_suggestion(networks: &[&str], address: &str) -> Option<String> {
        let result = build_filter(networks).check_address(address.parse().unwrap());
        result.err().map(|error| error.required_network.to_string())
    }

    #[test]
    fn only_public_addresses_are_allowed_by_default_and_each_error_names_the_network() {
        for public in [
            "8.8.8.8",
            "172.32.0.1",
            "100.128.0.1",
            "2606:4700::1",
            "::ffff:8.8.8.8",
            "64:ff9b::808:808",
        ] {
            assert_eq!(get_suggestion(&[], public), None, "{public}");
        }
        for (address, network) in [
            ("127.9.9.9", "loopback"),
            ("::1", "loopback"),
            ("::ffff:127.0.0.1", "loopback"),
            ("10.1.2.3", "private"),
            ("172.31.255.255", "private"),
            ("::ffff:192.168.0.1", "private"),
            ("100.64.0.1", "private"),
            ("fd12::1", "private"),
            ("0.0.0.0", "0.0.0.0/32"),
            ("255.255.255.255", "255.255.255.255/32"),
            ("::", "::/128"),
            ("::7f00:1", "::7f00:1/128"),
            ("fe80::1", "fe80::1/128"),
            ("ff02::1", "ff02::1/128"),
            ("64:ff9b::a00:1", "64:ff9b::a00:1/128"),
            ("2002:7f00:1::", "2002:7f00:1::/128"),
        ] {
            assert_eq!(get_suggestion(&[], address).as_deref(), Some(network), "{address}");
            assert_eq!(get_suggestion(&[network], address), None, "{address}");
        }
    }

    #[test]
    fn loopback_and_private_do_not_allow_a_metadata_service() {
        for address in [
            "169.254.169.254",
            "::ffff:169.254.169.254",
            "100.100.100.200",
            "168.63.129.16",
            "100.96.0.96",
            "fd00:ec2::254",
            "fd00:ec2::23",
            "fd20:ce::254",
            "fd00:c1::a9fe:a9fe",
            "fd00:42::42",
            "fd00:a9fe:a9fe::1",
            "fd00:100::100:200",
            "fd12::a9fe:a9fe",
            "64:ff9b::a9fe:a9fe",
        ] {
            assert!(get_suggestion(&["loopback", "PRIVATE"], address).is_some(), "{address}");
            let exact_range = get_suggestion(&[], address).unwrap();
            assert_eq!(get_suggestion(&[&exact_range], address), None, "{address}");
        }
        for address in ["fd00:42::43", "fd00:c1::1", "fd00:a9fe::1", "2606:4700::a9fe:a9fe"] {
            assert_eq!(get_suggestion(&["private"], address), None, "{address}");
        }
    }

    #[test]
    fn a_single_allowed_address_does_not_allow_adjacent_addresses() {
        for (allowed, other) in
            [("127.0.0.1", "127.0.0.2"), ("10.1.2.3", "10.1.2.4"), ("::1", "127.0.0.1")]
        {
            assert_eq!(get_suggestion(&[allowed], allowed), None);
            assert!(get_suggestion(&[allowed], other).is_some(), "{other}");
        }
    }

    #[test]
    fn a_host_retains_its_allowed_addresses_and_is_blocked_if_it_has_none() {
        let [public, private] = ["8.8.8.8", "10.0.0.1"].map(|address| address.parse().unwrap());
        let filter = AddressFilter::default();
        assert_eq!(filter.retain_allowed(vec![private, public]), Ok(vec![public]));
        assert_eq!(filter.retain_allowed(vec![private]).unwrap_err().address, private);
    }
}
