// The loudspeaker's one state. One thing sounds at a time, and whatever starts stops what was there.

import { RATE } from "./pcm.js";
import { State } from "./state.js";

const LEAD = 0.04; // seconds before a first chunk plays

/** null, or what has the loudspeaker: `{ view, stop() }`. */
export const player = new State(null);
export const hush = () => player.value?.stop();

const contexts = new Map(); // by rate: chunks that a context has to resample click where they meet

/** Browsers allow sound only after a click or a key, so their handlers call this. */
export function wake(rate = RATE) {
  if (!contexts.has(rate)) contexts.set(rate, new AudioContext({ sampleRate: rate }));
  contexts.get(rate).resume();
  return contexts.get(rate);
}

function take(holder) {
  hush();
  player.set(holder);
}

function release(holder) {
  if (player.value === holder) player.set(null);
}

/** A reply that is played as it comes. It has the loudspeaker from when it is asked for until it has all been heard. */
export class Playback {
  pieces = [];
  seconds = 0;
  #sources = new Set();
  #end = 0;
  #whole = false;
  #stopped;
  #context;

  /** `stopped` is given the seconds that were heard, if the reply is cut short. */
  constructor(view, stopped, rate = RATE) {
    this.view = view;
    this.#stopped = stopped;
    this.#context = wake(rate);
    take(this);
  }

  add(samples) {
    if (player.value !== this || !samples.length) return;
    const context = this.#context;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: context.sampleRate });
    buffer.copyToChannel(Float32Array.from(samples, (each) => each / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    const at = this.#end > context.currentTime ? this.#end : context.currentTime + LEAD;
    source.connect(context.destination);
    source.onended = () => {
      this.#sources.delete(source);
      this.#releaseIfHeard();
    };
    source.start(at);
    this.#sources.add(source);
    this.#end = at + buffer.duration;
    this.pieces.push(samples);
    this.seconds += buffer.duration;
  }

  /** Nothing more will be added. */
  finish() {
    this.#whole = true;
    this.#releaseIfHeard();
  }

  stop() {
    if (player.value !== this) return;
    const unheard = Math.max(0, this.#end - this.#context.currentTime);
    for (const source of this.#sources) source.stop();
    release(this);
    this.#stopped(Math.max(0, this.seconds - unheard));
  }

  #releaseIfHeard() {
    if (this.#whole && !this.#sources.size) release(this);
  }
}

/** Makes an <audio> or a <video> take its turn with the rest. */
export function takingTurns(element, view) {
  const holder = {
    view,
    stop() {
      element.pause();
      release(holder);
    },
  };
  element.onplay = () => element.paused || player.value === holder || take(holder);
  element.onpause = element.onemptied = () => element.paused && release(holder);
  return element;
}

addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && hush());
