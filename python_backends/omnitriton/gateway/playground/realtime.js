// A /v1/realtime socket that can be written to at once.

import { check, connection, keyBytes } from "./connection.js";
import { encode } from "./pcm.js";

const escaped = (text) => text.replace(/\W/g, (byte) => `%${byte.charCodeAt(0).toString(16).padStart(2, "0")}`);

export class Realtime {
  #socket;
  #unsent = [];
  #unwatch;

  /** `handlers` are by event type. `lost` is called once, if the socket fails or the server goes, and nothing after it. */
  constructor(query, handlers, lost) {
    const protocols = ["realtime", ...(keyBytes() ? [`openai-insecure-api-key.${escaped(keyBytes())}`] : [])];
    const url = new URL(`v1/realtime${query}`, location.href).href.replace(/^http/, "ws");
    const fail = () => {
      this.close();
      lost();
      check();
    };
    this.#socket = new WebSocket(url, protocols);
    this.#socket.onopen = () => this.#unsent.splice(0).forEach((event) => this.#socket.send(event));
    this.#socket.onclose = fail;
    this.#socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      handlers[event.type]?.(event);
    };
    this.#unwatch = connection.watch((state) => ["offline", "locked"].includes(state) && fail());
  }

  send(type, fields) {
    const event = JSON.stringify({ type, ...fields });
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#unsent.push(event);
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(event);
  }

  append(samples) {
    this.send("input_audio_buffer.append", { audio: encode(samples) });
  }

  close() {
    this.#unwatch();
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
  }
}
