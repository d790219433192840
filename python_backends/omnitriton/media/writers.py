"""Pixels to PNG and MP4."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from omnitriton.protocol.lazy import lazy

av = lazy("av")


BT601 = 6  # FFmpeg's name for the matrix that it converts with. Untagged, players would guess another for large sizes


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def mp4(frames: np.ndarray, fps: int, lossless: bool, sound: np.ndarray | None = None, rate: int = 0) -> bytes:
    """`frames` is [count, height, width, 3] bytes, and `sound` is [channels, samples] float32."""
    with tempfile.TemporaryDirectory() as folder:  # moving the index to the front needs a real file
        path = Path(folder, "video.mp4")
        with av.open(path, "w", options={"movflags": "faststart"}) as container:
            video = container.add_stream(
                "libx264rgb" if lossless else "libx264", fps, {"crf": "0" if lossless else "18"}
            )
            video.thread_type = "FRAME"  # quicker than slices of each frame, and smaller
            video.height, video.width = frames.shape[1:3]
            video.pix_fmt = "rgb24" if lossless else "yuv420p"
            if not lossless:
                video.codec_context.colorspace = BT601
            if sound is not None:
                layout = "mono" if len(sound) == 1 else "stereo"
                audio = container.add_stream("aac", rate, layout=layout)
                whole = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.clip(-1, 1)), "fltp", layout)
                whole.sample_rate = rate
                whole.pts = 0
                container.mux(audio.encode(whole) + audio.encode(None))
            for frame in frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(video.encode(None))
        return path.read_bytes()
