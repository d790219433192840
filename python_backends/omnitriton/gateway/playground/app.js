// Shows the connection's state, and ties the views to it.

import "./draw.js";
import "./speak.js";
import "./talk.js";
import "./transcribe.js";
import "./voices.js";
import { connection, keepChecking, models, tryKey } from "./connection.js";
import { $ } from "./dom.js";
import { stopListening } from "./microphone.js";
import { hush, player } from "./player.js";
import { Problem, Unreachable, clearPassing, guarded, required } from "./problems.js";
import { view } from "./tabs.js";

const LABELS = { connecting: "Connecting…", unready: "Not ready", offline: "Offline", locked: "Locked" };
const NOTICES = {
  unready: "The server's models are starting, or have stopped. The page will carry on when they are ready.",
  offline: "The server cannot be reached. The page will carry on when it is back, and keeps your work.",
};
const unlock = $("#unlock");

function render() {
  const state = connection.value;
  const locked = state === "locked";
  document.body.dataset.connection = state;
  $("#model").textContent = $("#model").title = LABELS[state] ?? models.value.names.join(" + ");
  $("#notice").textContent = NOTICES[state] ?? "";
  $("main").hidden = $("nav").hidden = locked || !models.value;
  $("label span", unlock).textContent = models.value ? "The server now needs another API key" : "This server needs its API key";
  unlock.hidden = !locked;
}

connection.watch((state) => {
  render();
  if (state === "ready") clearPassing();
  if (state !== "locked") return;
  stopListening(); // their buttons are out of sight
  hush();
  unlock.elements.key.focus();
});
models.watch(render);
view.watch(stopListening);
player.watch((holder) => (document.body.dataset.player = holder?.view ?? "idle"));

unlock.onsubmit = guarded(unlock, async () => {
  const state = await tryKey(required(unlock.elements.key, "Enter the key that the server was started with."));
  if (state === "locked") throw new Problem({ message: "That is not this server's key.", param: "key" });
  if (state === "offline") throw new Unreachable();
  unlock.reset();
});

keepChecking();
