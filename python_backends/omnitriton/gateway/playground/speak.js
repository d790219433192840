// Text to speech, and cloning a voice for it.

import { $, Clock, blocks, call, guarded, listVoices, settings, show } from "./page.js";
import { RATE, decode, microphone, player } from "./sound.js";

let speaking, recorder;

function hush() {
  speaking?.abort();
  player.stop();
}

function wav(pieces) {
  const size = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const layout = Uint32Array.of(16, 0x10001, RATE, 2 * RATE, 0x100002); // PCM, mono; 2 bytes and 16 bits a sample
  return new Blob(["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", layout, "data", Uint32Array.of(size), ...pieces], { type: "audio/wav" });
}

$("#hush").onclick = hush;

$("#speak").onsubmit = guarded(async ({ target }) => {
  hush();
  player.wake();
  speaking = new AbortController();
  const [clock, pieces, replay] = [new Clock(), [], $("#speak audio")];
  const body = { ...Object.fromEntries(new FormData(target)), voice: settings.voice.value, speed: Number(settings.speed.value) };
  for await (const event of blocks(await call("audio/speech", { ...body, response_format: "pcm", stream_format: "sse" }, speaking.signal))) {
    if (!event.audio) continue;
    pieces.push(decode(event.audio));
    player.play(pieces.at(-1));
    clock.audio(pieces.at(-1).length / RATE);
  }
  URL.revokeObjectURL(replay.src);
  Object.assign(replay, { src: URL.createObjectURL(wav(pieces)), hidden: false });
});

$("#record").onclick = guarded(async ({ target }) => {
  if (recorder?.state === "recording") return recorder.stop();
  const own = (recorder = new MediaRecorder(await microphone()));
  const timer = setTimeout(() => own.stop(), 29000);
  own.ondataavailable = ({ data }) => {
    const chosen = new DataTransfer();
    chosen.items.add(new File([data], "Your recording", { type: data.type }));
    $("#clone").elements.audio_sample.files = chosen.files;
    for (const track of own.stream.getTracks()) track.stop();
    clearTimeout(timer);
    Object.assign(target, { textContent: "Record", ariaPressed: false });
  };
  own.start();
  Object.assign(target, { textContent: "Stop", ariaPressed: true });
});

$("#clone").onsubmit = guarded(async ({ target }) => {
  const voice = await (await call("audio/voices", new FormData(target))).json();
  await listVoices(voice.id);
  settings.voice.dispatchEvent(new Event("change", { bubbles: true }));
  target.reset();
  show("speak");
});
