//! Resolves the host of a URL to IP addresses. Lookups are asynchronous, so a name server that
//! does not respond holds no thread that another name needs.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use hickory_resolver::{
    Hosts, TokioResolver,
    config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig},
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::{
        op::Query,
        rr::{Name, RecordType},
    },
};
use hookproof_proto::v1::Failure;
use parking_lot::Mutex;
use url::{Host, Url};

use super::error::TransportError;

/// The configuration is loaded again when one of these changes, as the C library does.
const CONFIG_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
const CONFIG_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A customer often registers a name just before creating its record.
const MAX_NEGATIVE_TTL: Duration = Duration::from_secs(1);
const MAX_POSITIVE_TTL: Duration = Duration::from_mins(5);
const MAX_CACHED_RESPONSES: u64 = 8192;

type ModificationTimes = [Option<SystemTime>; CONFIG_FILES.len()];

pub struct Resolver {
    /// Replaces the system's name servers and search domains, unless it is empty.
    name_servers: Vec<SocketAddr>,
    /// `None` until a name is resolved.
    state: Mutex<Option<ResolverState>>,
}

struct ResolverState {
    sources: Arc<NameSources>,
    modification_times: ModificationTimes,
    next_check_at: Instant,
}

struct NameSources {
    hosts: Hosts,
    /// An error fails only the names that `hosts` lacks.
    dns: Result<TokioResolver, NetError>,
}

impl Resolver {
    pub fn new(name_servers: Vec<SocketAddr>) -> Self {
        Self { name_servers, state: Mutex::new(None) }
    }

    pub async fn resolve_host(&self, url: &Url) -> Result<Vec<IpAddr>, TransportError> {
        let name = match url.host() {
            Some(Host::Ipv4(address)) => return Ok(vec![address.into()]),
            Some(Host::Ipv6(address)) => return Ok(vec![address.into()]),
            Some(Host::Domain(_)) | None => url.host_str().unwrap_or_default(),
        };
        // The future is large, and most connections to an address would not need it.
        Box::pin(self.load_sources().resolve_name(name)).await.map_err(|error| {
            let cause = match error {
                error if error.is_no_records_found() => "it has no address".to_owned(),
                error => error.to_string(),
            };
            TransportError::new(Failure::Dns, format!("cannot resolve {name}: {cause}"))
        })
    }

    fn load_sources(&self) -> Arc<NameSources> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some(state) = state.as_ref().filter(|state| now < state.next_check_at) {
            return state.sources.clone();
        }
        let modification_times =
            CONFIG_FILES.map(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
        let sources = match state.take() {
            Some(state) if state.modification_times == modification_times => state.sources,
            _ => Arc::new(NameSources {
                hosts: Hosts::from_system().unwrap_or_default(),
                dns: build_dns_client(&self.name_servers),
            }),
        };
        let next_check_at = now + CONFIG_CHECK_INTERVAL;
        *state =
            Some(ResolverState { sources: sources.clone(), modification_times, next_check_at });
        sources
    }
}

impl NameSources {
    async fn resolve_name(&self, name: &str) -> Result<Vec<IpAddr>, NetError> {
        // The client would ask DNS for the address family that the hosts file lacks.
        let name = Name::from_str_relaxed(name)?;
        let mut addresses = Vec::new();
        for record_type in [RecordType::A, RecordType::AAAA] {
            if let Some(lookup) =
                self.hosts.lookup_static_host(&Query::query(name.clone(), record_type))
            {
                addresses
                    .extend(lookup.answers().iter().filter_map(|record| record.data.ip_addr()));
            }
        }
        if addresses.is_empty() {
            let client = self.dns.as_ref().map_err(Clone::clone)?;
            addresses.extend(client.lookup_ip(name).await?.iter());
        }
        Ok(addresses)
    }
}

fn build_dns_client(name_servers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let mut builder = if name_servers.is_empty() {
        TokioResolver::builder_tokio()?
    } else {
        let servers = name_servers.iter().map(|address| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut server.connections {
                connection.port = address.port();
            }
            server
        });
        let config = ResolverConfig::from_parts(None, Vec::new(), servers.collect());
        TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
    };
    let options = builder.options_mut();
    options.use_hosts_file = ResolveHosts::Never;
    // Many machines have no IPv6 route. A connection falls back to the other family.
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.negative_max_ttl = Some(MAX_NEGATIVE_TTL);
    options.positive_max_ttl = Some(MAX_POSITIVE_TTL);
    options.cache_size = MAX_CACHED_RESPONSES;
    builder.build()
}
