// Each command on an empty page works when it is pasted.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { startVerifier } from "./fixture.js";
import { buildInboxUrl, copyText, daemons, directory, expect, locateEventIds, runShell, visitPage } from "./session.js";

const pasteCommand = async (page) => runShell(await copyText(page, page.getByRole("button", { name: "Copy the command" })));

async function assertFirstEventArrives(page) {
  await page.getByText("Create an inbox").waitFor();
  await pasteCommand(page);
  await page.getByText("Send a test request to").waitFor();
  assert.match(await pasteCommand(page), /^HTTP\S+ 200/);
  await expect(locateEventIds(page)).toHaveText(["evt_1"]);
}

test("under `hookproof up`, two pasted commands lead to the first event", async () => {
  await visitPage(daemons.page, assertFirstEventArrives);
});

test("the commands name the token file and the certificates", async (t) => {
  const [token, certificate, key, ca] = ["the token", "it's.pem", "key.pem", "ca.pem"].map((name) => path.join(directory, name));
  writeFileSync(token, "open-sesame\r\n");
  const subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"];
  const keyOptions = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key];
  execFileSync("openssl", ["req", "-x509", ...keyOptions, ...subject, "-out", certificate], { stdio: "ignore" });
  const options = { ignoreHTTPSErrors: true, httpCredentials: { username: "", password: "open-sesame" } };
  for (const webhookFlags of [["--http-tls-self-signed", ca], ["--http-tls-cert", certificate, "--http-tls-key", key]]) {
    const verifier = await startVerifier("--token-file", path.relative(".", token), "--tls-cert", certificate, "--tls-key", key, ...webhookFlags);
    t.after(verifier.stop);
    const inspectPage = async (page) => {
      await assertFirstEventArrives(page);
      await page.goto(buildInboxUrl({ name: "signed" }, verifier.page));
      const createCommand = await copyText(page, page.getByRole("button", { name: "Copy the command" }));
      await runShell(`${createCommand} --scheme github --secret secret`);
      await page.getByText("Nothing has arrived").waitFor();
      assert.match(await pasteCommand(page), /^HTTP\S+ 200/);
    };
    await visitPage(verifier.page, inspectPage, options);
  }
});

test("the test request has the inbox's signature, event id and match values", async () => {
  const generateSigning = async (scheme) => ({ scheme, secrets: [(await runShell(`hookproof generate-secret --scheme ${scheme}`)).trim()] });
  const signings = await Promise.all(["standard-webhooks", "stripe", "twilio", "mailgun", "basic", "discord"].map(generateSigning));
  const settings = [
    ...signings.map((signing) => ({ signing })),
    { event_id: { header: "x-id" }, match: { "/data/kind": "it's \"paid\"" } },
    { event_id: { json_pointer: "/events/*/id" }, match: { "/events/*/type": "a\\b" }, signing: signings[0] },
    { event_id: { form_field: "payload/id" } },
    { event_id: { query: "id" }, signing: signings[2] },
  ];
  await visitPage(daemons.page, async (page) => {
    for (const setting of settings) {
      const inbox = await daemons.verifier("CreateInbox", { ...setting, script: [{ status: 202 }] });
      await page.goto(buildInboxUrl(inbox));
      assert.match(await pasteCommand(page), /^HTTP\S+ 202/, JSON.stringify(setting));
    }
  });
});
