"""Trained Whisper, served alone, on recordings whose words and times are known."""

import re

import jiwer
import numpy as np
import pytest
import transformers

from omnitriton.backends.fronts import parsing
from omnitriton.backends.transport.envelopes import pack
from omnitriton.families.whisper import transcriber
from omnitriton.families.whisper.revision import Pass, TextRelay, surer_runs
from omnitriton.protocol.messages import Progress, RecordingInfo, Text, TimedText
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.encoder.multimodal import _transcription_task
from tests.support import files
from tests.support.chains import assert_idle, chat, inputs, local_chain
from tools import meetings
from tools.meetings import RATE

WHISPER = "openai/whisper-tiny"
QUESTION = "Could you tell me the way to the nearest library?"
NOISE = np.random.default_rng(0).normal(size=40 * RATE)
SECONDS = np.arange(10 * RATE) / RATE


@pytest.fixture(scope="module")
def chain():
    return local_chain(WHISPER, ["encoder"])


@pytest.fixture(scope="module")
def question():
    return meetings.spoken(QUESTION)


@pytest.fixture
def prompts(monkeypatch):
    """The text before each pass over a window."""
    prompts = []
    sample = transcriber.Transcriber._sample

    def watched(self, slot, prompt, *more):
        prompts.append(self.vocabulary.text(prompt))
        return sample(self, slot, prompt, *more)

    monkeypatch.setattr(transcriber.Transcriber, "_sample", watched)
    return prompts


def request(samples, language="", prompt="", **parameters):
    audio = files.wav(samples.astype(np.float32))
    return parsing.transcription(inputs(parameters, audio=audio, language=language, prompt=prompt))


def hear(chain, *arguments, **options):
    [trace] = chain.run(request(*arguments, **options))
    return trace


def segments(trace):
    return [segment for body in trace.bodies(TimedText, "front") for segment in body.segments]


def plain(text):
    return " ".join(re.findall(r"[a-z']+", text.lower()))


@pytest.mark.parametrize(
    "samples",
    [
        NOISE[: 2 * RATE] / 1000,
        NOISE[: 10 * RATE] * 100 / 32768,
        NOISE / 5,
        np.sin(2 * np.pi * 440 * SECONDS) / 2,
        np.sin(2 * np.pi * 50 * SECONDS) / 10 + 0.3,
        NOISE[: 10 * RATE] * np.exp(-80 * (SECONDS % 0.7)) / 3,
        np.ones(1),
    ],
    ids=["-60 dBFS", "hiss", "loud noise", "a tone", "hum", "knocks", "one sample"],
)
def test_sound_with_no_speech_never_reaches_whisper(chain, samples):
    before = chain.workers["encoder"].counters()["encoder_calls"]
    trace = hear(chain, samples, timestamps="word")
    assert (trace.bodies(Text, "front"), segments(trace)) == ([Text("")], [])
    assert trace.bodies(RecordingInfo, "front") == [RecordingInfo(None, len(samples) / RATE)]
    assert chain.workers["encoder"].counters()["encoder_calls"] == before


@pytest.mark.parametrize(("before", "after", "gain"), [(0, 65, 1), (95, 1, 1), (29.5, 0, 1), (2, 2, 0.01)])
def test_a_sentence_amid_silence_comes_once_at_its_time(chain, question, before, after, gain):
    samples = np.pad(question * gain, (int(before * RATE), after * RATE))
    trace = hear(chain, samples, timestamps="segment")
    [segment] = segments(trace)
    assert trace.text == segment.text == QUESTION
    assert (segment.start, segment.end) == pytest.approx((before, before + len(question) / RATE), abs=0.3)
    assert trace.bodies(RecordingInfo, "front")[0].language == "en"


@pytest.mark.slow
def test_a_meeting_has_each_sentence_once_and_streams_in_order(chain):
    meeting = meetings.meeting(164, 3, meetings.VOICES[:1])
    asked = request(meeting.samples, timestamps="word")
    _, trace = chain.start(asked)
    while not trace.text:
        chain.turn()
    assert len(trace.text) < len(meeting.text) / 2
    [follower] = chain.run(asked)
    found = segments(trace)
    assert jiwer.wer(plain(meeting.text), plain(trace.text)) < 0.05
    assert [each.start for each in found] == pytest.approx([said.start for said in meeting.sentences], abs=0.3)
    assert [each.end for each in found] == pytest.approx([said.end for said in meeting.sentences], abs=0.4)
    words = [word for segment in found for word in segment.words]
    assert "".join(word.word for word in words) == "".join(segment.text for segment in found) == trace.text
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)
    progress = [body.fraction for body in trace.bodies(Progress, "front")]
    assert progress == sorted(progress) and progress[0] < progress[-1] == 1
    assert len(trace.bodies(Text, "front")) > 2
    assert (follower.text, segments(follower)) == (trace.text, found)
    assert_idle(chain)


