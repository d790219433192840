"""The code2wav stage of families that solve a flow from codes to a spectrogram, and give that to a vocoder.

Both work on windows: a chunk, with a bounded context around it. Where a stream is cut depends on its length alone,
never on when its codes come, so a seed gives the same audio under any load.
"""

import time
from array import array

import torch
from torch import Tensor

from omnitriton.engine.flow_runner import FlowRunner, FlowWindow
from omnitriton.engine.graphs import lengths_up_to
from omnitriton.engine.window_runner import Window, WindowRunner
from omnitriton.loading import memory
from omnitriton.ops.device import Device
from omnitriton.protocol.errors import RequestError
from omnitriton.protocol.messages import Array, Capabilities, Code2WavRequest
from omnitriton.stages.code2wav.flow_codec import FlowCodec
from omnitriton.stages.code2wav.prompt_cache import CachedPrompt, PromptCache
from omnitriton.stages.code2wav.worker import Code2WavJob, Code2WavWorker, read_codes
from omnitriton.stages.worker import Port

PARAMETERS = 384 * memory.MIB  # of the larger published flow, with its vocoder
WORKING = 768 * memory.MIB  # its many graphs, and the largest call's activations
MOST_PAGES = 256
VOCODER_CALL = 600  # frames
GRACE = 0.25  # seconds: a first chunk comes after those of listeners who have less than this in hand, at least
HORIZON = 0.5  # seconds: a new stream waits while those with less in hand have as much work ahead
STARTING_WORK = 3  # a stream's first two windows, as a multiple of its first
CALLS_A_CHUNK = 3  # that a chunk may take once it is due: the one under way, another's, and its own
RETRY = 0.01  # seconds until a new stream that has to wait is considered again


def flow_need(device: Device, cache_bytes: int = 0) -> memory.MemoryNeed:
    return memory.MemoryNeed(PARAMETERS * device.dtype.itemsize + cache_bytes, working=WORKING)


