// The Speak view: text to speech, played as it comes and then kept.

import { events } from "./connection.js";
import { $, make, offer, saveLink } from "./dom.js";
import { Clock } from "./figures.js";
import { decode, wav } from "./pcm.js";
import { Playback, hush, player, takingTurns } from "./player.js";
import { guarded, required } from "./problems.js";
import { Result } from "./results.js";
import { refreshVoices, speaking } from "./settings.js";
import { can } from "./tabs.js";

const form = $("#speak");

async function speak(input) {
  const request = new AbortController();
  const playback = new Playback("speak", () => request.abort());
  const result = new Result("speak", input, "Speaking…");
  const clock = new Clock();
  const instructions = can("instructions") ? form.elements.instructions.value : null;
  const body = { input, instructions, ...speaking(), response_format: "pcm", stream_format: "sse" };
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
    if (playback.seconds) keepSpeech(result, input, playback.pieces);
    else result.remove();
  }
}

function keepSpeech(result, text, pieces) {
  const link = saveLink(wav(pieces), text, "wav");
  result.body.append(takingTurns(make("audio", { src: link.href, controls: true, ariaLabel: link.download }), "speak"));
  result.actions.append(link);
}

form.onsubmit = guarded(form, () => speak(required(form.elements.input, "Write something to say.")));
$(".stop", form).onclick = hush;
player.watch((holder) => offer($(".stop", form), holder?.view === "speak"));
