//! Identifies the tenant and the host whose share a queue uses.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::FixedState;

/// Hashes, which exist only in memory. A collision makes two tenants or hosts use one share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Route {
    pub tenant: u32,
    /// Covers the tenant too, so that each tenant has its own share of a common host.
    pub host: u32,
}

impl Route {
    /// A host is the host name and port of `url`.
    pub fn new(tenant: &str, url: &str) -> Self {
        let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
        let authority = after_scheme.split(['/', '?', '#']).next().unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(tenant.as_bytes());
        let tenant = hasher.finish() as u32;
        hasher.write(host.to_ascii_lowercase().as_bytes());
        Self { tenant, host: hasher.finish() as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_depends_only_on_the_tenant_the_host_name_and_the_port() {
        let route = Route::new("acme", "https://shop.test/orders/1");
        for url in ["https://SHOP.test", "https://user:***@shop.test?next=a@b", "http://shop.test/"]
        {
            assert_eq!(Route::new("acme", url), route, "{url}");
        }
        let other_port = Route::new("acme", "https://shop.test:8443/orders/1");
        assert!(other_port.tenant == route.tenant && other_port.host != route.host);
        let other_tenant = Route::new("globex", "https://shop.test/orders/1");
        assert!(other_tenant.tenant != route.tenant && other_tenant.host != route.host);
    }
}
