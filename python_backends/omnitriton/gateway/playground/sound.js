// The loudspeaker and the microphone. Both carry 16-bit samples at 24 kHz.

export const RATE = 24000;
const LEAD = 0.04; // seconds before a first chunk plays

export const decode = (base64) => new Int16Array(Uint8Array.from(atob(base64), (each) => each.charCodeAt(0)).buffer);
export const encode = (samples) => btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));
export const level = (samples) => Math.min(1, 5 * Math.sqrt(samples.reduce((sum, each) => sum + each ** 2, 0) / samples.length) / 32768);

class Player {
  sources = new Set();
  end = 0;

  /** Browsers allow sound only after a click, so handlers call this first. */
  wake() {
    this.context ??= new AudioContext({ sampleRate: RATE });
  }

  play(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(samples, (each) => each / 32768), 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    const at = this.end > this.context.currentTime ? this.end : this.context.currentTime + LEAD;
    source.connect(this.context.destination);
    source.onended = () => this.sources.delete(source);
    source.start(at);
    this.sources.add(source);
    this.end = at + buffer.duration;
  }

  /** Gives the seconds that were not played. */
  stop() {
    const left = Math.max(0, this.end - (this.context?.currentTime ?? 0));
    for (const source of this.sources) source.stop();
    this.end = 0;
    return left;
  }
}

export const player = new Player();

export function microphone() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only on localhost or over HTTPS.");
  return navigator.mediaDevices.getUserMedia({ audio: { channelCount: 1, echoCancellation: true } });
}

/** Gives the function that stops it. */
export async function capture(onSamples) {
  const stream = await microphone();
  const context = new AudioContext();
  await context.audioWorklet.addModule("playground/capture.js");
  const node = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0, processorOptions: { rate: RATE } });
  node.port.onmessage = (message) => onSamples(message.data);
  context.createMediaStreamSource(stream).connect(node);
  return () => {
    for (const track of stream.getTracks()) track.stop();
    context.close();
  };
}
