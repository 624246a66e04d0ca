// The engine's panel. It asks once a second, and only while it can be seen.

import { engineStatus } from "./api.js";
import { byId, describePrefill, element, fill, number, setText } from "./dom.js";

const ASK_MS = 1000;
const [CACHED, USED, READ, ON_GPU] = [1, 2, 4, 8];
// Each has a label and a colour. An expert is drawn as the first whose flag it has.
const STATES = [
  [READ, "just read", "read"],
  [USED, "in use", "used"],
  [ON_GPU, "on the GPU", "gpu"],
  [CACHED, "cached", "cached"],
  [0, "on disk", "absent"],
];
const TIME = { disk: ["disk", "read"], memory: ["memory", "used"], compute: ["arithmetic", "violet"] };
const MEMORY = {
  experts: ["experts", "cached"],
  dense: ["dense weights", "used"],
  kv: ["KV and activations", "violet"],
  runtime: ["runtime", "grey"],
  free: ["free", "absent"],
};

const has = (flags, flag) => (flag ? flags & flag : !flags);
const size = (bytes) => (bytes < 2 ** 30 ? `${number(bytes / 2 ** 20)} MiB` : `${number(bytes / 2 ** 30, 1)} GiB`);
const milliseconds = (value) => `${number(value, value < 10 ? 1 : 0)} ms`;

export class EnginePanel {
  #timer = null;
  #isAsking = false;
  #shown = ""; // the last status, as text

  constructor() {
    document.addEventListener("visibilitychange", () => this.refresh());
    matchMedia("(prefers-color-scheme: dark)").onchange = () => (this.#shown = "");
  }

  async refresh() {
    clearTimeout(this.#timer);
    if (this.#isAsking || document.hidden || byId("engine").hidden || !byId("model").value) return;
    this.#isAsking = true;
    try {
      const status = await engineStatus(byId("model").value);
      if (this.#shown !== (this.#shown = JSON.stringify(status))) draw(status);
    } catch (error) {
      setText(byId("advice"), (this.#shown = error.message));
    }
    this.#isAsking = false;
    this.#timer = setTimeout(() => this.refresh(), ASK_MS);
  }
}

function draw({ advice, experts, memory, prefills, recent, running, waiting }) {
  const reading = prefills.map((each) => ` Reading a prompt: ${describePrefill(each)}.`);
  const words = advice.split(/(--[\w-]+)/).map((part, at) => (at % 2 ? element("code", {}, part) : part));
  fill(byId("advice"), [...words, reading[0]]);
  const lately = (value, write) => (recent && value !== null ? write(value) : "–");
  const figures = {
    "tokens/s": lately(recent?.tokens_per_second, (x) => number(x, 1)),
    "prompt tokens/s": lately(recent?.prompt_tokens_per_second, number),
    "hit rate": lately(recent?.hit_rate, (x) => `${number(100 * x)}%`),
    "read from disk": lately(recent?.bytes_per_second, (x) => `${size(x)}/s`),
    running: number(running),
    waiting: number(waiting),
  };
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  fill(byId("figures"), Object.entries(figures).map(figure));

  const perToken = (kind) => (recent?.tokens ? (1000 * recent.seconds[kind]) / recent.tokens : 0);
  drawParts("time", TIME, perToken, milliseconds);
  drawParts("memory", MEMORY, (part) => memory[part], size);
  byId("experts").hidden = !experts.length;
  if (experts.length) drawMap(experts);
}

function swatch(tag, colour) {
  const made = element(tag);
  made.style.background = `var(--${colour})`;
  return made;
}

function drawParts(id, parts, valueOf, write) {
  const [bar, legend] = [element("div", { className: "bar" }), element("ul", { className: "legend" })];
  const total = Object.keys(parts).reduce((sum, part) => sum + valueOf(part), 0);
  for (const [part, [label, colour]] of Object.entries(parts)) {
    bar.appendChild(swatch("span", colour)).style.width = `${total && (100 * valueOf(part)) / total}%`;
    legend.append(element("li", {}, swatch("i", colour), `${label} ${write(valueOf(part))}`));
  }
  fill(byId(id), [bar, legend]);
  setText(byId(`${id}-total`), write(total));
}

/** A row for each layer, and in it a hexadecimal digit of flags for each expert. */
function drawMap(layers) {
  const canvas = byId("map");
  const columns = Math.max(...layers.map((layer) => layer.length));
  const width = Math.max(1, Math.round((canvas.clientWidth * devicePixelRatio) / columns));
  const height = Math.max(1, Math.round(devicePixelRatio * Math.min(12, 200 / layers.length)));
  const gap = Math.min(width, height) > 4 ? 1 : 0;
  Object.assign(canvas, { width: columns * width, height: layers.length * height });

  const style = getComputedStyle(canvas);
  const context = canvas.getContext("2d");
  const counts = new Map(STATES.map(([flag]) => [flag, 0]));
  const corners = new Map(STATES.map(([flag]) => [flag, []]));
  layers.forEach((layer, row) => {
    for (let column = 0; column < layer.length; column++) {
      const flags = parseInt(layer[column], 16);
      corners.get(STATES.find(([flag]) => has(flags, flag))[0]).push(column * width, row * height);
      for (const [flag] of STATES) if (has(flags, flag)) counts.set(flag, counts.get(flag) + 1);
    }
  });
  for (const [flag, , colour] of STATES) {
    const each = corners.get(flag);
    context.fillStyle = style.getPropertyValue(`--${colour}`);
    for (let at = 0; at < each.length; at += 2) context.fillRect(each[at], each[at + 1], width - gap, height - gap);
  }

  const states = STATES.filter(([flag]) => flag !== ON_GPU || counts.get(flag));
  const words = ([flag, label]) => `${number(counts.get(flag))} ${label}`;
  fill(byId("map-legend"), states.map((state) => element("li", {}, swatch("i", state[2]), words(state))));
  setText(byId("expert-count"), `${layers.length} layers down, ${columns} across`);
  canvas.ariaLabel = `Experts by layer: ${states.map(words).join(", ")}`;
}
