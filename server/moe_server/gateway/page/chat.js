// The open conversation, and the list of the others.

import { answer } from "./answer.js";
import { byId, element, fill, smallButton } from "./dom.js";
import { answerView, questionView, submitsOnEnter } from "./messages.js";
import * as store from "./store.js";

const SAVE_MS = 5000;

export function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

export class Chat {
  #answering = new Map(); // by id: each conversation that is being answered, and how to stop that
  #model;
  #onOpen;

  /** `model` resolves to the name to ask for. */
  constructor(model, onOpen) {
    this.#model = model;
    this.#onOpen = onOpen;
    byId("composer").onsubmit = (event) => (event.preventDefault(), this.#send());
    submitsOnEnter(byId("prompt"), () => this.#send());
    byId("stop").onclick = () => this.#stop();
    byId("new-chat").onclick = () => this.#choose(null);
    addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !document.querySelector("dialog[open]")) this.#stop();
    });
    addEventListener("pagehide", () => this.#answering.forEach(({ conversation }) => this.save(conversation)));
    addEventListener("storage", (event) => this.#followOtherTab(event.key));
    this.#open(sessionStorage.getItem("moe.open"));
  }

  #open(id) {
    this.conversation = this.#answering.get(id)?.conversation ?? this.#stored(id) ?? store.newConversation();
    sessionStorage.setItem("moe.open", this.conversation.id);
    this.#draw();
  }

  #stored(id) {
    const found = store.loadConversation(id);
    const last = found?.messages.at(-1);
    if (last) last.ending ??= "stopped"; // its page was closed
    return found;
  }

  #choose(id) {
    this.#open(id);
    this.#onOpen();
    byId("prompt").focus();
  }

  #followOtherTab(key) {
    if (key === `moe.chat.${this.conversation.id}`) this.#open(this.conversation.id);
    else this.#drawList();
  }

  #remove(id, title) {
    if (!confirm(`Delete “${title}”?`)) return;
    const live = this.#answering.get(id);
    if (live) live.conversation.messages = [];
    live?.controller.abort();
    store.removeConversation(id);
    if (id === this.conversation.id) this.#open(null);
    else this.#drawList();
    byId("new-chat").focus();
  }

  save(conversation = this.conversation) {
    try {
      if (conversation.messages.length) store.saveConversation(conversation);
    } catch {
      showProblem("This chat could not be saved: the browser's storage is full. Delete some others.");
    }
  }

  #send() {
    const input = byId("prompt");
    if (!input.value.trim() || this.#answering.has(this.conversation.id)) return;
    this.#ask(this.conversation.messages.length, input.value);
    input.value = "";
  }

  #stop() {
    this.#answering.get(this.conversation.id)?.controller.abort();
  }

  /** The question takes the place of the messages from `at` on. */
  async #ask(at, content) {
    const { conversation } = this;
    const message = { role: "assistant", content: "", reasoning: "" };
    const live = { conversation, controller: new AbortController() };
    this.#stop();
    this.#answering.set(conversation.id, live);
    conversation.messages.splice(at, Infinity, { role: "user", content }, message);
    showProblem("");
    this.save();
    this.#draw();
    byId("announcement").textContent = "";
    byId("prompt").focus();

    let savedAt = performance.now();
    const refresh = () => {
      if (conversation === this.conversation) this.#following(() => byId("messages").lastChild.refresh());
      if (performance.now() > savedAt + SAVE_MS) this.save(conversation), (savedAt = performance.now());
    };
    await answer(await this.#model(), conversation, message, live.controller.signal, refresh);
    if (this.#answering.get(conversation.id) !== live) return; // an edit has taken its place
    this.#answering.delete(conversation.id);
    refresh();
    this.save(conversation);
    this.#drawButtons();
    byId("announcement").textContent = message.ending === "stop" ? "The answer is complete." : "";
  }

  /** Keep the end in view, unless the user has scrolled away from it. */
  #following(change) {
    const scroller = byId("scroller");
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    change();
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  #draw() {
    const { messages } = this.conversation;
    const views = messages.map((message, at) => {
      if (message.role === "user") return questionView(message, (text) => this.#ask(at, text));
      return answerView(message, at === messages.length - 1 && (() => this.#ask(at - 1, messages[at - 1].content)));
    });
    fill(byId("messages"), views);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    this.#drawButtons();
    this.#drawList();
  }

  #drawButtons() {
    const isAnswering = this.#answering.has(this.conversation.id);
    if (!isAnswering && document.activeElement === byId("stop")) byId("prompt").focus();
    byId("send").hidden = isAnswering;
    byId("stop").hidden = !isAnswering;
  }

  #drawList() {
    const items = store.conversations().map(({ id, messages }) => {
      const title = messages[0].content.trim().slice(0, 60);
      const open = element("button", { className: "title", onclick: () => this.#choose(id) }, title);
      const remove = smallButton("✕", () => this.#remove(id, title));
      open.ariaCurrent = id === this.conversation.id;
      remove.ariaLabel = `Delete ${title}`;
      return element("li", {}, open, remove);
    });
    fill(byId("chat-list"), items);
  }
}
