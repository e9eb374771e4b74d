/** Tenants, their endpoints, and fan-out. */

import { Delivery, replayDeliveries } from "./delivery.js";
import * as pb from "./hookproof/v1/endpoint_pb.js";
import { getDestinationFields, type Inbox } from "./inbox.js";
import { buildMessage } from "./messages.js";
import type { Duration, EndpointOptions, Payload } from "./options.js";
import type { PublishOptions, ReplayOptions } from "./options.js";
import type { Scope } from "./scope.js";

/** One event, with a delivery for each endpoint that subscribes to its type. */
export interface Published {
  eventId: string;
  deliveries: Delivery[];
  duplicate: boolean;
}

/** A registered destination. */
export class Endpoint {
  id = "";
  /** The newest secret that the sender generated, if any. */
  secret = "";
  #settings: EndpointOptions = {};
  readonly #scope: Scope;
  readonly #connection;
  readonly #client;

  constructor(
    scope: Scope,
    readonly tenant: string,
  ) {
    this.#scope = scope;
    this.#connection = scope.daemons.sender;
    this.#client = scope.daemons.endpointClient;
  }

  get #keyFields(): { tenant: string; id: string } {
    return { tenant: this.tenant, id: this.id };
  }

  /** Returns the sender's record, which includes `disabled` and `disabledReason`. */
  async get(): Promise<pb.Endpoint> {
    return (await this.#connection.call(this.#client.getEndpoint(this.#keyFields))).endpoint!;
  }

  /** Applies `changes` to the settings. This enables the endpoint unless `disabled` is set. */
  async update({ to, ...changes }: EndpointOptions & { to?: Inbox | string | URL }): Promise<void> {
    const settings = { ...this.#settings, ...(to ? getDestinationFields(to) : {}), ...changes };
    const endpoint = buildMessage(pb.EndpointSchema, { ...this.#keyFields, ...settings });
    const response = await this.#connection.call(this.#client.putEndpoint({ endpoint }));
    this.id = response.endpoint!.id;
    this.secret = response.generatedSecret || this.secret;
    // The secrets are not retained, so that the next update does not undo a rotation.
    this.#settings = { ...settings, signing: { ...settings.signing, secrets: [] } };
  }

  /** Sets and returns a new secret. The previous secret also signs during `overlap`. */
  async rotateSecret(options: { secret?: string; overlap?: Duration } = {}): Promise<string> {
    const request = buildMessage(pb.RotateSecretRequestSchema, { ...options, ...this.#keyFields });
    this.secret = (await this.#connection.call(this.#client.rotateSecret(request))).generatedSecret;
    return options.secret || this.secret;
  }

  /** Replays the endpoint's dead letters, and returns their number. */
  async replay(options?: ReplayOptions): Promise<number> {
    const labels = { tenant: this.tenant, endpoint: this.id };
    return await replayDeliveries(this.#scope, { labels }, options);
  }

  /** Deletes the endpoint, and cancels its pending deliveries. */
  async delete(): Promise<void> {
    await this.#connection.call(this.#client.deleteEndpoint(this.#keyFields));
  }
}

/** One customer's endpoints. */
export class Tenant {
  readonly #scope: Scope;

  constructor(
    scope: Scope,
    readonly name: string,
  ) {
    this.#scope = scope;
  }

  /** Registers an inbox or a URL. Without `signing`, the sender generates a secret. */
  async endpoint(to: Inbox | string | URL, options: EndpointOptions = {}): Promise<Endpoint> {
    const endpoint = new Endpoint(this.#scope, this.name);
    await endpoint.update({ to, ...options });
    this.#scope.registerCleanup(() => endpoint.delete());
    return endpoint;
  }

  /** Sends an event to each endpoint that subscribes to its type. */
  async publish(eventType: string, payload: Payload, options?: PublishOptions): Promise<Published> {
    const fields = { ...options, tenant: this.name, eventType, payload };
    const { eventId, deliveryIds, duplicate } = await this.#scope.daemons.producer.publish(fields);
    const deliveries = deliveryIds.map(
      (deliveryId) => new Delivery(this.#scope, { deliveryId, eventId, duplicate }),
    );
    return { eventId, deliveries, duplicate };
  }
}
