// Fill a message with the model's answer, as it comes.

import { streamChat } from "./api.js";

const TEXT_SETTINGS = ["reasoning_effort"];

function request(model, settings, earlier) {
  const { system, ...sampling } = settings;
  const given = Object.entries(sampling).filter(([, value]) => value !== "");
  const said = earlier.filter((message) => message.content);
  const messages = said.map(({ role, content, reasoning }) => ({ role, content, ...(reasoning && { reasoning }) }));
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(given.map(([name, value]) => [name, TEXT_SETTINGS.includes(name) ? value : Number(value)])),
  };
}

function counts({ completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details }) {
  return { tokens, prompt, cached: details.cached_tokens };
}

/** `message` is the conversation's last. When this returns, it has an `ending`. */
export async function answer(model, conversation, message, signal, changed) {
  const sentAt = performance.now();
  let [first, ending] = [null, "error"];
  try {
    const fields = request(model, conversation.settings, conversation.messages.slice(0, -1));
    for await (const chunks of streamChat(fields, signal)) {
      const now = performance.now();
      for (const { choices: [choice], prompt_progress: prefill, usage } of chunks) {
        message.prefill = prefill;
        message.content += choice?.delta.content ?? "";
        message.reasoning += choice?.delta.reasoning ?? "";
        ending = choice?.finish_reason ?? ending;
        if (usage) message.usage = counts(usage);
      }
      if (message.usage) {
        first ??= { now, tokens: message.usage.tokens };
        message.firstSeconds = (first.now - sentAt) / 1000;
        const later = message.usage.tokens - first.tokens;
        if (later) message.speed = (1000 * later) / (now - first.now);
      }
      changed();
    }
  } catch (error) {
    if (signal.aborted) ending = "stopped";
    else message.error = error.message;
  }
  delete message.prefill;
  message.ending = ending;
}
