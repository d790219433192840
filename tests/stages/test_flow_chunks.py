"""Where a flow's stream is cut does not depend on when its codes come."""

import numpy as np

from omnitriton.protocol.messages import Array, Close, Code2WavRequest, Frames
from tests.support.chains import local_chain
from tests.support.reference import assert_same_audio


def test_a_decoder_that_looks_no_further_than_its_chunk_takes_none_for_the_last_while_more_may_come(tiny_qwen25):
    chain = local_chain(tiny_qwen25, ("code2wav",))
    codec = chain.workers["code2wav"].codec
    codec.chunking = codec.chunking._replace(ahead=0)
    block = codec.chunking.first

    def decoded(*sizes):
        stream, trace = chain.start(Code2WavRequest(), "code2wav")
        for size in sizes:
            chain.send(stream, "code2wav", Frames(Array("int16", (size, 1), np.ones(size, np.int16).tobytes())))
            chain.settle()
        chain.send(stream, "code2wav", Close())
        chain.settle()
        return trace.audio

    assert_same_audio(decoded(block, 5), decoded(block + 5))
