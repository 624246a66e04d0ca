// Requests to the gateway that served this page.

import { byId } from "./dom.js";

// Each arrival wakes the browser and is drawn, which takes CPU time that the engine could use.
const STREAM_MS = 300;
const KEY = "moe.key";
let asking = null; // requests that lack the key share one dialog

const storedKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

/** Resolves to whether the user gave one. */
function askForKey() {
  const dialog = byId("key");
  const { key, remember } = dialog.querySelector("form").elements;
  byId("key-problem").hidden = storedKey() === null;
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
  dialog.returnValue = key.value = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.returnValue) (remember.checked ? localStorage : sessionStorage).setItem(KEY, key.value.trim());
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
  });
}

async function request(path, options, mayAsk = true) {
  for (;;) {
    const key = storedKey();
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(unreachable);
    if (response.ok) return response;
    if (response.status === 401 && mayAsk && (key !== storedKey() || (await (asking ??= askForKey())))) continue;
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error("The server cannot be reached. Is moe-serve running?");
}

export async function listModels() {
  const { data } = await (await request("v1/models")).json();
  return data.map((model) => model.id);
}

export async function engineStatus(model) {
  return (await request(`engine?${new URLSearchParams({ model })}`, {}, false)).json();
}

/** Yields the chunks of a chat completion, in the groups in which they arrive. */
export async function* streamChat(fields, signal) {
  const asked = { ...fields, stream: true, return_progress: true, stream_interval_ms: STREAM_MS };
  asked.stream_options = { include_usage: true, continuous_usage_stats: true };
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(asked), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Error("The server ended the answer early.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
    const chunks = data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    yield chunks.filter((chunk) => !chunk.error);
    for (const { error } of chunks) if (error) throw new Error(error.message);
    if (data.includes("[DONE]")) return;
  }
}
