"""Tiny models from third-party libraries. Each factory returns a LightningModule and one batch."""

import torch
from torch import nn

from tests.reload.models import Task
from tests.zoo import adapters
from tests.zoo.architectures import make_tokenizer, make_transformer

#: Factories by ``<distribution name>/<model name>``.
LIBRARY_MODELS = {}


def register(distribution):
    def add_factory(factory):
        LIBRARY_MODELS[f"{distribution}/{factory.__name__.removeprefix('make_')}"] = factory
        return factory

    return add_factory


def make_images(size=32):
    return torch.rand(2, 3, size, size)


@register("diffusers")
def make_conditional_unet():
    from diffusers import UNet2DConditionModel

    net = UNet2DConditionModel(
        in_channels=3,
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=4,
        attention_head_dim=2,
    )
    return Task(net), [make_images(8), torch.tensor([1, 2]), torch.randn(2, 3, 4)]


@register("diffusers")
def make_autoencoder_with_scheduler():
    from diffusers import AutoencoderKL, DDPMScheduler

    net = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    return Task(adapters.NoisyInput(net, DDPMScheduler(10))), [make_images(8)]


@register("sentence-transformers")
def make_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    make_transformer("bert").save_pretrained("bert")
    make_tokenizer().save_pretrained("bert")
    return Task(adapters.SentenceEmbedding(SentenceTransformer("./bert", device="cpu").train())), [
        ["a b", "c"]
    ]


@register("segmentation-models-pytorch")
def make_unet():
    from segmentation_models_pytorch import Unet

    net = Unet("timm-efficientnet-b0", encoder_weights=None, encoder_depth=3, decoder_channels=(8, 8, 8))
    return Task(net), [make_images()]


@register("segmentation-models-pytorch")
def make_deeplab():
    from segmentation_models_pytorch import DeepLabV3Plus

    return Task(DeepLabV3Plus("mobilenet_v2", encoder_weights=None, decoder_channels=8)), [make_images()]


@register("open-clip-torch")
def make_clip():
    from open_clip import CLIP

    vision = {"layers": 1, "width": 8, "head_width": 4, "patch_size": 4, "image_size": 8}
    text = {"layers": 1, "width": 8, "heads": 2, "context_length": 4, "vocab_size": 16}
    return Task(CLIP(8, vision, text)), [make_images(8), torch.randint(16, (2, 4))]


@register("gpytorch")
def make_variational_gp():
    from tests.zoo.gaussian_process import VariationalRegressor

    return Task(VariationalRegressor(torch.randn(5, 4))), [torch.randn(3, 4)]


@register("zuko")
def make_spline_flow():
    from zuko.flows import NSF

    net = adapters.LogProbability(NSF(3, 2, transforms=2, hidden_features=[8]))
    return Task(net), [torch.randn(4, 3), torch.randn(4, 2)]


@register("pyro-ppl")
def make_autoregressive_transform():
    from pyro.distributions.transforms import affine_autoregressive

    return Task(nn.Sequential(nn.Linear(4, 4), affine_autoregressive(4, [8]))), [torch.randn(3, 4)]


@register("e3nn")
def make_equivariant_linear():
    from e3nn import o3

    return Task(o3.Linear("2x0e + 1x1o", "1x0e + 2x1o")), [torch.randn(3, 5)]


@register("vector-quantize-pytorch")
def make_residual_quantizer():
    from vector_quantize_pytorch import ResidualVQ

    net = ResidualVQ(dim=4, num_quantizers=2, codebook_size=4, kmeans_init=True)
    return Task(nn.Sequential(nn.Linear(4, 4), net)), [torch.randn(2, 8, 4)]


@register("rotary-embedding-torch")
def make_rotary_embedding():
    from rotary_embedding_torch import RotaryEmbedding

    net = adapters.MethodCall(RotaryEmbedding(4), "rotate_queries_or_keys")
    return Task(nn.Sequential(nn.Linear(4, 4), net)), [torch.randn(2, 3, 4)]


