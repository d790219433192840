// A card for one piece of speech, transcript, picture or video. Earlier ones stay below it.

import { $, make } from "./dom.js";

const LONGEST_TITLE = 300;

export class Result {
  body = make("div", { className: "body" });
  actions = make("div", { className: "actions" });
  #note = make("small", { role: "status" });

  constructor(view, title, note) {
    const heading = make("h3", { dir: "auto" }, title.slice(0, LONGEST_TITLE));
    this.element = make("article", { className: "result" }, heading, this.body, make("footer", {}, this.#note, this.actions));
    this.note(note);
    $(`#${view}-results`).prepend(this.element);
  }

  note(...parts) {
    const text = parts.filter(Boolean).join(" · ");
    if (text !== this.#note.textContent) this.#note.textContent = text;
  }

  remove() {
    this.element.remove();
  }
}
