// Starts Swagger UI, and puts this gateway's own models into the examples.
// The description is public, so it says MODEL. The names come from /models, with the key that was authorized.

const PLACEHOLDER = "MODEL";
const domNode = document.getElementById("swagger-ui");
const spec = await (await fetch(domNode.dataset.spec)).json();
const patterns = Object.values(spec.paths).map((path) => path.post?.["x-model-pattern"]).filter(Boolean);

async function listModels(key) {
  const headers = key ? { Authorization: `Bearer ${key.trim()}` } : {};
  try {
    const { data } = await (await fetch(domNode.dataset.spec.replace("openapi.json", "models"), { headers })).json();
    // A local model before a hosted one, and the operator's own before one that was merely found on the disk.
    return data.filter((model) => !model.empty).sort((a, b) => a.hosted - b.hosted || a.discovered - b.discovered);
  } catch {
    return null;
  }
}

// A route without a pattern takes a model that no route's pattern claims.
function suits(model, pattern) {
  const matches = (it) => new RegExp(it, "i").test(`${model.id} ${model.embedding ? "embedding" : ""}`);
  return pattern ? matches(pattern) : !model.embedding && !patterns.some(matches);
}

function nameModel(route, path, models) {
  const id = models?.find((model) => suits(model, path.post?.["x-model-pattern"]))?.id ?? PLACEHOLDER;
  for (const parameter of path.parameters ?? []) if (parameter.example === PLACEHOLDER) parameter.example = id;
  const { "application/json": json, "multipart/form-data": form } = path.post?.requestBody?.content ?? {};
  if (form) form.schema.properties.model.example = id;
  else if (json?.example.model === PLACEHOLDER) json.example.model = id;
  else return;
  if (id === PLACEHOLDER) {
    const why = models ? "None of this key's models seems to suit this route." : "Authorize, and a model is filled in.";
    path.post.description = `${why} You can write any in place of ${PLACEHOLDER}.`;
  }
  // An editor that is already open keeps its text, which may have been changed by hand.
  const text = ui.oas3Selectors.requestBodyValue(route, "post");
  if (typeof text === "string") {
    const value = text.replace(`"${PLACEHOLDER}"`, () => JSON.stringify(id));
    ui.oas3Actions.setRequestBodyValue({ value, pathMethod: [route, "post"] });
  }
}

async function showExamples(key) {
  const [models, named] = [await listModels(key), structuredClone(spec)];
  for (const [route, path] of Object.entries(named.paths)) nameModel(route, path, models);
  ui.specActions.updateSpec(JSON.stringify(named));
}

const authorize = (original) => (schemes) => {
  showExamples(Object.values(schemes)[0].value);
  return original(schemes);
};
const followKey = () => ({ statePlugins: { auth: { wrapActions: { authorize } } } });
// Left on, the validator would send the spec's address to an outside service.
const ui = SwaggerUIBundle({ domNode, spec, validatorUrl: null, plugins: [followKey] });
showExamples();
