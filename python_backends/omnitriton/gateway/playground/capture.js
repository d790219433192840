// An audio worklet: the microphone's samples, averaged down to the rate asked for, 40 ms at a time.

registerProcessor("capture", class extends AudioWorkletProcessor {
  block = [];
  sum = 0;
  count = 0;
  due = 0;

  constructor({ processorOptions }) {
    super();
    this.rate = processorOptions.rate;
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      this.sum += sample;
      this.count += 1;
      this.due += this.rate;
      if (this.due < sampleRate) continue;
      const mean = Math.max(-1, Math.min(1, this.sum / this.count));
      for (; this.due >= sampleRate; this.due -= sampleRate) this.block.push(mean * 32767);
      this.sum = this.count = 0;
    }
    if (this.block.length >= this.rate / 25) this.port.postMessage(Int16Array.from(this.block.splice(0)));
    return true;
  }
});
