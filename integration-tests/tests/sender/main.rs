//! Tests of the real sender binary, over gRPC.

mod api;
mod assertions;
mod auth;
mod backfill;
mod certificates;
mod control;
mod crashes;
mod damage;
mod damage_sweep;
mod endpoint_limits;
mod endpoints;
mod event_ids;
mod fire;
mod fire_shots;
mod grpc_protocol;
mod masks;
mod network_faults;
mod ordering;
mod published_events;
mod removals;
mod responses;
mod retries;
mod store;
mod tenant_deletion;
mod unsignable_payloads;
mod watch;
