/** A Connect transport for gRPC's unary and server-streaming calls, on the worker's sessions. */

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethod, DescMethodStreaming } from "@bufbuild/protobuf";
import type { DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import type { StreamResponse, Transport, UnaryResponse } from "@connectrpc/connect";
import { Call, closeSession } from "./call.js";
import { checkStatus, encodeFrame, FrameDecoder, toHeaders } from "./framing.js";
import type { CallEvent, HeaderRecord } from "./protocol.js";

type HeadersInit = ConstructorParameters<typeof Headers>[0];

let lastSessionId = 0;

export class GrpcTransport implements Transport {
  readonly #sessionId = ++lastSessionId;
  readonly #baseUrl: string;
  readonly #ca?: string;
  readonly #headers: HeaderRecord;

  /** `ca` has PEM certificates that replace the public roots. */
  constructor(baseUrl: string, { ca, token }: { ca?: string; token?: string }) {
    this.#baseUrl = baseUrl;
    this.#ca = ca;
    this.#headers = { ":method": "POST", "content-type": "application/grpc", te: "trailers" };
    if (token) this.#headers.authorization = `Bearer ${token}`;
  }

  async unary<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    signal: AbortSignal | undefined,
    timeoutMs: number | undefined,
    headers: HeadersInit,
    input: MessageInitShape<Input>,
  ): Promise<UnaryResponse<Input, Output>> {
    const event = await this.#startCall(method, input, signal, timeoutMs, headers).readEvent();
    checkStatus(event);
    const [message] = new FrameDecoder().decodeChunk(event.chunk!);
    if (!message) throw new ConnectError("the response has no message", Code.Internal);
    return {
      stream: false,
      service: method.parent,
      method,
      message: fromBinary(method.output, message),
      // Few callers read these, and constructing Headers is slow.
      get header() {
        return toHeaders(event.headers);
      },
      get trailer() {
        return toHeaders(event.trailers);
      },
    };
  }

  async stream<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodStreaming<Input, Output>,
    signal: AbortSignal | undefined,
    timeoutMs: number | undefined,
    headers: HeadersInit,
    inputs: AsyncIterable<MessageInitShape<Input>>,
  ): Promise<StreamResponse<Input, Output>> {
    // No method of the API streams its requests.
    const [input] = await Array.fromAsync(inputs);
    const call = this.#startCall(method, input, signal, timeoutMs, headers);
    const firstEvent = await call.readEvent();
    checkStatus(firstEvent);
    let event: CallEvent;
    async function* readMessages(): AsyncGenerator<MessageShape<Output>> {
      const decoder = new FrameDecoder();
      try {
        while (!(event = await call.readEvent()).trailers) {
          checkStatus(event);
          call.resume();
          for (const message of decoder.decodeChunk(event.chunk!)) {
            yield fromBinary(method.output, message);
          }
        }
        checkStatus(event);
      } finally {
        call.cancel();
      }
    }
    return {
      stream: true,
      service: method.parent,
      method,
      message: readMessages(),
      get header() {
        return toHeaders(firstEvent.headers);
      },
      get trailer() {
        return toHeaders(event?.trailers);
      },
    };
  }

  close(): void {
    closeSession(this.#sessionId);
  }

  #startCall(
    method: DescMethod,
    input: MessageInitShape<DescMessage>,
    signal: AbortSignal | undefined,
    timeoutMs: number | undefined,
    extraHeaders: HeadersInit,
  ): Call {
    const headers = { ...this.#headers, ":path": `/${method.parent.typeName}/${method.name}` };
    if (extraHeaders) Object.assign(headers, Object.fromEntries(new Headers(extraHeaders)));
    const request = {
      sessionId: this.#sessionId,
      baseUrl: this.#baseUrl,
      ca: this.#ca,
      headers,
      body: encodeFrame(toBinary(method.input, create(method.input, input))),
      // In Connect's call options, a timeout that is not positive disables the timeout.
      timeoutMs: timeoutMs && timeoutMs > 0 ? timeoutMs : undefined,
      isStreaming: method.methodKind !== "unary",
    };
    return new Call(request, signal);
  }
}
