// Fires the current folder's hooks through Cursor's own loader and executor.
// Arguments: a copy of @cursor/sdk's index.js that test_cursor.py has opened up, and a transport.
// It prints what was loaded, and then answers each line of JSON on its input with another.
import { createInterface } from "node:readline";

const [index, transport] = process.argv.slice(2);
await import(index);
await globalThis.load();
const runtime = await globalThis.hooksRuntime(
  { projectRoot: process.cwd(), workspaceRoots: [process.cwd()] },
  { includeEnterpriseHooks: false, useCommandHookStdinTransport: transport === "stdin" },
);
const executor = runtime.createSessionRuntime().hookExecutor;
const { errors, projectHooks } = runtime.hooksConfig;
const mode = executor.getCommandHookPayloadTransportMode();
console.log(JSON.stringify({ errors, events: Object.keys(projectHooks?.hooks ?? {}), mode }));

let runs = [];
executor.options.onHookRun = ({ source, status }) => runs.push({ source, status });
for await (const line of createInterface({ input: process.stdin })) {
  const { step, request } = JSON.parse(line);
  runs = [];
  const reply = (await executor.executeHookForStep(step, request)) ?? {};
  console.log(JSON.stringify({ reply, runs }));
}
process.exit(0);
