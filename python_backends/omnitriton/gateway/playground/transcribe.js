// The Transcribe view: a file's transcript and subtitles, and live captions from the microphone.

import { blob, events } from "./connection.js";
import { $, follow, make, offer, saveLink } from "./dom.js";
import { Clock } from "./figures.js";
import { microphoneButton, stopListening } from "./microphone.js";
import { RATE } from "./pcm.js";
import { Problem, Unreachable, guarded, report, required } from "./problems.js";
import { Realtime } from "./realtime.js";
import { Result } from "./results.js";
import { can } from "./tabs.js";

const TRANSCRIPT = "conversation.item.input_audio_transcription";

const form = $("#transcribe");
const { file: recording, language, translate } = form.elements;
let reading = null; // aborts the file that is being transcribed

/** A result whose lines grow. */
class Transcript extends Result {
  lines = make("div", { className: "lines" });

  constructor(title, note) {
    super("transcribe", title, note);
    this.body.tabIndex = 0;
    this.body.append(this.lines);
    follow(this.body, this.lines);
  }

  line(...content) {
    return this.lines.appendChild(make("p", { dir: "auto" }, ...content));
  }

  /** Gives whether anything was said. */
  offerText(name) {
    const text = [...this.lines.children].map((line) => line.lastChild?.textContent.trim()).filter(Boolean).join("\n");
    if (text) this.actions.append(saveLink(new Blob([text, "\n"], { type: "text/plain" }), name, "txt", "Save text"));
    return Boolean(text);
  }
}

function write(line, delta) {
  line.append(delta);
  line.normalize();
}

const stamp = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

/** The server divides sentences into cues, so it is asked again, once for each format. */
function subtitlesButton(format, name, ask) {
  const button = make("button", { type: "button", className: "small" }, `Save ${format.toUpperCase()}`);
  let link;
  button.onclick = guarded(form, async () => {
    if (button.ariaBusy) return;
    button.ariaBusy = true;
    try {
      link ??= make("a", { href: URL.createObjectURL(await ask(format)), download: `${name}.${format}` });
      link.click();
    } finally {
      button.ariaBusy = null;
    }
  });
  return button;
}

async function transcribeFile(file, signal) {
  const route = can("timestamps") && translate.checked ? "audio/translations" : "audio/transcriptions";
  const given = { file, language: language.value.trim() };
  const formData = (fields) => Object.entries({ ...given, ...fields }).reduce((data, field) => (data.set(...field), data), new FormData());
  const name = file.name.replace(/(?<=.)\.[^.]*$/, "");
  const transcript = new Transcript(file.name, "Transcribing…");
  const clock = new Clock();
  const untimed = transcript.line(); // words whose times have not come, or never will
  try {
    for await (const event of events(route, { body: formData({ stream: true, response_format: "verbose_json" }), signal })) {
      if (event.delta) write(untimed, event.delta);
      if (event.type !== "transcript.text.segment") continue;
      untimed.before(transcript.line(make("time", {}, stamp(event.start)), event.text.trim()));
      untimed.replaceChildren();
    }
  } catch (error) {
    transcript.note(signal.aborted ? "stopped" : "cut off");
    if (!transcript.offerText(name)) transcript.remove();
    throw error;
  }
  const took = clock.done($("#transcribed"));
  if (!transcript.offerText(name)) return transcript.note("Nobody speaks in that file.");
  transcript.note(`done in ${took}`);
  const ask = (response_format) => blob(route, { body: formData({ response_format }) });
  if (can("timestamps")) transcript.actions.append(...["srt", "vtt"].map((format) => subtitlesButton(format, name, ask)));
}

form.onsubmit = guarded(form, async () => {
  const file = required(recording, "Choose a recording or a video.");
  stopListening();
  reading?.abort();
  const own = (reading = new AbortController());
  offer($(".stop", form), true);
  try {
    await transcribeFile(file, own.signal);
  } finally {
    offer($(".stop", form), reading !== own);
  }
});
$(".stop", form).onclick = () => reading.abort();

// The socket outlives the microphone, until the last words have come.
microphoneButton($("#caption"), RATE, () => {
  const transcript = new Transcript("Live captions", "Listening…");
  const unfinished = new Map(); // lines, by their item's id
  const line = (id) => unfinished.get(id) ?? unfinished.set(id, transcript.line()).get(id);
  let phase = "listening"; // then "stopped"; "cleared", when every item is known; and "closed"

  function close(error) {
    const listening = phase === "listening";
    phase = "closed";
    socket.close();
    if (listening) stopListening();
    if (error) report(form, error);
    transcript.note(error && "cut off");
    if (!transcript.offerText("captions")) transcript.remove();
  }

  function settle({ item_id, error }) {
    if (error) report(form, new Problem(error));
    unfinished.delete(item_id);
    if (phase === "cleared" && !unfinished.size) close();
  }

  const handlers = {
    "input_audio_buffer.committed": ({ item_id }) => line(item_id),
    "input_audio_buffer.cleared": (event) => {
      phase = "cleared";
      settle(event);
    },
    [`${TRANSCRIPT}.delta`]: ({ item_id, delta }) => write(line(item_id), delta),
    [`${TRANSCRIPT}.completed`]: settle,
    [`${TRANSCRIPT}.failed`]: settle,
    error: ({ error }) => error.code === "input_audio_buffer_commit_empty" || close(new Problem(error)),
  };
  const socket = new Realtime("?intent=transcription", handlers, () => close(new Unreachable()));
  socket.send("session.update", { session: { audio: { input: { transcription: { language: language.value.trim() } } } } });
  return {
    heard: (samples) => socket.append(samples),
    ended() {
      if (phase === "closed") return;
      phase = "stopped";
      transcript.note("Finishing…");
      socket.send("input_audio_buffer.commit");
      socket.send("input_audio_buffer.clear");
    },
  };
});
