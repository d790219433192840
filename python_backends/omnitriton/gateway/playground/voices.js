// The Voices view: cloning a voice from a file or the microphone, and deleting one.

import { json } from "./connection.js";
import { $, confirmed, make } from "./dom.js";
import { fill } from "./drafts.js";
import { microphone, microphoneButton, stopListening } from "./microphone.js";
import { wav } from "./pcm.js";
import { hush, takingTurns } from "./player.js";
import { guarded, required } from "./problems.js";
import { choose, listVoices, voices } from "./settings.js";
import { show } from "./tabs.js";

const LONGEST_CLIP = 29.5; // seconds; the server takes 30

const form = $("#clone");
const list = $("#cloned");
const { name, audio_sample: clip, ref_text: transcript } = form.elements;
const preview = takingTurns($("audio", form), "voices");
let saving = false;

const canonical = (given) => given.toLowerCase().normalize("NFC"); // as the server compares names

function showClip() {
  const [file] = clip.files;
  preview.pause();
  URL.revokeObjectURL(preview.src);
  preview.hidden = !file;
  if (file) preview.src = URL.createObjectURL(file);
}

function useRecording(file) {
  const chosen = new DataTransfer();
  chosen.items.add(file);
  clip.files = chosen.files;
  showClip();
}

microphoneButton($("#record"), null, () => {
  const pieces = [];
  let seconds = 0;
  let rate;
  hush();
  return {
    heard(samples, deviceRate) {
      rate = deviceRate;
      pieces.push(samples);
      seconds += samples.length / rate;
      $("#recorded").textContent = `${Math.floor(seconds)} s`;
      if (seconds > LONGEST_CLIP) stopListening();
    },
    ended() {
      $("#recorded").textContent = "";
      if (seconds) useRecording(new File([wav(pieces, rate)], "Your recording.wav", { type: "audio/wav" }));
    },
  };
});

async function save() {
  stopListening();
  const given = required(name, "Give the voice a name.");
  required(clip, "Choose a clip, or record one.");
  await listVoices();
  const old = voices.value.find(({ id, kind }) => kind === "cloned" && id === canonical(given));
  if (old && !(await confirmed(`There is already a voice called “${old.name}”. Replace it with this clip?`, "Replace"))) return;
  const voice = await json("audio/voices", { body: new FormData(form) });
  choose(voice.id);
  await listVoices();
  fill(name, "");
  fill(transcript, "");
  clip.value = "";
  showClip();
  show("speak");
}

async function remove(voice) {
  if (!(await confirmed(`Delete the voice “${voice.name}”? It will be gone for everybody who uses this server.`, "Delete"))) return;
  try {
    await json(`audio/voices/${encodeURIComponent(voice.id)}`, { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) throw error; // somebody else was quicker
  }
  await listVoices();
  $("h2", list).focus();
}

function row(voice) {
  const button = make("button", { type: "button", className: "small", ariaLabel: `Delete ${voice.name}` }, "Delete");
  button.onclick = guarded(list, () => remove(voice));
  return make("li", {}, make("bdi", {}, voice.name), button);
}

form.onsubmit = guarded(form, async () => {
  if (saving) return;
  saving = true;
  await save().finally(() => (saving = false));
});
clip.onchange = showClip;
voices.watch((listed) => $("ul", list).replaceChildren(...listed.filter(({ kind }) => kind === "cloned").map(row)));
microphone.watch(({ button }) => ($("#record span").textContent = button === $("#record") ? "Stop" : "Record"));
