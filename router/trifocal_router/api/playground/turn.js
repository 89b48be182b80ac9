// A question and its answer, as the page shows them.

import { asPart, preview } from "./attachment.js";
import { copy } from "./clipboard.js";
import { announce, button, element } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";
import { duration, waterfall } from "./waterfall.js";

let turnsMade = 0;

export function userMessage({ text, attachments }) {
  const content = attachments.map(asPart);
  if (text) content.push({ type: "text", text });
  return { role: "user", content };
}

export class Turn {
  #draft;
  #request;
  #group = `turn-${turnsMade++}`;
  #choices = [];
  #failed = false;
  #waiting = element("p", { class: "waiting" });
  #cards = element("div", { class: "choices" });
  #summary = element("p", { class: "summary" });
  #footer;

  constructor(draft, request, hasKey) {
    this.#draft = draft;
    this.#request = request;
    this.#waiting.append(request.use_beam_search ? "Searching…" : "Waiting for the first token…");
    const buttons = [
      copyButton("curl", () => asCurl(request, hasKey)),
      copyButton("Python", () => asPython(request, hasKey)),
    ];
    this.#footer = element("footer", {}, this.#summary, element("div", { class: "copy" }, ...buttons));
    const answer = element("div", { class: "answer" }, this.#waiting, this.#cards, this.#footer);
    this.node = element("article", { class: "turn", "aria-busy": true }, question(draft), answer);
  }

  /** What this turn adds to the next request: nothing, if it has no answer. */
  get messages() {
    const chosen = this.#choices.find((choice) => choice.radio.checked);
    if (this.#failed || !chosen) return [];
    return [userMessage(this.#draft), { role: "assistant", content: chosen.text.data }];
  }

  add(chunk) {
    for (const { index, delta, logprobs, finish_reason } of chunk.choices) {
      while (this.#choices.length <= index) this.#addChoice();
      const choice = this.#choices[index];
      choice.thought.add(delta);
      choice.text.appendData(delta.content ?? "");
      for (const token of logprobs?.content ?? []) choice.logprobs.push(token.logprob);
      if (finish_reason === "length") choice.card.append(element("p", { class: "note" }, "Cut at the token limit"));
      if (finish_reason === "repetition") choice.card.append(element("p", { class: "note" }, "Stopped in a loop"));
      if (finish_reason && this.#request.use_beam_search) choice.score.append(`score ${this.#score(choice)}`);
    }
    if (chunk.usage) this.#summary.append(summary(chunk.usage, chunk.stages ?? []));
    if (chunk.stages?.length) this.#footer.before(waterfall(chunk.stages));
  }

  stop() {
    this.#summary.append("Stopped");
  }

  fail(error) {
    this.#failed = true;
    this.#footer.before(element("p", { class: "error", role: "alert" }, error.message));
  }

  end() {
    this.#waiting.remove();
    this.node.setAttribute("aria-busy", false);
  }

  /** Returns the score that the server ranks beams by. */
  #score({ logprobs }) {
    const total = logprobs.reduce((sum, logprob) => sum + logprob, 0);
    return (total / logprobs.length ** (this.#request.length_penalty ?? 1)).toFixed(3);
  }

  #addChoice() {
    const { use_beam_search, n = 1 } = this.#request;
    const radio = element("input", { type: "radio", name: this.#group });
    radio.checked = !this.#choices.length;
    const name = `${use_beam_search ? "Beam" : "Answer"} ${this.#choices.length + 1}`;
    const score = element("span", { class: "score" });
    const label = element("label", { title: "The chat continues from the chosen answer" }, radio, name, score);
    label.hidden = n === 1 && !use_beam_search;
    const text = new Text();
    const thought = new Thought();
    const words = element("p", { class: "text", dir: "auto" }, text);
    const card = element("div", { class: "choice" }, label, thought.node, words);
    this.#choices.push({ card, radio, score, text, thought, logprobs: [] });
    this.#waiting.remove();
    this.#cards.append(card);
  }
}

/** An answer's thought. It shows while it is written, and folds away when the answer begins. */
class Thought {
  #text = new Text();
  #isOver = false;
  node = element(
    "details",
    { class: "thought", hidden: "", open: "" },
    element("summary", {}, "Thought"),
    element("p", { dir: "auto" }, this.#text),
  );

  add({ reasoning, content }) {
    if (reasoning) {
      this.#text.appendData(reasoning);
      this.node.hidden = false;
    }
    if (content?.trim() && !this.#isOver) {
      this.#isOver = true;
      this.node.open = false;
    }
  }
}

function question({ text, attachments }) {
  const chosen = ({ pages }) => element("span", {}, pages.trim() ? `Pages ${pages}` : "All pages");
  const pictures = attachments.map((attachment) => preview(attachment, chosen(attachment)));
  const words = element("p", { class: "text", dir: "auto" }, text);
  return element("div", { class: "question" }, element("div", { class: "images" }, ...pictures), words);
}

function summary(usage, stages) {
  const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
  const parts = [`${usage.prompt_tokens} prompt tokens (${cached} cached)`, `${usage.completion_tokens} generated`];
  const inThoughts = usage.completion_tokens_details?.reasoning_tokens;
  if (inThoughts) parts.push(`${inThoughts} of them in thought`);
  if (stages.length) parts.push(duration(Math.max(...stages.map((stage) => stage.end))));
  return parts.join(" · ");
}

function copyButton(language, snippet) {
  return button(`Copy as ${language}`, async () => {
    announce((await copy(snippet())) ? `Copied as ${language}.` : "The browser refused to copy.");
  });
}
