// How a message looks.

import { copyButton, describePrefill, element, fill, number, setText, smallButton } from "./dom.js";
import { showMarkdown } from "./markdown.js";

export function submitsOnEnter(textarea, submit) {
  textarea.addEventListener("keydown", (event) => {
    const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
    event.preventDefault();
    submit();
  });
}

/** `resend` takes the edited text. */
export function questionView(message, resend) {
  const view = element("article", { className: "user", ariaLabel: "You" });
  const editButton = smallButton("Edit", edit);

  function show() {
    const text = element("div", { className: "text", dir: "auto" }, message.content);
    fill(view, [text, element("footer", {}, copyButton(() => message.content), editButton)]);
  }

  function edit() {
    const input = element("textarea", { value: message.content, ariaLabel: "Edited message" });
    const submit = () => input.value.trim() && resend(input.value);
    const cancel = () => (show(), editButton.focus());
    submitsOnEnter(input, submit);
    input.addEventListener("keydown", (event) => event.key === "Escape" && (event.stopPropagation(), cancel()));
    const warning = element("span", { className: "quiet" }, "This replaces what follows.");
    fill(view, [input, element("footer", {}, warning, smallButton("Cancel", cancel), smallButton("Resend", submit))]);
    input.focus();
  }

  show();
  return view;
}

/** Call the result's `refresh` when the message has changed. `retry` is only for the last one. */
export function answerView(message, retry) {
  const thoughts = element("div", { dir: "auto" });
  const summary = element("summary");
  const reasoning = element("details", { ontoggle: () => view.refresh() }, summary, thoughts);
  const content = element("div", { className: "prose" });
  const bar = element("progress", { ariaLabel: "Reading the prompt" });
  const error = element("p", { className: "error", role: "alert" });
  const facts = element("span", { className: "quiet facts" });
  const buttons = element("span", {}, copyButton(() => message.content), retry && smallButton("Retry", retry));
  const footer = element("footer", {}, facts, buttons);
  const view = element("article", { className: "assistant", ariaLabel: "Answer" }, reasoning, content, bar, error, footer);

  view.refresh = () => {
    const isLive = message.ending === undefined;
    reasoning.hidden = !message.reasoning;
    setText(summary, isLive && !message.content ? "Reasoning…" : "Reasoning");
    if (reasoning.open) setText(thoughts, message.reasoning.trim());
    showMarkdown(content, message.content);
    bar.hidden = !(isLive && message.prefill);
    if (message.prefill) Object.assign(bar, { max: message.prefill.total, value: message.prefill.processed });
    error.hidden = !message.error;
    setText(error, message.error ?? "");
    setText(facts, describe(message));
    buttons.hidden = view.ariaBusy = isLive;
  };
  view.refresh();
  return view;
}

function describe({ ending, prefill, usage, firstSeconds, speed }) {
  if (ending === undefined && !usage) {
    return prefill ? `Reading the prompt: ${describePrefill(prefill)}` : "Waiting for the engine…";
  }
  return [
    { stopped: "Stopped", length: "Cut off at its limit" }[ending],
    speed && `${number(speed, 1)} tokens/s`,
    usage && `${number(usage.tokens)} tokens`,
    usage && `first in ${number(firstSeconds, 1)} s`,
    usage && `${number(usage.cached)} of ${number(usage.prompt)} prompt tokens cached`,
  ].filter(Boolean).join(" · ");
}