class FlowCodecWorker(Code2WavWorker["_FlowJob"]):
    """Owns the runners of the flow and of the vocoder. The stage's engine thread runs it.

    Each step solves the chunk whose listener will run dry soonest, with any others that fit the same call. Chunks
    that are not needed soon stay out of the calls that a listener is waiting for.
    """

    def __init__(self, codec: FlowCodec, capabilities: Capabilities, cache_bytes: int = 0) -> None:
        super().__init__()
        self.codec = codec
        self.sample_rate = capabilities.sample_rate
        self.samples_per_code = round(capabilities.sample_rate * capabilities.frame_seconds)
        self._steps = 0
        self._frames = 0
        self._recent_seconds = 0.0  # that the latest calls took, and their blocks. Both decay
        self._recent_blocks = 1.0
        device = codec.device
        shape = codec.dit.shape
        sizes = codec.chunking
        rate = codec.frames_per_code
        pages = min(cache_bytes // codec.dit.page_bytes, MOST_PAGES)
        if pages > 1:
            codec.allocate(pages)
        self.prompts = PromptCache(pages)
        self.blank = device.zeros(0, len(codec.dit.solver.times) + 1, shape.mels), device.zeros(0, 2, shape.width)
        chunk = (sizes.largest + sizes.ahead) * rate
        prompt_blocks = -(-sizes.longest_prompt * rate // shape.block)
        window_blocks = prompt_blocks + (sizes.history * rate + chunk) // shape.block
        self._call_blocks = (sizes.call if device.is_cuda else sizes.call // 4) // shape.block
        self.flow = FlowRunner(device, codec.dit, codec.embed, max(window_blocks, self._call_blocks), prompt_blocks)
        lengths = lengths_up_to(sizes.vocoder_history + sizes.vocoder_delay + chunk, shape.block)
        self._vocoder = WindowRunner(device, self._pcm, (device.zeros(1, codec.features),), lengths, VOCODER_CALL)
        self._warm_up()

    def new_job(self, port: Port, opening: Code2WavRequest) -> "_FlowJob":
        if not 0 <= opening.unplayed <= self.codec.chunking.longest_prompt:
            raise RequestError("in", "the prompt is too long for the decoder")
        self.codec.device.activate()
        return _FlowJob(self, port, opening)

    def step(self) -> bool:
        due = [job for job in self.jobs if job.due]
        for job in due:
            job.skip_cached_prompt()
        playing = [job for job in due if job.has_begun]
        new = [job for job in due if not job.has_begun]
        grace = max(GRACE, self.turnaround)
        ready = sorted(playing + self._admitted(new), key=lambda job: job.lead(grace))
        if ready:
            self._decode(self._fill([job for job in ready if job.lead(grace) <= grace] or ready))
        return bool(ready)

    @property
    def turnaround(self) -> float:
        """Seconds that a chunk may take once it is due, if every stream wants a share of the calls."""
        blocks = min(self._call_blocks, sum(job.blocks for job in self.jobs))
        return CALLS_A_CHUNK * blocks * self._recent_seconds / self._recent_blocks

    def patience(self) -> float | None:
        return RETRY if any(job.due for job in self.jobs) else None

    def _admitted(self, new: list["_FlowJob"]) -> list["_FlowJob"]:
        """As many as can begin without a gap in them or in others. A CPU may not carry even one."""
        if not self.codec.device.queues:
            return new
        blocks = sum(job.blocks for job in self.jobs if job.is_pressing)
        for count, job in enumerate(new):
            wanted = blocks + STARTING_WORK * job.blocks
            if blocks and wanted * self._recent_seconds / self._recent_blocks > HORIZON:
                return new[:count]
            blocks = wanted
        return new

    def _fill(self, jobs: list["_FlowJob"]) -> list["_FlowJob"]:
        batch = jobs[:1]
        room = self._call_blocks - jobs[0].blocks
        for job in jobs[1:]:
            if job.blocks <= room:
                batch.append(job)
                room -= job.blocks
        return batch

    def counters(self) -> dict[str, int]:
        return {"running": len(self.jobs), "steps": self._steps, "solved_frames": self._frames}

    def _decode(self, batch: list["_FlowJob"]) -> None:
        began = time.monotonic()
        blocks = sum(job.blocks for job in batch)
        windows = [job.window() for job in batch]
        self._steps += 1
        self._frames += sum(len(window.path) for window in windows)
        solved = zip(batch, windows, self.flow(windows), strict=True)
        pcm = self._vocoder([job.take(path, window.conditions) for job, window, path in solved])
        for job, samples in zip(batch, pcm, strict=True):
            job.receive(samples)
        self._recent_seconds = self._recent_seconds * 7 / 8 + time.monotonic() - began
        self._recent_blocks = self._recent_blocks * 7 / 8 + blocks
        for job in batch:
            job.send()

    def _pcm(self, features: Tensor, lengths: Tensor) -> Tensor:
        return (self.codec.vocode(features, lengths) * 32767).round_().to(torch.int16)

    def _warm_up(self) -> None:
        """The work on a stream outside the graphs loads its kernels at their first use."""
        job = _FlowJob(self, Port("code2wav", lambda *_: None, lambda _: None, lambda: None), Code2WavRequest())
        job.codes = [0] * self.codec.chunking.first
        job.closed = True
        self._decode([job])
        self._steps = 0
        self._frames = 0
        self._recent_seconds = 0.0
        self.codec.device.release_unused()


class _FlowJob(Code2WavJob):
    """Owns a stream's codes, and the solved frames that are the next window's context, on the engine thread."""

    def __init__(self, worker: FlowCodecWorker, port: Port, opening: Code2WavRequest) -> None:
        super().__init__(worker, port, opening, worker.sample_rate)
        self.codes: list[int] = []
        self._worker = worker
        self.voice = worker.codec.voice(opening)
        self._sizes = worker.codec.chunking
        self._rate = worker.codec.frames_per_code
        self._prompt = opening.unplayed
        self._block = worker.codec.dit.shape.block // self._rate
        self._start = 0  # of the next chunk, in codes
        self._end = self._whole_blocks(self._prompt + self._sizes.first)
        self._received = 0  # codes, with those that are not spoken
        self._wanted = 0  # as the talker was last told
        self._cached: CachedPrompt | None = None
        self._skipped = 0  # frames at the prompt's start, which are in its pages
        self._context: tuple[Tensor, ...] = worker.blank  # the paths and conditions of solved frames after those
        self._mel = self._context[0][:, -1]  # the latest final frames
        self._unsent = b""
        self._speed = opening.speed
        self._opened = time.monotonic()
        self._seconds_a_code = 0.0  # at which those of its first chunk came
        self._chunks = 0
        self._played = 0  # frames sent since the prompt
        self._playing = slice(0)  # of the vocoder's window

    def add_frames(self, frames: Array) -> None:
        codes = read_codes(frames, self._worker.codec.codebook).tolist()
        self.codes += codes if len(self.codes) < self._prompt else self.voice.spoken(codes)
        self._received += len(codes)
        if not self.has_begun:
            self._seconds_a_code = (time.monotonic() - self._opened) / max(self._received - self._prompt, 1)
        if self._received >= self._wanted and not self.due:
            self._ask()

    def release(self) -> None:
        super().release()
        if self._cached:
            self._cached.users -= 1

    @property
    def length(self) -> int:
        return (len(self.codes) - self._prompt) * self._worker.samples_per_code

    @property
    def drained(self) -> bool:
        return len(self.codes) <= max(self._prompt, self._start)

    def lead(self, if_unheard: float) -> float:
        return self.output.playback.lead if self.output.playback.started else if_unheard

    @property
    def has_begun(self) -> bool:
        return self._chunks > 0

    @property
    def is_pressing(self) -> bool:
        """Unless it has run dry for want of codes."""
        playback = self.output.playback
        return playback.started and playback.lead < HORIZON and (self.due or playback.lead > 0)

    @property
    def due(self) -> bool:
        return self.closed or self._missing <= 0

    @property
    def blocks(self) -> int:
        """Of its next window."""
        reach = self._reach if self.closed else self._end + self._sizes.ahead
        return self._worker.flow.blocks(len(self._context[0]) + (reach - self._start) * self._rate)

    def skip_cached_prompt(self) -> None:
        """Once it is due. The blocks that can be cached are those whose conditions read only the prompt's codes."""
        blocks = (self._prompt - self._sizes.peek) // self._block
        if self._skipped or blocks <= 0:
            return
        if not self._cached:
            key = self.voice.digest + array("h", self.codes[: self._prompt]).tobytes()
            self._cached = self._worker.prompts.acquire(key, blocks)
        if self._cached and self._cached.ready:
            self._skipped = blocks * self._block * self._rate
            self._context = tuple(part[self._skipped :] for part in self._context)
            self._start = max(self._start, blocks * self._block)

    def window(self) -> FlowWindow:
        start = self._start * self._rate
        end = self._reach * self._rate
        path, conditions = self._context
        fresh = self.voice.noise(start, end).to(path.device, non_blocking=True)[:, None].expand(-1, *path.shape[1:])
        window = FlowWindow(
            torch.cat([path, fresh]),
            torch.cat([conditions, self.voice.conditions(self.codes, start, end)]),
            known=self._worker.flow.blocks(len(path)),
        )
        if self._cached and self._skipped:
            return window._replace(pages=self._cached.pages)
        if self._cached and not self._cached.ready:
            self._cached.ready = True
            return window._replace(keep=self._cached.pages)
        return window

    def take(self, path: Tensor, conditions: Tensor) -> Window:
        """From the solved window, the vocoder's."""
        sizes = self._sizes
        rate = self._rate
        last = self._is_last
        first = max(len(self._context[0]), self._prompt * rate - self._skipped)
        final = len(path) - (0 if last else self._reach - self._end) * rate
        mel = torch.cat([self._mel, path[first:, -1]])
        position = max(0, self._played - sizes.vocoder_history)
        final_end = len(self._mel) + final - first
        self._playing = slice(self._played - position, final_end - (0 if last else sizes.vocoder_delay))
        self._played = position + self._playing.stop
        self._mel = mel[max(0, self._playing.stop - sizes.vocoder_history) : final_end]

        anchor = self._whole_blocks(self._prompt) * rate - self._skipped
        recent = slice(max(anchor, final - sizes.history * rate), final)
        self._context = tuple(torch.cat([part[:anchor], part[recent]]) for part in (path, conditions))
        size = (self._end - self._prompt) // 2 // self._block * self._block
        self._start = len(self.codes) if last else self._end
        self._end += min(max(size, sizes.smallest), sizes.largest)
        if self.has_begun or len(self._jobs) > 1:  # a lone first chunk is better off with the card to itself
            self._ask()
        return (self.voice.features(mel, position, self._playing),)

    def receive(self, pcm: Tensor) -> None:
        self._unsent += pcm[self._playing].cpu().numpy().tobytes()
        self._chunks += 1

    def send(self) -> None:
        with self.port.guard():
            self._ask()
            if not self._keeps_first_chunk():
                self.output.send(self._unsent)
                self._unsent = b""
                self.finish_if_done()

    def _keeps_first_chunk(self) -> bool:
        """Until the second is ready, if on a busy GPU it would run out first. A late start is better than a gap."""
        if self._chunks > 1 or self.drained or len(self._jobs) == 1 or not self._worker.codec.device.queues:
            return False
        codes_seconds = 0 if self.closed else max(self._missing, 0) * self._seconds_a_code
        playing_seconds = len(self._unsent) / 2 / self._worker.sample_rate / self._speed
        return codes_seconds + self._worker.turnaround > playing_seconds

    def _ask(self) -> None:
        """Tells the talker how far it must go, so that it rests while this stage is behind."""
        wanted = self._received + self._missing
        if not self.closed and wanted > max(self._wanted, self._received):
            self._wanted = wanted
            self.port.acknowledge(wanted)

    @property
    def _missing(self) -> int:
        """Codes, while the stream is open. It needs one after the chunk, which shows that it is not the last."""
        return self._end + max(self._sizes.ahead + self._sizes.peek, 1) - len(self.codes)

    @property
    def _reach(self) -> int:
        return min(len(self.codes), self._end + self._sizes.ahead)

    @property
    def _is_last(self) -> bool:
        """Never for a chunk that could have been solved before its stream's end was known."""
        return len(self.codes) < self._end + max(self._sizes.ahead, 1)

    def _whole_blocks(self, codes: int) -> int:
        return -(-codes // self._block) * self._block
