// What the browser keeps. Each conversation has an entry of its own, so tabs do not undo each other.

const CHAT = "moe.chat.";
const VERSION = 1;

function read(name) {
  try {
    return JSON.parse(localStorage.getItem(name));
  } catch {
    return null;
  }
}

export const preference = (name) => read(`moe.${name}`);

export function setPreference(name, value) {
  try {
    localStorage.setItem(`moe.${name}`, JSON.stringify(value));
  } catch {
    // The storage is full, which saving the conversation will say.
  }
}

export function newConversation() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  return { version: VERSION, id, updated: Date.now(), settings: preference("settings") ?? {}, messages: [] };
}

export function loadConversation(id) {
  const found = read(CHAT + id);
  return found?.version === VERSION ? found : null;
}

/** The latest first. */
export function conversations() {
  const ids = Object.keys(localStorage).filter((name) => name.startsWith(CHAT));
  const found = ids.map((name) => loadConversation(name.slice(CHAT.length))).filter(Boolean);
  return found.sort((a, b) => b.updated - a.updated);
}

/** Throws if the storage is full. */
export function saveConversation(conversation) {
  conversation.updated = Date.now();
  localStorage.setItem(CHAT + conversation.id, JSON.stringify(conversation));
}

export const removeConversation = (id) => localStorage.removeItem(CHAT + id);
