// A conversation over /v1/realtime. The page's turns are the record: when a socket is lost, the next one is told them.

import { events } from "./connection.js";
import { decode } from "./pcm.js";
import { hush } from "./player.js";
import { BrokenOff, Problem, Unreachable } from "./problems.js";
import { Realtime } from "./realtime.js";
import { chatInstructions, speaking } from "./settings.js";
import { can } from "./tabs.js";
import { Answer, Drawing, Picture, Spoken, asMessages } from "./turns.js";

export const SETTINGS = "settings"; // the id of the event that sends them
const TRANSCRIPT = "conversation.item.input_audio_transcription";

/** Owns the turns in `list`, the socket, and the one answer that may be on its way. */
export class Conversation {
  #turns = [];
  #socket = null;
  #settings = null; // as the socket last had them
  #answer = null; // the latest

  /** `failed(error, turn)` is told of every failure, with the turn that was taken back, if one was. `lost` is told that the socket has gone. */
  constructor(list, failed, lost) {
    Object.assign(this, { list, failed, lost });
  }

  /** Opens the socket if there is none, and brings its settings up to date. */
  connect() {
    if (!this.#socket) this.#open();
    const session = { instructions: chatInstructions(), audio: { output: speaking() } };
    if (this.#settings !== JSON.stringify(session)) this.#socket.send("session.update", { event_id: SETTINGS, session });
    this.#settings = JSON.stringify(session);
    return this.#socket;
  }

  add(turn) {
    this.connect();
    this.#show(turn);
    this.#tell(turn);
  }

  ask(question) {
    hush();
    const answer = new Answer(question, (heard) => this.#interrupt(answer, heard));
    this.#answer = answer;
    this.#show(answer);
    this.connect().send("response.create", { event_id: answer.key, response: { metadata: { answer: answer.key } } });
  }

  /** Answers with a picture. A realtime session makes none, so the turns go as a chat. */
  async draw(question) {
    const body = { messages: asMessages(this.#turns), modalities: ["image"], stream: true };
    const drawing = new Drawing(question.text);
    this.#show(drawing);
    try {
      for await (const { comment, choices } of events("chat/completions", { body, signal: drawing.work.signal })) {
        if (comment) drawing.progress.value = comment.split(" ").at(-1);
        const [image] = choices?.[0].delta.images ?? [];
        if (!image) continue;
        drawing.show(image.image_url.url);
        if (this.#socket && can("sees")) this.#tell(drawing);
        return;
      }
      throw new BrokenOff();
    } catch (error) {
      const cancelled = drawing.work.signal.aborted;
      this.#remove(drawing);
      if (cancelled || !this.#turns.includes(question)) return;
      this.#socket?.send("conversation.item.delete", { item_id: question.id });
      this.#refuse(question, error);
    }
  }

  /** Lets go of the socket, and keeps the turns. */
  disconnect() {
    this.#socket?.close();
    this.#socket = this.#settings = null;
    const waited = this.#answer && !this.#answer.ended;
    if (waited) this.#end(this.#answer, "cut off");
    const unsent = this.#turns.filter((turn) => !turn.received);
    for (const turn of unsent.reverse()) this.#refuse(turn, new Unreachable());
    for (const turn of this.#turns) turn.giveUp?.();
    if (waited && !unsent.some((turn) => turn.role === "user")) this.failed(new BrokenOff());
  }

  clear() {
    this.#answer?.playback.stop();
    for (const turn of this.#turns) this.#remove(turn);
    this.disconnect();
  }

  #open() {
    this.#socket = new Realtime("", this.#handlers, () => {
      this.disconnect();
      this.lost();
    });
    // The page asks for each answer itself, so that a typed and a spoken question take one path.
    const input = { turn_detection: { create_response: false }, transcription: can("transcribe") ? {} : null };
    this.#socket.send("session.update", { session: { audio: { input } } });
    for (const turn of this.#turns) {
      if (turn.received && turn.part && (can("sees") || !(turn instanceof Picture))) this.#tell(turn);
    }
  }

  #tell(turn) {
    this.#socket.send("conversation.item.create", { event_id: turn.id, item: turn.item });
  }

  #show(turn) {
    this.#turns.push(turn);
    this.list.append(turn.element);
  }

  #remove(turn) {
    this.#turns = this.#turns.filter((other) => other !== turn);
    turn.element.remove();
    turn.work?.abort();
  }

  #refuse(turn, error) {
    if (turn === this.#answer?.question) this.#answer.playback.stop();
    this.#remove(turn);
    this.failed(error, turn);
  }

  #find(id) {
    return this.#turns.find((turn) => turn.id === id);
  }

  /** The answer that an event is about, unless it has ended. */
  #unfinished({ response_id }) {
    return response_id === this.#answer?.responseId && !this.#answer.ended ? this.#answer : null;
  }

  #end(answer, remark) {
    answer.end(remark);
    if (!answer.text) this.#remove(answer);
  }

