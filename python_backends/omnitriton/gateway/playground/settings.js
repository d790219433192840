// The voice, the speed and the instructions, and the list of voices behind them.

import { connection, json, models } from "./connection.js";
import { $ } from "./dom.js";
import { keep, kept } from "./drafts.js";
import { State } from "./state.js";
import { can, view } from "./tabs.js";

export const form = $("#settings");
const { voice, speed, instructions } = form.elements;

/** The server's, as `{ id, name, kind }`. */
export const voices = new State([]);

export const speaking = () => (can("speaks") ? { voice: voice.value, speed: Number(speed.value) } : {});
export const chatInstructions = () => instructions.value;

export async function listVoices() {
  const listed = can("speaks") ? (await json("audio/voices")).voices : [];
  if (JSON.stringify(listed) !== JSON.stringify(voices.value)) voices.set(listed);
}

/** The choice is kept even while a server lacks that voice. */
export function choose(id) {
  keep("settings.voice", id);
  voice.selectedIndex = Math.max(0, voices.value.findIndex((each) => each.id === id));
}

/** Others may have added or deleted some. A failure shows in the connection's state, whose recovery asks again. */
export const refreshVoices = () => connection.value === "ready" && listVoices().catch(() => {});

function showSpeed() {
  $("#speed").textContent = speed.ariaValueText = `${Number(speed.value).toFixed(1)}×`;
}

voices.watch((listed) => {
  voice.replaceChildren(...listed.map(({ id, name }) => new Option(name, id)));
  choose(kept("settings.voice") ?? "");
});
for (const state of [connection, models, view]) state.watch(refreshVoices);
addEventListener("focus", refreshVoices);
voice.onchange = () => choose(voice.value);
speed.oninput = showSpeed;
form.onsubmit = (event) => event.preventDefault();
showSpeed();
