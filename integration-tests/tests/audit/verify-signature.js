// Verifies the request on standard input with a provider's SDK that exists only for Node.
import { createPublicKey, verify as verifyEd25519 } from "node:crypto";
import { readFileSync } from "node:fs";

const { scheme, secret, headers, body } = JSON.parse(readFileSync(0, "utf8"));

const verifiers = {
  async github() {
    const { verify } = await import("@octokit/webhooks-methods");
    return verify(secret, body, headers["x-hub-signature-256"]);
  },
  async shopify() {
    await import("@shopify/shopify-api/adapters/web-api");
    const { ApiVersion, LogSeverity, shopifyApi } = await import("@shopify/shopify-api");
    const shopify = shopifyApi({
      apiKey: "key",
      apiSecretKey: secret,
      apiVersion: Object.values(ApiVersion)[0],
      hostName: "example.com",
      isEmbeddedApp: false,
      logger: { level: LogSeverity.Error },
    });
    const rawRequest = new Request("https://example.com/", { method: "POST", headers, body });
    return (await shopify.webhooks.validate({ rawBody: body, rawRequest })).valid;
  },
  // No SDK verifies v1a, so this follows the Standard Webhooks specification.
  async ed25519() {
    const publicKey = Buffer.from(secret.replace("whpk_", ""), "base64").toString("base64url");
    const key = createPublicKey({ format: "jwk", key: { kty: "OKP", crv: "Ed25519", x: publicKey } });
    const signedContent = `${headers["webhook-id"]}.${headers["webhook-timestamp"]}.${body}`;
    const signature = Buffer.from(headers["webhook-signature"].replace("v1a,", ""), "base64");
    return verifyEd25519(null, Buffer.from(signedContent), key, signature);
  },
};

console.log(await verifiers[scheme]());
