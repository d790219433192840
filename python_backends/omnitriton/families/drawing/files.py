"""Pixels to PNG and MP4. PyAV is imported on use, so pictures work on hosts that lack it."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from omnitriton.families.arrays import to_tensor
from omnitriton.families.drawing.lane import LaneWorker
from omnitriton.messages import Files, Rendering
from omnitriton.worker import Port

BT601 = 6  # FFmpeg's name for the matrix that it converts with. Untagged, players would guess another for large sizes


class FileWorker(LaneWorker):
    """The vae stage of a pipeline that has decoded its own latents."""

    takes = Rendering

    def work(self, port: Port, opening: Rendering) -> None:
        pixels, given = to_tensor(opening.samples).numpy(), opening.parameters
        if self.parts.family.medium == "image":
            port.reply(Files("image", [png(each) for each in pixels]))
        else:
            sound = to_tensor(opening.sound).numpy() if opening.sound else None
            port.reply(Files("video", [mp4(pixels, given.fps or 1, given.lossless, sound, opening.sound_rate)]))
        port.finish()


def png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def mp4(frames: np.ndarray, fps: int, lossless: bool, sound: np.ndarray | None = None, rate: int = 0) -> bytes:
    """`frames` is [count, height, width, 3] bytes, and `sound` is [channels, samples] float32."""
    import av

    with tempfile.TemporaryDirectory() as folder:  # moving the index to the front needs a real file
        with av.open(path := Path(folder, "video.mp4"), "w", options={"movflags": "faststart"}) as container:
            video = container.add_stream(
                "libx264rgb" if lossless else "libx264", fps, {"crf": "0" if lossless else "18"}
            )
            video.height, video.width, video.pix_fmt = *frames.shape[1:3], "rgb24" if lossless else "yuv420p"
            if not lossless:
                video.codec_context.colorspace = BT601
            if sound is not None:
                layout = "mono" if len(sound) == 1 else "stereo"
                audio = container.add_stream("aac", rate, layout=layout)
                whole = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.clip(-1, 1)), "fltp", layout)
                whole.sample_rate, whole.pts = rate, 0
                container.mux(audio.encode(whole) + audio.encode(None))
            for frame in frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(video.encode(None))
        return path.read_bytes()
