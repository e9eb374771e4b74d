/** Loads an optional peer dependency. The file is CommonJS in both builds, so that it has `require`. */

interface SpanContext {
  traceId: string;
  spanId: string;
  traceFlags: number;
  traceState?: { serialize(): string };
}

interface TraceApi {
  getActiveSpan(): { spanContext(): SpanContext } | undefined;
}

/** Returns undefined if the application has not installed `@opentelemetry/api`. */
function loadTraceApi(): TraceApi | undefined {
  try {
    // eslint-disable-next-line @typescript-eslint/no-require-imports -- An import cannot be optional.
    return require("@opentelemetry/api").trace;
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "MODULE_NOT_FOUND") throw error;
  }
}

export = loadTraceApi;
