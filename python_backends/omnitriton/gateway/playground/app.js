// Asks what the loaded models can do, and shows only that.

import "./draw.js";
import "./speak.js";
import "./talk.js";
import { $, call, complain, guarded, key, listVoices, show } from "./page.js";

function abilities({ fronts, inputs, outputs, speech_inputs, drawing }) {
  const [chats, speaks] = [fronts.includes("chat"), outputs.includes("audio") && fronts.includes("speech")];
  const more = {
    speaks,
    drawing,
    settings: chats || speaks,
    hears: chats && inputs.includes("audio"),
    sees: chats && inputs.includes("image"),
    edits: drawing?.inputs.includes("image"),
  };
  return new Set([...fronts, ...speech_inputs, ...Object.keys(more).filter((name) => more[name])]);
}

async function start() {
  let models;
  try {
    models = (await (await call("models")).json()).data;
  } catch (error) {
    $("#unlock").hidden = error.status !== 401;
    $("#model").textContent = error.status === 401 ? "Locked" : "Waiting for the models…";
    if (error.status !== 401) setTimeout(guarded(start), 1000);
    else if (key()) complain("That is not this server's key.");
    return;
  }
  const able = abilities(models[0].server);
  for (const element of document.querySelectorAll("[data-needs]")) element.hidden = !able.has(element.dataset.needs);
  $("#draw").dataset.makes = able.has("video") ? "video" : "image";
  Object.assign($("#model"), { className: "ready", textContent: models.map((model) => model.id).join(" + ") });
  if (able.has("speaks")) await listVoices();
  show($("[data-view]:not([hidden])").dataset.view);
  [$("#unlock").hidden, $("main").hidden] = [true, false];
}

for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => show(tab.dataset.view);

$("#unlock").onsubmit = guarded(({ target }) => {
  sessionStorage.setItem("key", target.elements.key.value);
  return start();
});

guarded(start)();
