// The Talk view: the composer, its microphone and its attachments.

import { connection, models } from "./connection.js";
import { Conversation, SETTINGS } from "./conversation.js";
import { $, confirmed, follow, offer } from "./dom.js";
import { fill } from "./drafts.js";
import { microphone, microphoneButton, stopListening } from "./microphone.js";
import { RATE } from "./pcm.js";
import { hush, player, wake } from "./player.js";
import { Problem, Unreachable, clear, guarded, inWords, report } from "./problems.js";
import { form as settings, refreshVoices } from "./settings.js";
import { Picture, Typed } from "./turns.js";

const PAUSE = new Int16Array(1.5 * RATE); // more than it takes to end a turn

const form = $("#compose");
const field = form.elements.text;
const listening = () => microphone.value.button === $("#microphone");
const scrollToEnd = follow($("#log"), $("#turns"));
const conversation = new Conversation($("#turns"), failed, lost);

/** A message that was not taken goes back to the composer. */
function failed(error, turn) {
  if (turn instanceof Typed) fill(field, [turn.text, field.value].filter(Boolean).join("\n"));
  if (error.param?.endsWith("voice")) refreshVoices();
  if (error.cause === SETTINGS && error.param === "instructions") report(settings, error);
  else if (turn instanceof Picture && error instanceof Problem) report(form, new Problem({ message: `“${turn.name}” was left out. ${inWords(error)}` }));
  else report(form, error);
}

function lost() {
  if (!listening()) return;
  stopListening();
  report(form, new Unreachable());
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Problem({ message: `“${file.name}” could not be read.` }));
    reader.readAsDataURL(file);
  });
}

/** It never waits, so a second click finds the field empty. */
function send(answer) {
  const text = field.value.trim();
  fill(field, "");
  if (!text) return;
  clear(form);
  hush();
  const turn = new Typed(text);
  conversation.add(turn);
  answer(turn);
  scrollToEnd();
}

form.onsubmit = (event) => {
  event.preventDefault();
  send((turn) => conversation.ask(turn));
};
$("#sketch").onclick = () => send((turn) => conversation.draw(turn));

field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};

// The session is set up while the question is still being typed.
field.onbeforeinput = () => void (connection.value === "ready" && conversation.connect());

$("#attach").onchange = guarded(form, async ({ target }) => {
  const files = [...target.files];
  target.value = ""; // or the same file could not be chosen again
  for (const file of files) conversation.add(new Picture(file.name, await dataUrl(file)));
  scrollToEnd();
});

microphoneButton($("#microphone"), RATE, () => {
  const socket = conversation.connect();
  wake();
  return {
    heard: (samples) => socket.append(samples),
    ended() {
      socket.append(PAUSE); // only the server knows whether a question was under way, and this ends one that was
      socket.send("input_audio_buffer.clear");
    },
  };
});

$("#restart").onclick = async () => {
  if (!(await confirmed("Start a new conversation? This one will be cleared.", "Start again"))) return;
  stopListening();
  conversation.clear();
  clear(form);
  field.focus();
};

$(".stop", form).onclick = hush;
player.watch((holder) => offer($(".stop", form), holder?.view === "talk"));
microphone.watch(({ phase }) => (field.placeholder = listening() && phase === "on" ? "Listening…" : "Ask anything"));
models.watch(() => {
  if (listening()) stopListening();
  conversation.disconnect(); // its session knows only the old ones
});
