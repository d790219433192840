// What outlasts a reload: the fields marked `data-kept`, and whatever a view asks to keep. It goes with the browser's tab.

import { $$ } from "./dom.js";

const memory = new Map(); // storage can be full or forbidden, and the page must work without it

export function keep(name, value) {
  memory.set(name, value);
  try {
    sessionStorage.removeItem(name);
    sessionStorage.setItem(name, value);
  } catch {}
}

export function kept(name) {
  try {
    return memory.get(name) ?? sessionStorage.getItem(name);
  } catch {
    return null;
  }
}

/** Sets a field as typing would. */
export function fill(field, value) {
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

for (const field of $$("[data-kept]")) {
  const name = `${field.form.id}.${field.name}`;
  field.value = kept(name) ?? field.value;
  field.addEventListener("input", () => keep(name, field.value));
}
