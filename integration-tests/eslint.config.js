// Covers all JavaScript and TypeScript in the repository. The patterns are relative to the
// repository root, where .ci/lint runs eslint.
import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  globalIgnores(["target", "**/.venv", "proto/node/dist", "proto/node/src/hookproof"]),
  js.configs.recommended,
  { files: ["**/*.{ts,cts}"], extends: [typescript.configs.recommended] },
  { ignores: ["verifier/**"], languageOptions: { globals: globals.node } },
  { files: ["verifier/**/*.js", "integration-tests/tests/page/*.js", "**/live_page.mjs"], languageOptions: { globals: globals.browser } },
  // A `using` declaration is there for its disposal.
  { files: ["**/*.ts"], rules: { "@typescript-eslint/no-unused-vars": ["error", { ignoreUsingDeclarations: true }] } },
  { files: ["**/*.cts"], rules: { "@typescript-eslint/no-require-imports": ["error", { allowAsImport: true }] } },
  { files: ["integration-tests/tests/node/runners/jest*"], languageOptions: { globals: globals.jest } },
  // Vitest and Playwright read a fixture's dependencies from its parameter pattern, so the
  // pattern is required even when it is empty.
  { rules: { "no-empty-pattern": ["error", { allowObjectPatternsAsParameters: true }] } },
);
