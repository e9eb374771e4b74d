mod circuit_breaker;
mod delivery_state;
mod endpoint_limits;
mod fixtures;
