"""Models from torch, transformers and PEFT. Each factory returns a LightningModule and one batch."""

import functools
import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.reload import models
from tests.reload.models import Task

ZOO = {}


def make_vectors(*shape):
    return [torch.randn(*(shape or (3, 4)))]


def make_tokens(*extra):
    return {name: torch.randint(3, 30, (2, 6)) for name in ("input_ids", *extra)}


def register_network(name, factory, make_batch=make_vectors):
    ZOO[name] = lambda: (Task(factory()), make_batch())


def register(factory):
    ZOO[factory.__name__.removeprefix("make_")] = factory


for recurrent in (nn.LSTM, nn.GRU, nn.RNN):
    register_network(
        recurrent.__name__, functools.partial(recurrent, 4, 5, 2, dropout=0.2, bidirectional=True)
    )
register_network(
    "Transformer",
    lambda: nn.Transformer(4, 2, 2, 2, 8, activation="gelu", batch_first=True),
    lambda: make_vectors(2, 3, 4) * 2,
)
register_network(
    "MultiheadAttention", lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True), lambda: make_vectors() * 3
)
register_network(
    "EmbeddingBag", lambda: nn.EmbeddingBag(30, 4, padding_idx=0), lambda: [make_tokens()["input_ids"]]
)
register_network("Bilinear", lambda: nn.Bilinear(4, 4, 2), lambda: make_vectors() * 2)
register_network(
    "convolutions",
    lambda: nn.Sequential(
        nn.Conv2d(3, 4, 3, padding="same", padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.PReLU(),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(4, 4, 2),
        nn.GroupNorm(2, 4),
        nn.AvgPool2d(2),
    ),
    lambda: make_vectors(2, 3, 6, 6),
)
register_network("bfloat16", lambda: nn.Linear(4, 4).bfloat16(), lambda: [torch.randn(3, 4).bfloat16()])
register_network("lazy", lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()))
register_network("loose_tensors", models.LooseTensors)
register_network("functions", models.Functions)
register_network("hooks", models.Hooked)
register_network("unusual_state", models.Unusual)
register_network("priors", models.Priors)
register_network("moving_average", models.WithAverage)
register_network("cycles", models.Family)
register_network("state_dict_in_another_layout", lambda: models.Transposed(4, 4))
register_network("shared_module", lambda: nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 2))
register_network(
    "parametrize", lambda: parametrize.register_parametrization(nn.Linear(4, 4), "weight", models.Symmetric())
)
register_network("weight_norm", lambda: parametrizations.weight_norm(nn.Linear(4, 4)))
register_network("spectral_norm", lambda: parametrizations.spectral_norm(nn.Linear(4, 4)))
register_network("orthogonal", lambda: parametrizations.orthogonal(nn.Linear(4, 4)))
register_network("old_spectral_norm", lambda: nn.utils.spectral_norm(nn.Linear(4, 4)))
register_network(
    "pruning",
    lambda: prune.l1_unstructured(prune.random_unstructured(nn.Linear(4, 4), "weight", 3), "weight", 3),
)
register_network(
    "compiled_inside", lambda: nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"), nn.Tanh())
)
ZOO["compiled_outside"] = lambda: (torch.compile(Task(nn.Linear(4, 4)), backend="eager"), make_vectors())
ZOO["configure_model"] = lambda: (models.BuiltLate(), make_vectors())


@register
def make_surgery():
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4), nn.Linear(4, 10))
    model = Task(net)
    net[1].p = 0.6
    net[2].weight = net[0].weight
    net[3] = nn.Linear(4, 2)
    net[0].bias.requires_grad = False
    return model, make_vectors()


@register
def make_objects_in_hyperparameters():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return models.WithHyperparameters(nn.Linear(4, 4)), make_vectors()


@register
def make_torchmetrics():
    from torchmetrics import AUROC, Accuracy, ConfusionMatrix, F1Score, MetricCollection

    metrics = [metric("multiclass", num_classes=3) for metric in (Accuracy, F1Score, ConfusionMatrix, AUROC)]
    return models.WithMetrics(nn.Linear(4, 3), MetricCollection(metrics)), make_vectors()


