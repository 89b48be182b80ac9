// The chat: takes a message from the composer, sends it, and feeds the answer to its turn.

import { streamChat } from "./api.js";
import { restoreDraft, setUpComposer, showBusy, takeDraft } from "./composer.js";
import { announce, byId } from "./dom.js";
import { monitor } from "./monitor.js";
import { apiKey, buildRequest, checkSettings, setUpSettings } from "./settings.js";
import { Turn, userMessage } from "./turn.js";

const conversation = byId("conversation");
let turns = [];
let running = null; // the AbortController of the request in flight

async function send() {
  if (running || !checkSettings()) return;
  const draft = takeDraft();
  const request = buildRequest([...turns.flatMap((turn) => turn.messages), userMessage(draft)]);
  const key = apiKey();
  const turn = new Turn(draft, request, Boolean(key));
  turns.push(turn);
  byId("turns").append(turn.node);
  conversation.scrollTop = conversation.scrollHeight;
  running = new AbortController();
  showBusy(true);
  announce("");
  try {
    for await (const chunk of streamChat(request, key, running.signal)) turn.add(chunk);
    announce("Answered.");
  } catch (error) {
    if (running.signal.aborted) turn.stop();
    else turn.fail(error);
  }
  turn.end();
  if (turns.includes(turn) && !turn.messages.length) restoreDraft(draft);
  running = null;
  showBusy(false);
}

function stop() {
  running?.abort();
}

function newChat() {
  stop();
  turns = [];
  byId("turns").replaceChildren();
  announce("");
  byId("prompt").focus();
}

/** Keeps the end of the conversation in view as it grows, unless the reader has scrolled up. */
function followAnswers() {
  let following = true;
  let lastTop = 0;
  conversation.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = conversation;
    const isAtEnd = scrollHeight - scrollTop - clientHeight < 8;
    if (isAtEnd) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => {
    if (following) conversation.scrollTop = conversation.scrollHeight;
  });
  for (const node of [conversation, byId("turns")]) observer.observe(node);
}

setUpSettings();
setUpComposer(send);
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", newChat);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
});
followAnswers();
monitor();
