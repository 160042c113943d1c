// Snippets that connect each client. They name the variable that holds a key, never the key.

import { byId, html, set, show } from "./dom.js";

// Model ids come from upstreams, and a snippet gets pasted into a shell.
const shell = (text) => (/^[\w./:@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const quoted = JSON.stringify;
const shellKey = (hasKey) => (hasKey ? '"$JAN_API_CLIENT_KEY"' : "unused");
const pythonKey = (hasKey) => (hasKey ? 'os.environ["JAN_API_CLIENT_KEY"]' : '"unused"');
const HELLO = '[{"role": "user", "content": "Hello"}]';

export const SNIPPETS = {
  curl: ({ url, model, hasKey }) => `curl ${shell(`${url}/chat/completions`)} \\
  ${hasKey ? '-H "Authorization: Bearer $JAN_API_CLIENT_KEY" ' : ""}-H "Content-Type: application/json" \\
  -d ${shell(`{"model": ${quoted(model)}, "messages": ${HELLO}}`)}`,

  "OpenAI SDK": ({ url, model, hasKey }) => `${hasKey ? "import os\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${quoted(url)}, api_key=${pythonKey(hasKey)})
reply = client.chat.completions.create(model=${quoted(model)}, messages=${HELLO})
print(reply.choices[0].message.content)`,

  "Anthropic SDK": ({ root, model, hasKey }) => `${hasKey ? "import os\n" : ""}from anthropic import Anthropic

client = Anthropic(base_url=${quoted(root)}, api_key=${pythonKey(hasKey)})
reply = client.messages.create(model=${quoted(model)}, max_tokens=1024, messages=${HELLO})
print(reply.content[-1].text)`,

  "Claude Code": ({ root, model, context, hasKey }) => `# On the gateway's own machine:
jan-api launch claude --model ${shell(model)}

# From any other:
export ANTHROPIC_BASE_URL=${shell(root)} ANTHROPIC_AUTH_TOKEN=${shellKey(hasKey)}
export ANTHROPIC_MODEL=${shell(model)} ANTHROPIC_DEFAULT_{OPUS,SONNET,HAIKU}_MODEL=${shell(model)}
${context ? `CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context} ` : ""}claude`,

  Codex: ({ url, model, context, hasKey }) => `# On the gateway's own machine:
jan-api launch codex --model ${shell(model)}

# From any other:
codex --model ${shell(model)} -c model_provider=jan ${context ? `-c model_context_window=${context} ` : ""}\\
  -c ${shell(`model_providers.jan={name="jan-api", base_url=${quoted(url)}, wire_api="responses"${hasKey ? ', env_key="JAN_API_CLIENT_KEY"' : ""}}`)}`,

  pi: ({ url, model, context, hasKey }) => `# On the gateway's own machine:
jan-api launch pi --model ${shell(model)}

# From any other, put this in ~/.pi/agent/models.json and run pi --provider jan:
{"providers": {"jan": {"baseUrl": ${quoted(url)}, "api": "openai-completions",
  "apiKey": "${hasKey ? "JAN_API_CLIENT_KEY" : "unused"}", "models": [${quoted({ id: model, contextWindow: context ?? undefined })}]}}}`,
};

export function showSnippet(status, client) {
  const picker = byId("model");
  const chosen = picker.value;
  const ids = status.models.filter((model) => !model.is_embedding).map((model) => model.id);
  if (!ids.length) ids.push("MODEL");
  show("model", ids.map((id) => set(html("option", id), { value: id })));
  picker.value = ids.includes(chosen) ? chosen : ids[0];
  const here = new URL(".", location.href).href.slice(0, -1);
  const root = status.prefix && here.endsWith(status.prefix) ? here.slice(0, -status.prefix.length) : here;
  const model = picker.value;
  const context = status.models.find(({ id }) => id === model)?.context_window;
  show("snippet", SNIPPETS[client]({ root, url: root + status.prefix, model, context, hasKey: status.key_required }));
}

export function copySnippet() {
  // navigator.clipboard is missing on plain HTTP, which is how a LAN reaches this page.
  getSelection().selectAllChildren(byId("snippet"));
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  byId("copy").textContent = "Copied";
  setTimeout(() => set(byId("copy"), { textContent: "Copy" }), 1500);
}
