// What the views share: calls to the gateway, the error line, and the figures.

export const $ = (selector) => document.querySelector(selector);
export const settings = $("#settings").elements;
export const key = () => sessionStorage.getItem("key");

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children); // strings stay text
  return element;
}

export function bar(level) {
  const element = make("i");
  element.style.setProperty("--level", level);
  return element;
}

export function complain(message = "") {
  $("#problem").textContent = message;
  $("#problem").hidden = !message;
}

/** An event handler whose failure is shown on the page. */
export const guarded = (action) => async (event) => {
  event?.preventDefault();
  complain();
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") complain(error.message);
  }
};

export async function call(path, body, signal) {
  const json = body && !(body instanceof FormData);
  const headers = { ...(key() && { authorization: `Bearer ${key()}` }), ...(json && { "content-type": "application/json" }) };
  const response = await fetch(`v1/${path}`, { method: body ? "POST" : "GET", headers, body: json ? JSON.stringify(body) : body, signal });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

/** The blocks of an event stream. */
export async function* blocks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const whole = (rest + piece.value).split("\n\n");
    rest = whole.pop();
    for (const block of whole) {
      const event = block.startsWith("data: ") ? JSON.parse(block.slice(6)) : { comment: block };
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export async function listVoices(chosen) {
  const { voices } = await (await call("audio/voices")).json();
  settings.voice.replaceChildren(...voices.map((voice) => new Option(voice.name, voice.id, false, voice.id === chosen)));
}

export function show(view) {
  for (const tab of document.querySelectorAll("[data-view]")) {
    tab.setAttribute("aria-current", tab.dataset.view === view);
    $(`#${tab.dataset.view}`).hidden = tab.dataset.view !== view;
  }
}

const firstAudios = [];

/** Times one reply in the browser, from when it was asked for. */
export class Clock {
  start = performance.now();
  seconds = 0;

  text() {
    this.firstText ??= Math.round(performance.now() - this.start);
    $("#first-text").textContent = `${this.firstText} ms`;
  }

  audio(seconds) {
    const passed = performance.now() - this.start;
    if (!this.seconds) {
      $("#first-audio").textContent = this.firstAudio = Math.round(passed);
      const recent = (firstAudios.push(passed), firstAudios.slice(-12));
      $("#history").replaceChildren(...recent.map((each) => bar(each / Math.max(...recent))));
    }
    this.seconds += seconds;
    $("#made").textContent = `${this.seconds.toFixed(1)} s`;
    $("#pace").textContent = `${((this.seconds * 1000) / passed).toFixed(1)}×`;
  }
}