def test_a_sentence_that_whisper_passes_over_is_heard_again(chain, monkeypatch):
    said = [
        "The railway bridge was closed for the whole of last week.",
        "My older brother asked a question about the city hospital.",
        "A young engineer spent the morning near an empty warehouse.",
    ]
    samples = np.concatenate([np.pad(meetings.spoken(text), RATE // 2) for text in said])
    sample = transcriber.Transcriber._sample

    async def passing_over(self, slot, prompt, sampling, seed, start_row):
        """Whisper omits the middle sentence, as it does in about one window of ten."""
        sampled = await sample(self, slot, prompt, sampling, seed, start_row)
        stops = [at for at, token in enumerate(sampled.tokens, 1) if self.vocabulary.text([token]) == "."]
        if len(stops) < 3:
            return sampled
        kept = sampled.tokens[: stops[0]] + sampled.tokens[stops[1] :]
        forced = await sample(self, slot, prompt + kept, Sampling(max_tokens=1), seed, start_row)
        return forced._replace(tokens=kept, cut=False, states=forced.states[: len(prompt) + len(kept)])

    monkeypatch.setattr(transcriber.Transcriber, "_sample", passing_over)
    assert "hospital" not in hear(chain, samples, "en", max_tokens=200).text  # a limit turns the checks off
    trace = hear(chain, samples, "en", timestamps="segment")
    assert [plain(segment.text).split()[-1] for segment in segments(trace)] == ["week", "hospital", "warehouse"]
    assert hear(chain, samples, "en").text == trace.text
    assert_idle(chain)


def test_word_times_and_probabilities_are_transformers(chain):
    samples = meetings.spoken("When the storm had passed, the whole village came out to look at the river.")
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype="float32")
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    output = model.generate(**features, language="en", return_token_timestamps=True)
    tokens = output["sequences"][0].tolist()
    ends = output["token_timestamps"][0].tolist()
    starts = [ends[at - 1] for at, token in enumerate(tokens) if processor.decode([token]).startswith(" ")]
    [segment] = segments(hear(chain, samples, "en", timestamps="word"))
    # transformers has no row for the first token, so it always ends that at zero.
    assert [word.start for word in segment.words][2:] == pytest.approx(starts[2:], abs=0.061)
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    ids = output["sequences"].new_tensor([prompt + segment.tokens])
    logits = model(features.input_features, decoder_input_ids=ids).logits[0].detach()
    assert segment.no_speech_prob == pytest.approx(logits[0].softmax(0)[prompt[-1] - 1].item(), rel=0.01)
    logits[:, model.generation_config.suppress_tokens] = -np.inf
    logprobs = logits[3:-1].log_softmax(1).gather(1, ids[0, 4:, None])
    assert segment.avg_logprob == pytest.approx(logprobs.mean().item(), abs=1e-3)


def test_a_prompt_and_a_task_give_transformers_tokens(chain):
    samples = meetings.spoken("Katherine Meyer lives by the harbour.")
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype="float32")
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    prompt = "We spoke to Kathryn Maier about the harbour."
    texts = set()
    for language, task, given in (("en", "transcribe", ""), ("en", "transcribe", prompt), ("de", "translate", "")):
        ids = processor.get_prompt_ids(given, return_tensors="pt") if given else None
        [tokens] = model.generate(features, language=language, task=task, prompt_ids=ids)
        texts.add(text := hear(chain, samples, language, given, task=task).text)
        assert text == processor.decode(tokens, skip_special_tokens=True).strip()
    assert sum("Kathryn" in text for text in texts) == 1
    assert "lives by" in hear(chain, samples, "en", "<|endoftext|> <|0.00|> the harbour, " * 5000 + prompt).text


def test_on_request_a_window_follows_the_text_before_it(chain, question, prompts):
    samples = np.tile(np.pad(question, (0, RATE)), 10)
    trace = hear(chain, samples, "en", "Ada.", max_tokens=9, condition_on_previous_text=True)
    first, second = (body.text for body in trace.bodies(Text, "front"))
    assert (prompts, bool(second)) == ([" Ada.", f" Ada. {first}"], True)
    hear(chain, samples, "en", "Ada.", max_tokens=9)
    assert prompts[2:] == [" Ada."] * 2


@pytest.mark.slow
def test_by_default_a_revision_reads_the_prompt_and_the_drafts_before(chain, prompts, monkeypatch):
    monkeypatch.setattr(transcriber.Transcriber, "may_omit", lambda *_: False)
    samples = meetings.meeting(45, seed=3, voices=meetings.VOICES[:1]).samples
    first, _ = (body.text for body in hear(chain, samples, "en", "Ada.").bodies(Text, "front"))
    assert prompts == [" Ada.", " Ada.", f" Ada. {first}"]
    hear(chain, samples, "en", "Ada.", condition_on_previous_text=False)
    assert prompts[3:] == [" Ada."] * 2


def test_where_two_passes_differ_the_surer_is_kept(chain):
    vocabulary = chain.workers["encoder"].vocabulary
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)

    def heard(text, doubted):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        return Pass(tokens, [-2.0 if vocabulary.text([token]) in doubted else -0.1 for token in tokens] + [-0.1])

    passes = (
        heard(" Is teacher drove past the old bridge", [" Is", " old"]),
        heard(" His teacher drew a map of the bridge 鑫", [" drew"]),
    )
    tokens = [token for which, run in surer_runs(vocabulary, *passes) for token in passes[which].tokens[run]]
    assert vocabulary.text(tokens) == " His teacher drove past the bridge"


