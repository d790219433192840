// The Speak view: text to speech, played as it comes and then kept.

import { events, models } from "./connection.js";
import { $, make, offer, saveLink } from "./dom.js";
import { Clock } from "./figures.js";
import { RATE, decode, wav } from "./pcm.js";
import { Playback, hush, player, takingTurns } from "./player.js";
import { guarded, required } from "./problems.js";
import { Result } from "./results.js";
import { refreshVoices, speaking } from "./settings.js";
import { can } from "./tabs.js";

const RATES = [RATE, 32000, 44100, 48000];

const form = $("#speak");

async function speak(input) {
  const request = new AbortController();
  const rate = RATES.find((each) => each >= models.value.can.native_sample_rate) ?? RATES.at(-1);
  const playback = new Playback("speak", () => request.abort(), rate);
  const result = new Result("speak", input, "Speaking…");
  const clock = new Clock();
  const instructions = can("instructions") ? form.elements.instructions.value : null;
  const body = { input, instructions, ...speaking(), response_format: "pcm", sample_rate: rate, stream_format: "sse" };
  let remark = "cut off";
  try {
    for await (const event of events("audio/speech", { body, signal: request.signal })) {
      if (event.finish_reason) remark = event.finish_reason === "length" ? "a passage was cut short" : "";
      if (!event.audio) continue;
      playback.add(decode(event.audio));
      clock.audio(playback.seconds);
    }
  } catch (error) {
    if (request.signal.aborted) remark = "stopped";
    if (error.param === "voice") refreshVoices();
    throw error;
  } finally {
    playback.finish();
    result.note(body.voice, `${playback.seconds.toFixed(1)} s`, remark);
    if (playback.seconds) keepSpeech(result, input, wav(playback.pieces, rate));
    else result.remove();
  }
}

function keepSpeech(result, text, file) {
  const link = saveLink(file, text, "wav");
  result.body.append(takingTurns(make("audio", { src: link.href, controls: true, ariaLabel: link.download }), "speak"));
  result.actions.append(link);
}

form.onsubmit = guarded(form, () => speak(required(form.elements.input, "Write something to say.")));
$(".stop", form).onclick = hush;
player.watch((holder) => offer($(".stop", form), holder?.view === "speak"));
