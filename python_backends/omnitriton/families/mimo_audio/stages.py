"""Builds MiMo-Audio's workers, and says how much GPU memory they need. The large parts are shared among them."""

from omnitriton.families.mimo_audio import MimoAudio
from omnitriton.families.mimo_audio.audio_decoder import AudioDecoder
from omnitriton.families.mimo_audio.audio_encoder import AudioEncoder
from omnitriton.families.mimo_audio.code2wav import WindowDecoder
from omnitriton.families.mimo_audio.encoder import MimoEncoder
from omnitriton.families.mimo_audio.model import DummyTalkerModel, TalkerModel, ThinkerModel, backbone
from omnitriton.families.mimo_audio.patches import PatchEncoder
from omnitriton.families.mimo_audio.prompt import ClipEncoder, Prompts
from omnitriton.families.mimo_audio.talker import MimoTalker
from omnitriton.families.mimo_audio.template import Marks, Template
from omnitriton.families.mimo_audio.thinker import MimoThinker
from omnitriton.layers.weights import Weights
from omnitriton.loading.memory import GIB, MemoryNeed, SharedNeed
from omnitriton.loading.models import model_need, open_weights
from omnitriton.loading.shared_weights import load_shared, shared_need
from omnitriton.loading.weights import MetaWeights
from omnitriton.ops.device import Device
from omnitriton.protocol.parameters import Sampling
from omnitriton.stages.context import StageContext
from omnitriton.stages.worker import Worker

WRITING = Sampling(temperature=0.4, top_p=0.95)  # the makers'
ENCODING = GIB // 4  # for each byte of the dtype: the audio encoder's activations for one segment
DECODING = GIB // 2  # likewise, the audio decoder's for its largest call, and its graphs
ANY_MARKS = Marks(0, 0, 0, [0])


def encoder(context: StageContext[MimoAudio]) -> Worker:
    family = context.family
    patches = PatchEncoder(context.open_weights().in_plain_ops(), family.config)
    return MimoEncoder(family, Template(family), _audio_encoder(context), patches)


def encoder_need(family: MimoAudio, device: Device) -> MemoryNeed:
    inventory = MetaWeights(device.dtype)
    PatchEncoder(inventory, family.config)
    working = ENCODING * device.dtype.itemsize
    return MemoryNeed(inventory.size, working=working, shared=(_audio_encoder_need(family, device),))


def thinker(context: StageContext[MimoAudio]) -> Worker:
    config = context.family.config
    template = Template(context.family)
    model = ThinkerModel(load_shared(context.checkpoint, context.open_weights(), backbone, config), template.marks)
    engine = context.open_engine(model, config.max_position_embeddings, elastic=True)
    return MimoThinker(engine, template.tokenizer, WRITING)


def thinker_need(family: MimoAudio, device: Device) -> MemoryNeed:
    need = model_need(lambda weights: ThinkerModel(backbone(weights, family.config), ANY_MARKS), device)
    return need._replace(fixed=0, shared=(_backbone_need(family, device),))


def talker(context: StageContext[MimoAudio]) -> Worker:
    family = context.family
    template = Template(family)
    weights = context.open_weights()
    shared = load_shared(context.checkpoint, weights, backbone, family.config)
    kind = DummyTalkerModel if context.checkpoint.dummy else TalkerModel
    model = kind(weights, family.config, shared, template.marks)
    prompts = Prompts(family, model, template)
    prompts.clone_with(ClipEncoder(family, _audio_encoder(context)))
    return MimoTalker(context, model, prompts, template)


def talker_need(family: MimoAudio, device: Device) -> MemoryNeed:
    config = family.config
    need = model_need(lambda weights: TalkerModel(weights, config, backbone(weights, config), ANY_MARKS), device)
    shared = _backbone_need(family, device), _audio_encoder_need(family, device)
    working = need.working + ENCODING * device.dtype.itemsize
    return need._replace(fixed=need.fixed - shared[0].size, working=working, shared=shared)


def code2wav(context: StageContext[MimoAudio]) -> Worker:
    config = context.family.tokenizer_config
    return WindowDecoder(AudioDecoder(_tokenizer_weights(context), config), config)


def code2wav_need(family: MimoAudio, device: Device) -> MemoryNeed:
    inventory = MetaWeights(device.dtype)
    AudioDecoder(inventory, family.tokenizer_config)
    return MemoryNeed(inventory.size, working=DECODING * device.dtype.itemsize)


def _tokenizer_weights(context: StageContext[MimoAudio]) -> Weights:
    return open_weights(context.family.audio_tokenizer, context.settings)


def _audio_encoder(context: StageContext[MimoAudio]) -> AudioEncoder:
    family = context.family
    return load_shared(family.audio_tokenizer, _tokenizer_weights(context), AudioEncoder, family.tokenizer_config)


def _audio_encoder_need(family: MimoAudio, device: Device) -> SharedNeed:
    return shared_need(family.audio_tokenizer, device.dtype, AudioEncoder, family.tokenizer_config)


def _backbone_need(family: MimoAudio, device: Device) -> SharedNeed:
    return shared_need(family.checkpoint, device.dtype, backbone, family.config)
