// The HTTP side of the two Node examples.
import express from "express";
import Stripe from "stripe";

/** @param {(event: Stripe.InvoiceCreatedEvent | Stripe.InvoicePaidEvent) => Promise<void>} applyEvent */
export function serveWebhooks(applyEvent) {
  const app = express();
  app.post("/webhooks", express.raw({ type: "*/*" }), async (request, response) => {
    let event;
    try {
      const signature = request.get("stripe-signature") ?? "";
      const secret = process.env.STRIPE_WEBHOOK_SECRET ?? "";
      event = Stripe.webhooks.constructEvent(request.body, signature, secret);
    } catch {
      response.sendStatus(400);
      return;
    }
    // Express responds 500 to a rejection, so Stripe retries.
    if (event?.type === "invoice.created" || event?.type === "invoice.paid") await applyEvent(event);
    response.sendStatus(200);
  });
  app.listen(Number(process.env.PORT), "127.0.0.1");
}
