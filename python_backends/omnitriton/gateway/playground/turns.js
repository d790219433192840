// The turns of a conversation: how each looks, and the item that tells a new session of it.

import { bar, make, saveLink } from "./dom.js";
import { Clock } from "./figures.js";
import { RATE, bytes, level, wav } from "./pcm.js";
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

/** A picture that answers a question. A session takes pictures only from the user, so it is told of it as that. */
export class Drawing extends Picture {
  received = true;
  work = new AbortController();
  progress = make("progress", { ariaLabel: "Progress" });

  constructor(name) {
    super(name, "");
    const cancel = make("button", { type: "button", className: "small", onclick: () => this.work.abort() }, "Cancel");
    Object.assign(this.element, { className: "turn assistant", ariaLabel: "Assistant" });
    this.element.replaceChildren(make("footer", {}, this.progress, cancel));
  }

  get part() {
    return this.url && super.part;
  }

  show(url) {
    const link = saveLink(new Blob([bytes(url.split(",")[1])], { type: "image/png" }), this.name, "png");
    this.url = url;
    this.element.replaceChildren(make("img", { src: link.href, alt: this.name }), make("footer", {}, link));
  }
}

/** The turns as a chat's messages. An attached picture joins the words that follow it. */
export function asMessages(turns) {
  const messages = [];
  const attached = [];
  for (const turn of turns.filter((each) => each.part)) {
    const picture = { type: "image_url", image_url: { url: turn.url } };
    if (turn instanceof Drawing) messages.push({ role: "assistant", images: [picture] });
    else if (turn instanceof Picture) attached.push(picture);
    else if (turn.role === "assistant") messages.push({ role: "assistant", content: turn.text });
    else messages.push({ role: "user", content: [...attached.splice(0), { type: "text", text: turn.text }] });
  }
  return messages;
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
