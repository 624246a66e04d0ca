// Put the page together: its panels, the choice of model, and the settings.

import { listModels } from "./api.js";
import { Chat, showProblem } from "./chat.js";
import { byId, element, fill } from "./dom.js";
import { EnginePanel } from "./engine.js";
import { preference, setPreference } from "./store.js";

const PANELS = ["chats", "engine"];
const narrow = matchMedia("(max-width: 999px)");
const engine = new EnginePanel();
const chat = new Chat(chosenModel, () => narrow.matches && showPanel("chats", false));

function showPanel(name, isShown) {
  byId(name).hidden = !isShown;
  byId(`toggle-${name}`).ariaExpanded = isShown;
  engine.refresh();
}

function arrangePanels() {
  for (const name of PANELS) showPanel(name, !narrow.matches && (preference(name) ?? true));
}

function togglePanel(name) {
  const isShown = byId(name).hidden;
  if (narrow.matches) arrangePanels();
  else setPreference(name, isShown);
  showPanel(name, isShown);
}

async function loadModels() {
  try {
    const names = await listModels();
    const chosen = preference("model");
    fill(byId("model"), names.map((value) => element("option", { value, selected: value === chosen }, value)));
    showProblem(names.length ? "" : "The server has no model loaded.");
    engine.refresh();
  } catch (error) {
    showProblem(error.message);
  }
}

async function chosenModel() {
  if (!byId("model").value) await loadModels();
  return byId("model").value;
}

function editSettings() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  for (const field of form.elements) if (field.name) field.value = chat.conversation.settings[field.name] ?? "";
  form.oninput = () => {
    chat.conversation.settings = Object.fromEntries(new FormData(form));
    setPreference("settings", chat.conversation.settings);
  };
  dialog.onclose = () => chat.save();
  dialog.showModal();
}

for (const name of PANELS) byId(`toggle-${name}`).onclick = () => togglePanel(name);
byId("open-settings").onclick = editSettings;
byId("model").onchange = () => (setPreference("model", byId("model").value), engine.refresh());
narrow.onchange = arrangePanels;
arrangePanels();
loadModels();
