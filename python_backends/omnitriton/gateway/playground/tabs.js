// Which view is shown, and which of its parts the loaded models can use. The address holds the view, so a reload keeps it.

import { models } from "./connection.js";
import { $, $$ } from "./dom.js";
import { State } from "./state.js";

export const view = new State(null);

function abilities({ fronts, inputs, outputs, speech_inputs, transcriber, drawing }) {
  const chats = fronts.includes("chat");
  const more = {
    drawing,
    speaks: outputs.includes("audio") && fronts.includes("speech"),
    timestamps: transcriber,
    hears: chats && inputs.includes("audio"),
    sees: chats && inputs.includes("image"),
    edits: drawing?.inputs.includes("image"),
    casts: drawing?.inputs.includes("audio"),
  };
  return new Set([...fronts, ...speech_inputs, ...Object.keys(more).filter((name) => more[name])]);
}

export const can = (ability) => Boolean(models.value) && abilities(models.value.can).has(ability);

function render() {
  if (!models.value) return;
  const tabs = $$("nav a");
  const offered = tabs.filter((tab) => can(tab.dataset.needs));
  const current = offered.find((tab) => tab.hash === location.hash) ?? offered[0];
  const name = current?.hash.slice(2);
  for (const element of $$("[data-needs], [data-views]")) {
    const { needs, views } = element.dataset;
    element.hidden = Boolean((needs && !can(needs)) || (views && !views.split(" ").includes(name)));
  }
  for (const tab of tabs) tab.ariaCurrent = tab === current ? "page" : null;
  document.title = current ? `${current.textContent} · omnitriton` : "omnitriton";
  $("main").ariaLabel = current?.textContent;
  view.set(name);
}

export const show = (name) => (location.hash = `/${name}`);

models.watch(render);
addEventListener("hashchange", render);
