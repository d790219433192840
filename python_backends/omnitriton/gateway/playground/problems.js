// Errors, in a user's words and beside the control that caused them.

import { $, $$, make } from "./dom.js";

/** `param` is the name of the field at fault. The gateway's errors have the same shape. */
export class Problem extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

export class Unreachable extends Error {
  message = "The server could not be reached. Try again when it is back.";
}

/** A stream that ended too soon. A browser may drop its last event, which would have said why. */
export class BrokenOff extends Error {
  message = "The server failed, or the connection broke, before the end. Try again.";
}

const BY_STATUS = {
  401: "The server needs its API key.",
  413: "That is too large for this server.",
  429: "The server is busy. Try again in a moment.",
  503: "The server is not ready. Try again when it is back.",
};
const BY_NAME = {
  NotAllowedError: "The browser has blocked the microphone. Allow it for this page, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone is in use by another program.",
};
const REWORDED = [
  [/^item \S+ was deleted, since it cannot be used: /, ""],
  [/^item \S+ is too large.*/, BY_STATUS[413]],
  [/^the prompt has \d+ tokens.*/, "That is too long for this model. Try a shorter text."],
  [/: send one$/, ", so choose one"],
  [/a reference is/, "it must be"],
  [/^expected (up to 64)/, "A name can have $1"],
  [/^must be a multiple/, "Each side $&"],
  [/^there is no voice ('.*?').*/s, "The voice $1 is gone. Choose another."],
  [/^Expected `\w+` <= (\d+)(\.0)?/, "It can be $1 at most"],
  [/^Expected `\w+` >= (\d+)(\.0)?/, "It must be $1 at least"],
  [/^(\d+) is too many: (.*) \(max_video_frames\)/, "That makes $1 frames, and $2"],
  [/ \(max_\w+\)$/, ""],
];

export function inWords(error) {
  const known = BY_STATUS[error.status] ?? BY_NAME[error.name];
  if (known) return known;
  const bare = error.param ? error.message.replace(`${error.param}: `, "") : error.message;
  const text = REWORDED.reduce((words, [pattern, better]) => words.replace(pattern, better), bare);
  const sentence = `${text.charAt(0).toUpperCase()}${text.slice(1)}${/[.!?]$/.test(text) ? "" : "."}`;
  return error.status >= 500 ? `The server failed. ${sentence}` : sentence;
}

export function clear(form) {
  for (const note of $$(".problem", form)) note.remove();
  for (const field of $$("[aria-invalid]", form)) {
    field.removeAttribute("aria-invalid");
    field.removeAttribute("aria-describedby");
  }
}

/** Under the field that the error names, or else with the form's buttons. */
export function report(form, error) {
  if (error.name === "AbortError") return;
  clear(form);
  const note = make("p", { className: "problem", id: `${form.id}-problem`, role: "alert" }, inWords(error));
  const field = $$("[name]", form).find(({ name, dataset }) => error.param && [name, dataset.param].includes(error.param));
  note.classList.toggle("passing", error instanceof Unreachable || [401, 503].includes(error.status));
  field?.setAttribute("aria-invalid", true);
  field?.setAttribute("aria-describedby", note.id);
  (field?.closest(".field") ?? $(".problems", form)).append(note);
  note.scrollIntoView({ block: "nearest" });
}

/** Takes away what was only true while the server was gone. */
export function clearPassing() {
  for (const note of $$(".problem.passing")) note.remove();
}

/** An event handler whose failure is shown in `form`. */
export const guarded = (form, action) => async (event) => {
  event?.preventDefault();
  clear(form);
  try {
    await action(event);
  } catch (error) {
    report(form, error);
  }
};

/** A field's text or first file. `message` says what to do if it has none. */
export function required(field, message) {
  const value = field.files ? field.files[0] : field.value.trim();
  if (value) return value;
  field.focus();
  throw new Problem({ message, param: field.name });
}

document.addEventListener("input", ({ target }) => target.ariaInvalid && clear(target.form));