@register("denoising-diffusion-pytorch")
def make_gaussian_diffusion():
    from denoising_diffusion_pytorch import GaussianDiffusion, Unet

    net = Unet(8, dim_mults=(1, 2), attn_dim_head=4, attn_heads=1)
    return Task(GaussianDiffusion(net, image_size=8, timesteps=10)), [make_images(8)]


@register("pytorch-metric-learning")
def make_arcface():
    from pytorch_metric_learning.losses import ArcFaceLoss

    return Task(ArcFaceLoss(3, 4)), [torch.randn(3, 4), torch.arange(3)]


@register("snntorch")
def make_leaky_neurons():
    from snntorch import Leaky, surrogate

    neuron = Leaky(beta=0.9, learn_beta=True, spike_grad=surrogate.fast_sigmoid())
    return Task(adapters.SpikingLayer(nn.Linear(4, 4), neuron)), [torch.randn(5, 3, 4)]


@register("ncps")
def make_wired_cfc():
    from ncps.torch import CfC
    from ncps.wirings import AutoNCP

    return Task(CfC(4, AutoNCP(8, 2))), [torch.randn(2, 3, 4)]


@register("tensordict")
def make_tensordict_sequential():
    from tensordict.nn import TensorDictModule, TensorDictSequential

    net = TensorDictSequential(
        TensorDictModule(nn.Linear(4, 4), ["x"], ["hidden"]), TensorDictModule(nn.Tanh(), ["hidden"], ["y"])
    )
    return Task(net), {"x": torch.randn(3, 4)}


@register("opacus")
def make_private_lstm():
    from opacus.layers import DPLSTM

    return Task(DPLSTM(4, 4, num_layers=2)), [torch.randn(3, 2, 4)]


@register("loralib")
def make_merged_linear():
    from loralib import Linear, MergedLinear

    net = nn.Sequential(Linear(4, 4, r=2), MergedLinear(4, 6, r=2, enable_lora=[True, False, True]))
    return Task(net), [torch.randn(3, 4)]


@register("pytorch-tcn")
def make_temporal_convolution():
    from pytorch_tcn import TCN

    return Task(TCN(4, [4, 4])), [torch.randn(2, 4, 8)]


@register("rtdl-revisiting-models")
def make_ft_transformer():
    from rtdl_revisiting_models import FTTransformer

    net = FTTransformer(
        n_cont_features=4, cat_cardinalities=[3], d_out=1, **FTTransformer.get_default_kwargs(1)
    )
    return Task(net), [torch.randn(3, 4), torch.randint(3, (3, 1))]


@register("mambapy")
def make_mamba():
    from mambapy.mamba import Mamba, MambaConfig

    return Task(Mamba(MambaConfig(d_model=8, n_layers=2))), [torch.randn(2, 4, 8)]


@register("pytorch-crf")
def make_conditional_random_field():
    from torchcrf import CRF

    return Task(CRF(4)), [torch.randn(3, 2, 4), torch.randint(4, (3, 2))]


@register("tab-transformer-pytorch")
def make_tabular_transformer():
    from tab_transformer_pytorch import FTTransformer

    net = FTTransformer(categories=(3, 4), num_continuous=4, dim=8, depth=1, heads=2)
    return Task(net), [torch.randint(3, (3, 2)), torch.randn(3, 4)]


@register("ema-pytorch")
def make_moving_average():
    from ema_pytorch import EMA

    net = nn.Linear(4, 4)
    return Task(adapters.AveragedNetwork(net, EMA(net, update_after_step=0, update_every=1))), [
        torch.randn(3, 4)
    ]


@register("spandrel")
def make_swin_ir():
    from spandrel.architectures.SwinIR import SwinIR

    return Task(SwinIR(img_size=8, embed_dim=8, depths=[2], num_heads=[2], window_size=4)), [make_images(8)]


@register("perceiver-pytorch")
def make_perceiver():
    from perceiver_pytorch import PerceiverIO

    net = PerceiverIO(depth=2, dim=4, queries_dim=4, num_latents=4, latent_dim=8, weight_tie_layers=True)
    return Task(net), [torch.randn(2, 3, 4)]