  /** The model is told how much was heard, so that it does not think that it said the rest. */
  #interrupt(answer, heard) {
    if (!answer.ended) this.#socket?.send("response.cancel");
    if (answer.received && can("speaks")) {
      this.#socket?.send("conversation.item.truncate", { item_id: answer.id, content_index: 0, audio_end_ms: Math.round(1000 * heard) });
    }
    this.#end(answer, "stopped");
  }

  #error(error) {
    const problem = new Problem(error, error.code === "rate_limit_exceeded" ? 429 : error.type === "server_error" ? 500 : 400);
    const named = error.code === "bad_item" && this.#turns.find((turn) => error.message.includes(turn.id));
    const refused = named || this.#turns.find((turn) => turn.id === error.event_id && turn.role === "user");
    if (error.event_id === SETTINGS) this.#settings = null;
    if (error.event_id === this.#answer?.key && this.#answer) this.#end(this.#answer, "failed");
    if (refused) this.#refuse(refused, problem);
    else if (error.code !== "response_cancel_not_active") this.failed(Object.assign(problem, { cause: error.event_id }));
  }

  #handlers = {
    "input_audio_buffer.speech_started": ({ item_id }) => {
      hush();
      this.#show(new Spoken(item_id));
    },
    "input_audio_buffer.committed": ({ item_id }) => this.ask(this.#find(item_id)),
    "conversation.item.added": ({ item }) => {
      const turn = this.#find(item.id);
      if (turn) turn.received = true;
    },
    [`${TRANSCRIPT}.completed`]: ({ item_id, transcript }) => {
      const turn = this.#find(item_id);
      if (!turn || transcript.trim()) return turn?.words.append(transcript.trim());
      if (turn === this.#answer.question) this.#answer.playback.stop(); // it was only a noise
      this.#remove(turn);
      this.#socket.send("conversation.item.delete", { item_id });
    },
    [`${TRANSCRIPT}.failed`]: ({ item_id }) => this.#find(item_id)?.giveUp(),
    "response.created": ({ response }) => {
      if (response.metadata?.answer === this.#answer.key) this.#answer.responseId = response.id;
    },
    "response.output_item.added": (event) => {
      const answer = this.#unfinished(event);
      if (answer) answer.id = event.item.id;
      else this.#socket.send("conversation.item.delete", { item_id: event.item.id }); // it was stopped before its first word came
    },
    "response.output_text.delta": (event) => this.#unfinished(event)?.write(event.delta),
    "response.output_audio_transcript.delta": (event) => this.#unfinished(event)?.write(event.delta),
    "response.output_audio.delta": (event) => this.#unfinished(event)?.play(decode(event.delta)),
    "response.done": ({ response }) => {
      const answer = this.#unfinished({ response_id: response.id });
      if (answer) this.#end(answer, { cancelled: "stopped", incomplete: "reached its limit", failed: "failed" }[response.status]);
      if (response.status === "failed") this.#error(response.status_details.error);
    },
    error: ({ error }) => this.#error(error),
  };
}