def test_a_long_prompt_leaves_no_room_for_the_text_before(chain):
    vocabulary = chain.workers["encoder"].vocabulary
    _, one, two = vocabulary.context("one two")
    full = vocabulary.context("one " * 300)
    assert vocabulary.continued(full, [two]) == full
    mixed = vocabulary.continued(vocabulary.context("Ada."), [one] * 300 + [two])
    assert len(mixed) == 224
    assert re.fullmatch(r" Ada\.( one)+ two", vocabulary.text(mixed))


def test_the_second_revision_reads_further_back_than_the_first():
    def read(relay, revision, tokens):
        with pytest.raises(StopIteration) as stopped:
            exchange = relay.exchange(revision, tokens)
            while True:
                exchange.send(None)
        return stopped.value.value

    relay = TextRelay(3)
    found = []
    for tokens in [1, 2], [3, 4], [5, 6], [7, 8], [9]:
        found.append((read(relay, 0, tokens), read(relay, 1, [-token for token in tokens])))
        relay = relay.following()
    assert found[:2] == [([], []), ([1, 2], [-1, -2])]
    assert found[-1] == ([6, 7, 8], [-3, -4, -5])


def test_a_recording_goes_ahead_of_those_in_the_background(chain, question):
    def start(number, background):
        messages = pack("front", "encoder", f"turn {number}", request(question / (1 + number), "en"), None, background)
        chain.loops["encoder"].deliver("local", messages)
        return chain._traces[f"turn {number}"]

    crowd = [start(number, background=True) for number in range(5)]
    light = start(5, background=False)
    while not light.ended:
        chain.turn()
    assert sum(trace.ended for trace in crowd) <= 1
    chain.settle()
    assert all(plain(trace.text) == plain(QUESTION) for trace in [light, *crowd])


def test_the_language_is_one_of_those_that_are_named(chain, question):
    found = [hear(chain, question, named, max_tokens=2) for named in ("de,en-GB", "ja,zh-CN")]
    english, other = (trace.bodies(RecordingInfo, "front")[0].language for trace in found)
    assert (english, other in ("ja", "zh")) == ("en", True)
    with pytest.raises(RuntimeError, match=r"language: expected .* not 'Klingon'"):
        hear(chain, question, "en,Klingon")


def test_whispers_own_check_drops_noise_that_the_filter_was_told_to_keep(chain, monkeypatch):
    assert hear(chain, NOISE[: 2 * RATE] / 20, "en", vad_filter=False).text == ""
    monkeypatch.setattr(transcriber, "NO_SPEECH", 1)
    assert hear(chain, NOISE[: 2 * RATE] / 20, "en", vad_filter=False, timestamps="segment").text != ""


@pytest.mark.slow
def test_a_loop_is_tried_again_and_real_repetition_is_believed(chain, question):
    stutter = np.tile(meetings.spoken("no"), 10)
    assert len(hear(chain, stutter, "en", max_tokens=80).text) > 30 * len(stutter) / RATE
    trace = hear(chain, stutter, "en", timestamps="segment")
    assert 0 < len(trace.text) < 30 * len(stutter) / RATE
    assert segments(trace)[0].temperature > 0
    repeated = segments(hear(chain, np.tile(np.pad(question, (0, RATE // 2)), 5), timestamps="segment"))
    assert [segment.text.strip() for segment in repeated] == [QUESTION] * 5
    assert repeated[0].compression_ratio > 2.4


def test_a_temperature_samples_by_its_seed(chain, question):
    texts = [hear(chain, question, "en", temperature=1.5, seed=seed, max_tokens=8).text for seed in (1, 2)]
    again = hear(chain, question, "en", temperature=1.5, seed=1, max_tokens=8, timestamps="word").text
    assert texts[1] != texts[0] == again


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" It's $19.99, well-known. ", [" It's", " $19.99,", " well-known."]),
        ("鑫淼。こ", ["鑫", "淼。", "こ"]),
        (" नमस्ते दुनिया", [" नमस्ते", " दुनिया"]),
    ],
)
def test_words_are_whole_characters(chain, text, words):
    vocabulary = chain.workers["encoder"].vocabulary
    tokens = transformers.AutoTokenizer.from_pretrained(WHISPER).encode(text, add_special_tokens=False)
    assert [word for word, _ in vocabulary.words(tokens)] == words


def test_whisper_alone_refuses_a_chat(chain):
    with pytest.raises(RuntimeError, match="whisper-tiny only transcribes"):
        chain.run(chat("Hello"))


def test_an_omni_model_is_told_the_languages_name():
    assert _transcription_task(request(NOISE[:9], "it-IT")) == "Transcribe the Italian audio into text."
    assert _transcription_task(request(NOISE[:9], task="translate")) == "Translate the audio into English text."
