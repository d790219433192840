// The turns of a conversation: how each looks, and the item that tells a new session of it.

import { bar, make, saveLink } from "./dom.js";
import { Clock } from "./figures.js";
import { RATE, level, wav } from "./pcm.js";
import { Playback } from "./player.js";

const BAR = RATE / 12; // samples in each bar of a reply's waveform
const MOST_BARS = 120;

let count = 0;

class Turn {
  id = `turn_${++count}_`; // its item's, unless the server names it. No id is a part of another
  received = false; // by the server
  words = make("p", { dir: "auto" });

  constructor(role, speaker) {
    this.role = role;
    this.element = make("article", { className: `turn ${role}`, ariaLabel: speaker }, this.words);
  }

  get text() {
    return this.words.textContent;
  }

  get part() {
    return this.text && { type: this.role === "user" ? "input_text" : "output_text", text: this.text };
  }

  get item() {
    return { id: this.id, type: "message", role: this.role, content: [this.part] };
  }
}

export class Typed extends Turn {
  constructor(text) {
    super("user", "You");
    this.words.append(text);
  }
}

export class Spoken extends Turn {
  constructor(id) {
    super("user", "You");
    this.id = id;
  }

  /** In place of words that will never come. */
  giveUp() {
    if (!this.text) this.element.replaceChildren(make("small", {}, "Spoken, with no transcript"));
  }
}

export class Picture extends Turn {
  constructor(name, url) {
    super("user", "You");
    this.name = name;
    this.url = url;
    this.element.replaceChildren(make("img", { src: url, alt: name }));
  }

  get part() {
    return { type: "input_image", image_url: this.url };
  }
}

/** It is on the page, and has the loudspeaker, from when it is asked for. Once it has ended, it takes nothing more. */
export class Answer extends Turn {
  key = this.id; // names it in the request for it
  ended = false;
  #clock = new Clock();
  #wave = make("div", { className: "wave", ariaHidden: true });
  #note = make("small");
  #footer = make("footer", {}, this.#note);

  /** `stopped` is given the seconds that were heard. */
  constructor(question, stopped) {
    super("assistant", "Assistant");
    this.question = question;
    this.element.append(this.#wave, this.#footer);
    this.element.ariaBusy = true; // a screen reader waits for the whole of it
    this.playback = new Playback("talk", stopped);
  }

  write(delta) {
    this.#clock.text();
    this.words.append(this.words.firstChild ? delta : delta.trimStart());
  }

  play(samples) {
    this.playback.add(samples);
    this.#clock.audio(this.playback.seconds);
    this.#note.textContent = `first audio after ${this.#clock.firstAudio} ms`;
    for (let at = 0; at < samples.length && this.#wave.children.length < MOST_BARS; at += BAR) {
      this.#wave.append(bar(level(samples.subarray(at, at + BAR))));
    }
  }

  end(remark) {
    this.#note.textContent = [this.#note.textContent, remark].filter(Boolean).join(" · ");
    if (this.ended) return;
    this.ended = true;
    this.element.ariaBusy = false;
    this.playback.finish();
    if (this.playback.seconds) this.#footer.append(saveLink(wav(this.playback.pieces), this.text, "wav"));
  }
}
