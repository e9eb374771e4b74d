// Builds the package: the stubs, the JavaScript, the hookproof binary and the licences. npm runs
// this as `prepack` before it packs the directory, and as `prepare` when it installs from git.

import { execFileSync } from "node:child_process";
import { copyFileSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { detectPlatform } from "./platform.js";

// Output goes to stderr, since callers of `npm pack` read the archive's name from stdout.
const runNpm = (...npmArguments) => execFileSync("npm", npmArguments, { stdio: ["ignore", 2, 2] });

function buildBinary() {
  const command = "build --release --locked -p hookproof --message-format json-render-diagnostics";
  const options = { cwd: "../..", encoding: "utf8", stdio: ["ignore", "pipe", 2], maxBuffer: Infinity };
  try {
    const messages = execFileSync("cargo", command.split(" "), options).trim().split("\n");
    return messages.map((line) => JSON.parse(line).executable).find(Boolean);
  } catch (cause) {
    if (cause.code !== "ENOENT") throw cause;
    const advice = "install Rust, or set HOOKPROOF_BINARY to the absolute path of a built binary";
    throw new Error(`building hookproof needs cargo; ${advice}`, { cause });
  }
}

if (!existsSync("node_modules/.bin/tsc")) {
  runNpm("ci", "--include=dev", "--ignore-scripts", "--no-dry-run");
}
for (const directory of ["bin", "dist", "src/hookproof"]) {
  rmSync(directory, { recursive: true, force: true });
}
runNpm("run", "build");
writeFileSync("dist/cjs/package.json", '{ "type": "commonjs" }\n');
mkdirSync("bin");
copyFileSync(process.env.HOOKPROOF_BINARY || buildBinary(), "bin/hookproof");
for (const name of ["LICENSE-APACHE", "LICENSE-MIT"]) copyFileSync(`../../${name}`, name);

// An archive runs only on its binary's platform, and npm would warn of its `prepare` script.
// `postpack` undoes these changes, or `postpublish` does, since `npm publish` reads them again.
if (["pack", "publish"].includes(process.env.npm_command)) {
  const manifest = JSON.parse(readFileSync("package.json", "utf8"));
  Object.assign(manifest, detectPlatform(readFileSync("bin/hookproof")));
  delete manifest.scripts.prepare;
  writeFileSync("package.json", `${JSON.stringify(manifest, null, 2)}\n`);
}
