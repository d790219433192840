// A conversation over /v1/realtime, typed or spoken.

import { $, Clock, bar, complain, guarded, key, make, settings } from "./page.js";
import { RATE, capture, decode, encode, level, player } from "./sound.js";

const BAR = RATE / 12; // samples in each bar of a reply's waveform
const turns = new Map(); // by item id
let socket, clock, reply, responding, stopListening;

function turn(role, id, ...content) {
  const element = make("div", { className: `turn ${role}` }, ...(content.length ? content : [make("p")]));
  $("#turns .hint")?.remove();
  $("#turns").append(element);
  turns.set(id, element);
  return element;
}

const send = (type, fields) => socket.send(JSON.stringify({ type, ...fields }));

function configure() {
  const output = { voice: settings.voice.value, speed: Number(settings.speed.value) };
  send("session.update", { session: { instructions: settings.instructions.value, audio: { input: { transcription: {} }, output } } });
}

function interrupt() {
  const left = player.stop();
  if (!reply || !(left || responding)) return;
  const heard = Math.max(0, Math.round(1000 * (reply.clock.seconds - left)));
  send("conversation.item.truncate", { item_id: reply.id, content_index: 0, audio_end_ms: heard });
  reply.note.append(reply.note.textContent ? " · interrupted" : "interrupted");
  reply = null;
}

function write({ item_id, delta }) {
  if (item_id !== reply?.id) return;
  reply.clock.text();
  reply.words.append(delta);
}

const handlers = {
  "input_audio_buffer.speech_started"({ item_id }) {
    interrupt();
    turn("user", item_id);
  },
  "input_audio_buffer.speech_stopped": () => (clock = new Clock()),
  "conversation.item.input_audio_transcription.completed"({ item_id, transcript }) {
    if (transcript) turns.get(item_id).firstChild.append(transcript);
    else turns.get(item_id).remove();
  },
  "response.created": () => (responding = true),
  "response.output_item.added"({ item }) {
    reply = { id: item.id, clock, words: make("p"), wave: make("div", { className: "wave" }), note: make("small") };
    turn("assistant", item.id, reply.words, reply.wave, reply.note);
  },
  "response.output_text.delta": write,
  "response.output_audio_transcript.delta": write,
  "response.output_audio.delta"({ item_id, delta }) {
    if (item_id !== reply?.id) return;
    const samples = decode(delta);
    player.play(samples);
    reply.clock.audio(samples.length / RATE);
    reply.note.textContent = `first audio after ${reply.clock.firstAudio} ms`;
    for (let at = 0; at < samples.length && reply.wave.children.length < 120; at += BAR) {
      reply.wave.append(bar(level(samples.subarray(at, at + BAR))));
    }
  },
  "response.done"({ response }) {
    responding = false;
    if (response.status === "failed") complain(response.status_details.error.message);
  },
  error: ({ error }) => error.code === "response_cancel_not_active" || complain(error.message),
};

async function connect() {
  player.wake();
  if (socket?.readyState === WebSocket.OPEN) return;
  const protocols = ["realtime", ...(key() ? [`openai-insecure-api-key.${encodeURIComponent(key())}`] : [])];
  socket = new WebSocket(new URL("v1/realtime", location.href.replace(/^http/, "ws")), protocols);
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (!handlers[event.type]) return;
    handlers[event.type](event);
    $("#turns").scrollTop = $("#turns").scrollHeight;
  };
  await new Promise((resolve, reject) => {
    socket.onopen = resolve;
    socket.onerror = () => reject(new Error("The server could not be reached."));
  });
  socket.onclose = () => {
    mute();
    reply = responding = null;
    complain("The connection closed. Your next message starts a new conversation.");
  };
  configure();
}

function mute() {
  stopListening?.();
  stopListening = null;
  $("#microphone").setAttribute("aria-pressed", false);
}

const add = (part) => send("conversation.item.create", { item: { type: "message", role: "user", content: [part] } });

$("#microphone").onclick = guarded(async () => {
  if (stopListening) return mute();
  await connect();
  stopListening = await capture((samples) => {
    $("#microphone").style.setProperty("--level", level(samples));
    send("input_audio_buffer.append", { audio: encode(samples) });
  });
  $("#microphone").setAttribute("aria-pressed", true);
});

$("#compose").onsubmit = guarded(async ({ target }) => {
  const text = target.elements.text.value;
  await connect();
  interrupt();
  if (responding) send("response.cancel");
  target.reset();
  turn("user", null, make("p", {}, text));
  clock = new Clock();
  add({ type: "input_text", text });
  send("response.create");
});

$("#attach").onchange = guarded(async ({ target }) => {
  const reader = new FileReader();
  await new Promise((resolve) => Object.assign(reader, { onload: resolve }).readAsDataURL(target.files[0]));
  await connect();
  turn("user", null, make("img", { src: reader.result, alt: target.files[0].name }));
  add({ type: "input_image", image_url: reader.result });
});

$("#settings").onchange = () => socket?.readyState === WebSocket.OPEN && configure();
