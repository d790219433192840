// Mono 16-bit samples, as the gateway sends and takes them.

export const RATE = 24000;

export const bytes = (base64) => Uint8Array.from(atob(base64), (each) => each.charCodeAt(0));
export const decode = (base64) => new Int16Array(bytes(base64).buffer);
export const encode = (samples) => btoa(Array.from(new Uint8Array(samples.buffer), (each) => String.fromCharCode(each)).join(""));

/** From 0 to 1, for a meter. */
export const level = (samples) => Math.min(1, (5 * Math.sqrt(samples.reduce((sum, each) => sum + each ** 2, 0) / samples.length)) / 32768);

export function wav(pieces, rate = RATE) {
  const size = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const layout = Uint32Array.of(16, 0x10001, rate, 2 * rate, 0x100002); // PCM, mono; 2 bytes and 16 bits a sample
  return new Blob(["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", layout, "data", Uint32Array.of(size), ...pieces], { type: "audio/wav" });
}
