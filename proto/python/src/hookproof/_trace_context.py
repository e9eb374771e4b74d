"""Reads the caller's trace context from OpenTelemetry, which is an optional dependency."""

from collections.abc import Callable


def load_trace_reader() -> Callable[[], dict[str, str]]:
    """Returns a function that gives the active span's `traceparent` and `tracestate`, if any."""
    try:
        from opentelemetry.trace import get_current_span
    except ModuleNotFoundError:
        return dict

    def read_trace_context() -> dict[str, str]:
        span = get_current_span().get_span_context()
        if not span.is_valid:
            return {}
        return {
            "traceparent": f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}",
            "tracestate": span.trace_state.to_header(),
        }

    return read_trace_context
