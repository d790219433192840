// The Draw view: pictures and videos, one at a time.

import { blob, connection, events, json, models, patiently, sleep } from "./connection.js";
import { $, make, offer, saveLink } from "./dom.js";
import { keep, kept } from "./drafts.js";
import { Clock } from "./figures.js";
import { bytes } from "./pcm.js";
import { takingTurns } from "./player.js";
import { BrokenOff, Problem, guarded, required } from "./problems.js";
import { Result } from "./results.js";
import { can } from "./tabs.js";

const POLL_MS = 500;

const form = $("#draw");
const { prompt, size, seconds, image: pictures, audio: voices } = form.elements;
let working = null; // aborting it cancels the work

/** Whether the model works only from a picture, or undefined if the server does not say. */
const needsPicture = () => models.value.can.drawing?.required_inputs?.includes("image");

function describeModel() {
  const video = can("video");
  const need = { true: " (required)", false: " (optional)" }[needsPicture()] ?? "";
  $("#picture-label").textContent = `${can("casts") ? "One or two faces" : video ? "First frame" : needsPicture() ? "Picture to edit" : "Picture to start from"}${need}`;
  $("#prompt-label").textContent = video ? "Describe the video" : needsPicture() ? "Describe the change" : "Describe the picture";
  $(".primary", form).textContent = video ? "Make the video" : needsPicture() ? "Edit the picture" : "Draw";
  $("#draw-hint").textContent = `This model ${video ? "makes videos" : needsPicture() ? "edits pictures" : "draws pictures"}. They appear here, to save.`;
  $("#drawn-label").textContent = video ? "Time to make the video" : "Time to draw";
  pictures.multiple = !video || can("casts");
}

function readForm() {
  const body = new FormData();
  body.set("prompt", required(prompt, "Describe what you want to see."));
  body.set("size", size.value.toLowerCase().replace(/\s/g, "").replace(/[×*]/, "x"));
  if (!/^(auto|\d{1,6}x\d{1,6})?$/.test(body.get("size"))) {
    throw new Problem({ message: "Give a width and a height, such as 1024x1024, or “auto”.", param: "size" });
  }
  if (needsPicture()) required(pictures, "This model works from a picture, so choose one.");
  for (const file of can("edits") ? pictures.files : []) body.append(can("video") ? "input_reference" : "image", file);
  if (can("casts")) required(voices, "This model needs a recording of each person's voice.");
  for (const file of can("casts") ? voices.files : []) body.append("audio_reference", file);
  const length = seconds.value.trim().replace(/^auto$/i, "").replace(",", ".");
  if (!can("video") || !length) return body;
  if (!(Number(length) > 0)) throw new Problem({ message: "Give a number of seconds, or “auto”.", param: "seconds" });
  body.set("seconds", length);
  return body;
}

async function picture(fields, signal, progressed) {
  fields.set("stream", true);
  const edits = fields.has("image");
  for await (const event of events(edits ? "images/edits" : "images/generations", { body: edits ? fields : Object.fromEntries(fields), signal })) {
    if (event.b64_json) return { file: new Blob([bytes(event.b64_json)], { type: "image/png" }), size: event.size };
    progressed(Number(event.comment.split(" ").at(-1)));
  }
  throw new BrokenOff();
}

/** The job is the server's, so it outlasts an outage and a reload. */
async function video(job, signal, progressed) {
  const path = `videos/${job.id}`;
  const get = (read, route) => patiently(() => read(route, { signal }), signal);
  keep("video", JSON.stringify(job));
  try {
    while (job.status !== "completed") {
      if (job.error) throw new Problem(job.error, job.error.type === "server_error" ? 500 : 400);
      progressed(job.progress / 100);
      await sleep(POLL_MS);
      job = await get(json, path);
    }
    return { file: await get(blob, `${path}/content`), size: job.size };
  } catch (error) {
    if (signal.aborted) patiently(() => json(path, { method: "DELETE" })).catch(() => {}); // it may be gone already
    throw error.status === 404 ? new Problem({ message: "The server restarted, and the video was lost. Make it again." }) : error;
  } finally {
    if (kept("video").includes(job.id)) keep("video", "");
  }
}

/** The request itself is never aborted: only its answer names the job that Cancel has to delete. */
async function newVideo(body, signal, progressed) {
  return video(await patiently(() => json("videos", { body }), signal), signal, progressed);
}

function setWorking(work) {
  working = work;
  offer($(".stop", form), Boolean(work));
  $(".primary", form).ariaDisabled = Boolean(work);
}

/** Work that began before a reload has no `clock`. */
async function produce(title, maker, clock) {
  const work = new AbortController();
  const result = new Result("draw", title, "");
  const progress = result.body.appendChild(make("progress", { ariaLabel: "Progress" }));
  const showState = () => result.note(connection.value === "ready" ? "Working…" : "Waiting for the server…");
  const unwatch = connection.watch(showState);
  showState();
  setWorking(work);
  work.signal.onabort = () => {
    result.remove();
    setWorking(null);
  };
  try {
    const made = await maker(work.signal, (share) => (progress.value = share));
    const isVideo = made.file.type.startsWith("video");
    const link = saveLink(made.file, title, isVideo ? "mp4" : "png");
    const film = () => takingTurns(make("video", { src: link.href, controls: true, playsInline: true, ariaLabel: title }), "draw");
    result.body.replaceChildren(isVideo ? film() : make("img", { src: link.href, alt: title }));
    result.actions.append(link);
    result.note(made.size.replace("x", " × "), clock && `made in ${clock.done($("#drawn"))}`);
  } catch (error) {
    result.remove();
    if (!work.signal.aborted) throw error;
  } finally {
    unwatch();
    if (working === work) setWorking(null);
  }
}

function showPictures() {
  offer($("#no-picture"), pictures.files.length > 0);
}

form.onsubmit = guarded(form, () => {
  if (working) return;
  const fields = readForm();
  return produce(fields.get("prompt"), (...rest) => (can("video") ? newVideo : picture)(fields, ...rest), new Clock());
});
$(".stop", form).onclick = () => {
  keep("video", "");
  working.abort();
};
$("#no-picture").onclick = () => {
  pictures.value = "";
  showPictures();
};
pictures.onchange = showPictures;
models.watch(describeModel);

if (kept("video")) {
  const job = JSON.parse(kept("video"));
  guarded(form, () => produce(job.prompt, (...rest) => video(job, ...rest)))();
}
