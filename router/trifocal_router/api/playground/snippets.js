// A request as a command or a program. Neither holds the API key: they read it from the environment.

import { ROOT } from "./api.js";

// The keywords that OpenAI's client knows. Other fields go in `extra_body`.
const OPENAI_FIELDS = ["messages", "temperature", "top_p", "seed", "n", "max_tokens", "logprobs", "response_format"];
const KEY_VARIABLE = "TRIFOCAL_API_KEY";

/**
 * The body goes in a here-document, since an image is too long for an argument. The shell expands nothing there, and
 * no line of JSON can spell the delimiter. Base64 is folded, since a terminal may cut a long line: `-d` joins it again.
 */
export function asCurl(request, hasKey) {
  const url = new URL("v1/chat/completions", ROOT).href.replaceAll("'", "%27");
  const body = json(request, 2).replace(/[A-Za-z0-9+/]{500}/g, "$&\n");
  let headers = "-H 'Content-Type: application/json'";
  if (hasKey) headers += ` -H "Authorization: Bearer $${KEY_VARIABLE}"`;
  return `curl --globoff '${url}' ${headers} -d @- <<'END_OF_BODY'\n${body}\nEND_OF_BODY\n`;
}

export function asPython(request, hasKey) {
  const { model = "any", ...others } = request;
  const fields = Object.entries(others);
  const keywords = fields.filter(([name]) => OPENAI_FIELDS.includes(name));
  const extras = fields.filter(([name]) => !OPENAI_FIELDS.includes(name));
  if (extras.length) keywords.push(["extra_body", Object.fromEntries(extras)]);
  const key = hasKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  return [
    ...(hasKey ? ["import os", ""] : []),
    "import openai",
    "",
    `client = openai.OpenAI(base_url=${json(new URL("v1", ROOT).href)}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    `    model=${json(model)},`,
    ...keywords.map(([name, value]) => `    ${name}=${python(value, "    ")},`),
    ")",
    'print(*(choice.message.content for choice in reply.choices), sep="\\n\\n")',
    "",
  ].join("\n");
}

/** Writes JSON, and also escapes the control characters that JSON lets through, which a terminal would act on. */
function json(value, indent) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, indent).replace(/[\u007f-\u009f\u2028\u2029]/g, escape);
}

/** Writes a JSON value as a Python literal: on one line if it is short, and otherwise with a line for each item. */
function python(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return json(value);
  const inner = `${indent}    `;
  const isList = Array.isArray(value);
  const items = Object.entries(value).map(([key, item]) => (isList ? "" : `${json(key)}: `) + python(item, inner));
  const [open, close] = isList ? "[]" : "{}";
  const flat = items.join(", ");
  if (flat.length < 80 && !flat.includes("\n")) return open + flat + close;
  const lines = items.map((item) => `${inner}${item},\n`);
  return `${open}\n${lines.join("")}${indent}${close}`;
}