@register
def make_text_metrics():
    from torchmetrics.text import SacreBLEUScore, TranslationEditRate

    model = Task(nn.Linear(4, 3))
    model.metrics = nn.ModuleList([SacreBLEUScore(), TranslationEditRate()])
    return model, make_vectors()


def make_transformer(model_type, auto="AutoModel", **settings):
    import transformers

    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": 32, **small, **settings})
    return getattr(transformers, auto).from_config(config).train()


def make_tokenizer():
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["<pad>", "<unk>", "<eos>", "a", "b", "c"])}
    tokenizer = Tokenizer(WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>")


def make_images():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
for family in ("gpt2", "llama", "mistral", "qwen2", "gemma", "gpt_neox", "opt", "phi", "mixtral"):
    settings = {"num_key_value_heads": 2, "head_dim": 8, **SPECIAL_TOKENS}
    register_network(
        family, functools.partial(make_transformer, family, "AutoModelForCausalLM", **settings), make_tokens
    )
for family in ("bert", "roberta", "albert", "electra", "distilbert", "deberta-v2"):
    register_network(family, functools.partial(make_transformer, family, "AutoModelForMaskedLM"), make_tokens)
SEQ2SEQ = {
    "t5": {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 1},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
for family, settings in SEQ2SEQ.items():
    factory = functools.partial(make_transformer, family, "AutoModelForSeq2SeqLM", **settings)
    register_network(family, factory, functools.partial(make_tokens, "decoder_input_ids"))
for family in ("vit", "dinov2"):
    register_network(
        family, functools.partial(make_transformer, family, image_size=16, patch_size=8), make_images
    )
register_network(
    "resnet",
    functools.partial(make_transformer, "resnet", hidden_sizes=[8], depths=[2], embedding_size=4),
    make_images,
)
register_network(
    "convnext",
    functools.partial(
        make_transformer, "convnext", hidden_sizes=[4, 8], depths=[2, 1], num_stages=2, drop_path_rate=0.2
    ),
    make_images,
)


@register
def make_hidden_states():
    return Task(models.HiddenStates(make_transformer("bert"))), make_tokens()


def make_lora_model(family, **options):
    import peft

    net = make_transformer(family, "AutoModelForCausalLM", **SPECIAL_TOKENS)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, init_lora_weights=False, **options)
    return peft.get_peft_model(net, config)


register_network("lora", functools.partial(make_lora_model, "gpt2", fan_in_fan_out=True), make_tokens)
register_network(
    "dora",
    functools.partial(make_lora_model, "llama", use_dora=True, modules_to_save=["lm_head"]),
    make_tokens,
)


def make_adapter_model(method, **options):
    import peft

    config = getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(make_transformer("llama", "AutoModelForCausalLM", **SPECIAL_TOKENS), config)


register_network("adalora", functools.partial(make_adapter_model, "AdaLora", total_step=5), make_tokens)
register_network("ia3", functools.partial(make_adapter_model, "IA3"), make_tokens)
register_network(
    "prompt_tuning", functools.partial(make_adapter_model, "PromptTuning", num_virtual_tokens=2), make_tokens
)


@register
def make_with_preprocessors():
    from transformers import ViTImageProcessorPil, WhisperFeatureExtractor

    model = Task(nn.Linear(4, 3))
    model.preprocessors = [ViTImageProcessorPil(), WhisperFeatureExtractor(feature_size=8)]
    return model, make_vectors()


@register
def make_lora_after_generating_with_activation_checkpointing():
    net = make_lora_model("llama")
    net.generate(**make_tokens(), max_new_tokens=1)
    net.enable_input_require_grads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net.gradient_checkpointing_enable()
    return Task(net.train()), make_tokens()


@register
def make_from_pretrained():
    import transformers

    make_transformer("bert", "AutoModelForMaskedLM").save_pretrained("pretrained")
    net = transformers.AutoModelForSequenceClassification.from_pretrained("pretrained", num_labels=3)
    return Task(net.train()), make_tokens()
