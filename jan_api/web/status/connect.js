// Snippets that connect each client. Each is one command for bash or zsh, without comments, which an
// interactive zsh would try to run. They name the variable that holds a key, never the key.

import { byId, having, html, remembered, show } from "./dom.js";

const USUAL_PORT = 1337;
const VARIABLE = "JAN_API_CLIENT_KEY";
const HELLO = '[{"role": "user", "content": "Hello"}]';

let copied = "";

// Model ids come from upstreams, and a snippet gets pasted into a shell.
const shell = (text) => (/^[\w./:@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const quoted = JSON.stringify;
const continued = (...lines) => lines.filter(Boolean).join(" \\\n  ");

function python({ hasKey }, module, client, url, ...lines) {
  const key = hasKey ? `os.environ["${VARIABLE}"]` : '"unused"';
  const imports = `${hasKey ? "import os\n" : ""}from ${module} import ${client}\n`;
  return ["python3 <<'EOF'", imports, `client = ${client}(base_url=${quoted(url)}, api_key=${key})`, ...lines, "EOF"].join("\n");
}

// `byHand` connects it from any machine. An `agent` can also be started by `jan-api launch`.
export const CLIENTS = {
  curl: {
    label: "curl",
    byHand: ({ url, model, hasKey }) =>
      continued(
        `curl ${shell(`${url}/chat/completions`)}`,
        `${hasKey ? `-H "Authorization: Bearer $${VARIABLE}" ` : ""}-H "Content-Type: application/json"`,
        `-d ${shell(`{"model": ${quoted(model)}, "messages": ${HELLO}}`)}`,
      ),
  },
  openai: {
    label: "OpenAI SDK",
    byHand: (it) =>
      python(it, "openai", "OpenAI", it.url,
        `reply = client.chat.completions.create(model=${quoted(it.model)}, messages=${HELLO})`,
        "print(reply.choices[0].message.content)",
      ),
  },
  anthropic: {
    label: "Anthropic SDK",
    byHand: (it) =>
      python(it, "anthropic", "Anthropic", it.root,
        `reply = client.messages.create(model=${quoted(it.model)}, max_tokens=1024, messages=${HELLO})`,
        "print(reply.content[-1].text)",
      ),
  },
  claude: {
    label: "Claude Code",
    agent: true,
    byHand: ({ root, model, limits, hasKey }) =>
      continued(
        "env -u ANTHROPIC_API_KEY CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1",
        `ANTHROPIC_BASE_URL=${shell(root)} ANTHROPIC_AUTH_TOKEN=${hasKey ? `"$${VARIABLE}"` : "unused"}`,
        `ANTHROPIC_MODEL=${shell(model)} ANTHROPIC_DEFAULT_{FABLE,OPUS,SONNET,HAIKU}_MODEL=${shell(model)}`,
        limits && `CLAUDE_CODE_MAX_CONTEXT_TOKENS=${limits.context} CLAUDE_CODE_MAX_OUTPUT_TOKENS=${limits.output}`,
        "claude",
      ),
  },
  codex: {
    label: "Codex",
    agent: true,
    byHand: ({ url, model, limits, hasKey }) =>
      continued(
        `codex --model=${shell(model)} -c model_provider=jan-api -c web_search=disabled`,
        limits && `-c model_context_window=${limits.context}`,
        `-c ${shell(`model_providers.jan-api={name="jan-api", base_url=${quoted(url)}, wire_api="responses"${hasKey ? `, env_key="${VARIABLE}"` : ""}}`)}`,
      ),
  },
  opencode: {
    label: "opencode",
    agent: true,
    byHand({ url, model, limits, hasKey }) {
      const provider = { npm: "@ai-sdk/openai-compatible", env: hasKey ? [VARIABLE] : [], options: { baseURL: url }, models: { [model]: { limit: limits } } };
      const settings = { model: `jan-api/${model}`, small_model: `jan-api/${model}`, enabled_providers: ["jan-api"], provider: { "jan-api": provider } };
      // It would replace {env:NAME} or {file:PATH} in a model's name.
      return continued(`OPENCODE_CONFIG_CONTENT=${shell(quoted(settings).replace(/\{(?=env:|file:)/g, "\\u007b"))}`, "opencode");
    },
  },
  pi: {
    label: "pi",
    agent: true,
    // In a folder of its own, or it would overwrite the user's models.json.
    byHand({ url, model, limits, hasKey }) {
      const models = [{ id: model, contextWindow: limits?.context, maxTokens: limits?.output }];
      const provider = { baseUrl: url, api: "openai-completions", apiKey: hasKey ? VARIABLE : "unused", models };
      return continued(
        "mkdir -p ~/.pi/jan-api &&",
        `printf %s ${shell(quoted({ providers: { "jan-api": provider } }))} > ~/.pi/jan-api/models.json &&`,
        `PI_CODING_AGENT_DIR=~/.pi/jan-api pi --provider jan-api --model ${shell(model)}`,
      );
    },
  },
};

export function showSnippets(status, name) {
  const connection = connectionTo(status, pickModel(status));
  const client = CLIENTS[name];
  const port = status.port === USUAL_PORT ? "" : ` --port ${status.port}`;
  show(
    "snippets",
    client.agent && block("On the gateway's machine", `jan-api launch ${name}${port} --model ${shell(connection.model)}`),
    block(client.agent ? "On any other machine" : "In a terminal", client.byHand(connection)),
  );
  byId("key-hint").hidden = !status.key_required;
}

// Local models come first, so that a project goes to a hosted one only by choice.
function pickModel({ models }) {
  // No quoting keeps a terminal from acting on a pasted control character.
  const usable = models.filter((model) => !model.is_embedding && !model.is_empty && !/\p{C}/u.test(model.id));
  usable.sort((a, b) => a.is_hosted - b.is_hosted);
  if (!usable.length) usable.push({ id: "MODEL" });
  const option = ({ id, is_hosted }) => having(html("option", id, is_hosted && " (hosted)"), { value: id, "data-key": id });
  show("model", usable.map(option));
  const model = usable.find(({ id }) => id === remembered("model")) ?? usable[0];
  if (byId("model").value !== model.id) byId("model").value = model.id;
  return model;
}

function connectionTo({ prefix, key_required: hasKey }, { id, context_window: context, max_output_tokens: most }) {
  const here = new URL(".", location.href).href.slice(0, -1);
  const root = prefix && here.endsWith(prefix) ? here.slice(0, -prefix.length) : here;
  // As `jan-api launch` sets it: agents keep this much of the window free.
  const limits = context ? { context, output: Math.min(Math.ceil(context / 8), 32_000, most ?? Infinity) } : undefined;
  return { root, url: root + prefix, model: id, limits, hasKey };
}

// "Copied" stays for as long as the block shows what was copied last.
function block(title, command) {
  const copy = having(html("button.copy", command === copied ? "Copied" : "Copy"), { "aria-label": `Copy: ${title}` });
  return html("div.snippet", html("div.heading", html("h3", title), copy), html("pre", command));
}

byId("snippets").onclick = ({ target }) => {
  if (!target.matches(".copy")) return;
  const text = target.closest(".snippet").querySelector("pre");
  // navigator.clipboard is missing on plain HTTP, which is how a LAN reaches this page.
  getSelection().selectAllChildren(text);
  if (!document.execCommand("copy")) return;
  getSelection().removeAllRanges();
  copied = text.textContent;
  for (const button of document.querySelectorAll(".copy")) show(button, button === target ? "Copied" : "Copy");
};
