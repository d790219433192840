// Times, as the browser sees them.

import { $, bar } from "./dom.js";

const firstAudios = [];

/** Times one reply, from when it was asked for. */
export class Clock {
  #start = performance.now();

  get #passed() {
    return performance.now() - this.#start;
  }

  text() {
    this.firstText ??= Math.round(this.#passed);
    $("#first-text").textContent = `${this.firstText} ms`;
  }

  /** `seconds` is all the speech so far. */
  audio(seconds) {
    if (this.firstAudio === undefined) {
      this.firstAudio = Math.round(this.#passed);
      firstAudios.push(this.firstAudio);
      const recent = firstAudios.slice(-12);
      $("#first-audio").textContent = this.firstAudio;
      $("#history").replaceChildren(...recent.map((each) => bar(each / Math.max(...recent))));
    }
    $("#made").textContent = `${seconds.toFixed(1)} s`;
    $("#pace").textContent = `${((seconds * 1000) / this.#passed).toFixed(1)}×`;
  }

  /** Shows the whole time in `figure`, and gives it in words. */
  done(figure) {
    figure.textContent = (this.#passed / 1000).toFixed(1);
    return `${figure.textContent} s`;
  }
}
