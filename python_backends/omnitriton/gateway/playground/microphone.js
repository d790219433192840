// The microphone's one state. Every button shows that state, and samples flow only while it is "on".

import { $$ } from "./dom.js";
import { level } from "./pcm.js";
import { Problem, guarded } from "./problems.js";
import { State } from "./state.js";

const OFF = { phase: "off" };

/** `{ phase, button }`: "off"; or "starting" and then "on", for the button that asked. */
export const microphone = new State(OFF);

let use = null; // aborting it lets go of the device

export function stopListening() {
  const ending = use;
  use = null;
  microphone.set(OFF);
  ending?.abort();
}

/** At once, if it was aborted while the browser was asking its user. */
function whenAborted(signal, action) {
  if (signal.aborted) action();
  else signal.addEventListener("abort", action);
}

async function open(signal, rate, heard) {
  if (!navigator.mediaDevices) throw new Problem({ message: "Browsers allow the microphone only on localhost or over HTTPS." });
  const stream = await navigator.mediaDevices.getUserMedia({ audio: { channelCount: 1, echoCancellation: true } });
  for (const track of stream.getTracks()) {
    track.onended = stopListening; // it was unplugged, or its permission was taken away
    whenAborted(signal, () => track.stop());
  }
  signal.throwIfAborted();
  const context = new AudioContext();
  whenAborted(signal, () => context.close());
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  signal.throwIfAborted();
  rate ??= context.sampleRate;
  const node = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, processorOptions: { rate } });
  node.port.onmessage = ({ data }) => signal.aborted || heard(data, rate);
  context.createMediaStreamSource(stream).connect(node);
}

async function listen(button, rate, begin) {
  stopListening();
  const { signal } = (use = new AbortController());
  let listener;
  microphone.set({ phase: "starting", button });
  try {
    await open(signal, rate, (samples, actualRate) => {
      button.style.setProperty("--level", level(samples));
      listener.heard(samples, actualRate);
    });
    signal.throwIfAborted();
    listener = begin();
  } catch (error) {
    if (signal.aborted) return;
    stopListening();
    throw error;
  }
  whenAborted(signal, listener.ended);
  microphone.set({ phase: "on", button });
}

/**
 * Makes `button` turn the microphone on and off. Once the device is open, `begin` gives `{ heard(samples, rate), ended() }`.
 * With no `rate`, the samples are at the device's own.
 */
export function microphoneButton(button, rate, begin) {
  const toggle = guarded(button.form, () => (microphone.value.button === button ? stopListening() : listen(button, rate, begin)));
  button.onclick = (event) => event.detail === 2 || toggle(event); // a double click means it once
}

microphone.watch(({ phase, button }) => {
  for (const each of $$("[data-microphone]")) {
    each.dataset.microphone = each === button ? phase : "off";
    if (each.ariaPressed) each.ariaPressed = each === button; // the others change their label
  }
});
addEventListener("pagehide", stopListening);
