"""The cascade's encoder stage: Whisper turns recordings into words, and the chat template does the rest."""

from omnitriton.families.cascade import Cascade
from omnitriton.families.cascade.llm import chat_tokenizer
from omnitriton.families.piper import Piper
from omnitriton.families.piper.voices import check_parameters
from omnitriton.families.whisper.asr import WhisperWorker
from omnitriton.families.whisper.files import transcriber_checkpoint
from omnitriton.families.whisper.transcriber import Options, whisper_need
from omnitriton.loading.memory import MemoryNeed
from omnitriton.loading.models import read_config
from omnitriton.ops.device import Device
from omnitriton.protocol.messages import Attachment, Chat, Transcription
from omnitriton.stages.context import StageContext
from omnitriton.stages.encoder.worker import EncoderJob, EncoderWorker, attachments, identified, with_files
from omnitriton.stages.tasks import Budget, wait
from omnitriton.text.chat_template import ChatTemplate

FILES_AT_ONCE = 4  # of one conversation


class CascadeEncoder(EncoderWorker):
    """Owns a `WhisperWorker`, which shares its pool and its engine thread.

    With a Piper voice, a chat is transcribed in the one language that its reply can be spoken in.
    """

    def __init__(self, family: Cascade, template: ChatTemplate | None) -> None:
        piper = family.speaker if isinstance(family.speaker, Piper) else None
        super().__init__(family.capabilities, family.voices, template)
        self._whisper = WhisperWorker(transcriber_checkpoint(family.settings), family.settings, self.pool)
        self._piper = piper
        languages = (piper.language,) if piper and piper.language in self._whisper.vocabulary.languages else ()
        self._chat_options = Options(languages)

    async def chat(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        if voice and self._piper:
            check_parameters(chat.parameters)
        file_slots = Budget(FILES_AT_ONCE)

        async def words(file: Attachment) -> str | Attachment:
            if file.kind != "audio":
                return file
            with file_slots.reserve(1) as granted:
                await wait(granted)
                return (await self._whisper.transcript(job, file, self._chat_options)).text

        tasks = [job.spawn(words(file)) for file in await identified(self.pool, attachments(chat))]
        await self.ask(job, with_files(chat, [await wait(task) for task in tasks]), voice)

    async def ask(self, job: EncoderJob, chat: Chat, voice: str | None) -> None:
        """Passes the thinker a chat that has no recordings left."""
        await super().chat(job, chat, voice)

    async def transcribe(self, job: EncoderJob, request: Transcription) -> None:
        await self._whisper.transcribe(job, request)

    def encode(self) -> bool:
        return self._whisper.step()

    def counters(self) -> dict[str, int]:
        return self._whisper.counters()


def encoder(context: StageContext[Cascade]) -> CascadeEncoder:
    tokenizer = chat_tokenizer(context.checkpoint, read_config(context.checkpoint))
    return CascadeEncoder(context.family, ChatTemplate(tokenizer))


def encoder_need(family: Cascade, device: Device) -> MemoryNeed:
    return whisper_need(transcriber_checkpoint(family.settings), family.settings, device)
