/** The kit's error for everything but a failed assertion. */

import { Code } from "@connectrpc/connect";

/** A daemon or command rejected a call, or was unreachable. A violation is an AssertionError. */
export class HookproofError extends Error {
  override name = "HookproofError";

  /** `reason` is the daemon's stable `ErrorInfo.reason`, such as "INVALID_FIELD", or else "". */
  constructor(
    message: string,
    readonly code: Code = Code.Unknown,
    readonly reason = "",
    /** Set by `send` and `publish`. A call that is repeated with this id is deduplicated. */
    readonly eventId = "",
  ) {
    super(message);
  }
}

export function hasCode(error: unknown, code: Code): error is HookproofError {
  return error instanceof HookproofError && error.code === code;
}
