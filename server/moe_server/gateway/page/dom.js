// Elements are built one by one, and strings only ever become text. Nothing is parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, children.flat());
  return made;
}

/** Replace an element's children. Those that are false, null or empty are left out. */
export function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) if (child) parent.append(child);
}

/** Text that has not changed is not drawn again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function smallButton(label, onclick) {
  return element("button", { type: "button", className: "small", onclick }, label);
}

export function copyButton(text) {
  const button = smallButton("Copy", async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  button.hidden = !navigator.clipboard; // browsers give it only to loopback and HTTPS
  return button;
}

const FORMATS = [0, 1].map((n) => new Intl.NumberFormat("en", { minimumFractionDigits: n, maximumFractionDigits: n }));

export function number(value, digits = 0) {
  return FORMATS[digits].format(value);
}

export function duration(seconds) {
  return seconds < 100 ? `${number(seconds)} s` : `${number(seconds / 60)} min`;
}

export function describePrefill({ processed, total, time_left_ms: left }) {
  const time = left === null ? "" : `, ${duration(left / 1000)} left`;
  return `${number(processed)} of ${number(total)} tokens${time}`;
}
